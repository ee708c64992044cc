//! rdma-core's and perftest's own programs, unmodified, on the simulator.

use super::tally;
use crate::matrix::report::Totals;
use crate::ports::{free_port, is_listening};
use crate::preload::{LIBRARY, simulate};
use crate::rdma_core::{Release, Variables, variables_for};
use crate::setup::{conda, packages};
use crate::shell::{Log, Run, Running, xtask};
use crate::sim;
use anyhow::{Context, Result, ensure};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

const NOBODY: u32 = 65534;
const LIMIT: Duration = Duration::from_secs(120);

const DEVX: &str = "mlx5:devx=on";

/// Devices, and programs that have a server and a client. `-F` accepts any CPU frequency governor.
const PAIRS: [(&str, &str); 14] = [
    (DEVX, "ibv_rc_pingpong -c"),
    ("mlx5", "ibv_rc_pingpong -c -e"),
    (DEVX, "ibv_uc_pingpong -c"),
    ("mlx5", "ibv_uc_pingpong -c -e"),
    (DEVX, "ibv_ud_pingpong -c"),
    ("mlx5", "ibv_ud_pingpong -c -e"),
    (DEVX, "ibv_srq_pingpong -c"),
    ("mlx5", "ibv_srq_pingpong -c -e"),
    (DEVX, "ib_send_bw -F"),
    (DEVX, "ib_write_bw -F"),
    (DEVX, "ib_read_bw -F"),
    (DEVX, "ib_atomic_bw -F"),
    (DEVX, "ib_send_lat -F"),
    ("efa", "ib_send_bw -F -c SRD -x 0"),
];

pub fn run(totals: &mut Totals) -> Result<()> {
    packages::ensure(&[packages::RDMA, packages::STOCK].concat())?;
    tally(totals, "`xtask sim` serves a command's children and passes on its status", launcher());

    let library = sim::library()?;
    let (system, new) = (Release::System.variables()?, Release::V65.variables()?);
    Setting { library: &library, variables: &system, user: None }.run_all("system", totals);
    Setting { library: &library, variables: &new, user: None }.run_all("65", totals);
    if rustix::process::geteuid().is_root() {
        // Root's home is closed to others, and with it perhaps the cache and the checkout.
        let open = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir()?;
        let copy: PathBuf = open.path().join(LIBRARY);
        fs::copy(&library, &copy)?;
        conda::install(conda::RDMA_CORE_65, &open.path().join("rdma-core"))?;
        let new = variables_for(&open.path().join("rdma-core"));
        for (name, variables) in [("system, not root", &system), ("65, not root", &new)] {
            Setting { library: &copy, variables, user: Some(NOBODY) }.run_all(name, totals);
        }
    }
    Ok(())
}

fn launcher() -> Result<()> {
    let mut sim = xtask("sim --device efa --rdma-core 65 -- sh -c")?;
    let status = sim.arg("ibv_devinfo | grep -q PORT_ACTIVE && exit 7").status()?;
    ensure!(status.code() == Some(7), "{status}");
    Ok(())
}

struct Setting<'a> {
    library: &'a Path,
    variables: &'a Variables,
    user: Option<u32>,
}

impl Setting<'_> {
    fn run_all(&self, name: &str, totals: &mut Totals) {
        let alone = ["mlx5", "efa"].map(|device| (device, "ibv_devinfo -v", false));
        for (device, words, pair) in alone.into_iter().chain(PAIRS.map(|(d, w)| (d, w, true))) {
            let result = Log::new().and_then(|log| {
                let result = self.run(device, words, pair, &log);
                result.with_context(|| format!("it printed:\n{}\n", log.text()))
            });
            tally(totals, &format!("{words} ({device}, {name})"), result);
        }
    }

    fn run(&self, device: &str, words: &str, pair: bool, log: &Log) -> Result<()> {
        let fabric = sim::new_fabric();
        let start = |more: &str| {
            let mut words = words.split(' ').chain(more.split_whitespace());
            let mut command = Command::new(words.next().context("no program")?);
            simulate(command.args(words).envs(self.variables), self.library, device, &fabric);
            if let Some(user) = self.user {
                command.uid(user).gid(user);
            }
            command.current_dir("/").stdout(log.stream()?).stderr(log.stream()?).start()
        };
        let finish = |mut process: Running| {
            let status = process.wait_for(LIMIT)?.context("it did not finish")?;
            ensure!(status.success(), "{status}");
            Ok(())
        };
        if !pair {
            finish(start("")?)?;
            ensure!(log.text().contains("PORT_ACTIVE"), "no port is active");
            return Ok(());
        }

        let (port, started) = (free_port(), Instant::now());
        let mut server = start(&format!("-p {port}"))?;
        while !is_listening(port) {
            let ended = server.wait_for(Duration::from_millis(10))?;
            ensure!(ended.is_none() && started.elapsed() < LIMIT, "the server does not listen");
        }
        finish(start(&format!("-p {port} 127.0.0.1"))?).context("the client")?;
        finish(server).context("the server")?;
        // The pingpongs report a failed check, and still exit with 0.
        ensure!(!log.text().contains("invalid data"), "the data arrived changed");
        Ok(())
    }
}
