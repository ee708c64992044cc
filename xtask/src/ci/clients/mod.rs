//! UCX, libfabric, Open MPI and librdmacm's programs, unmodified, on the simulator.

mod network;

use super::tally;
use crate::matrix::report::Totals;
use crate::preload::simulate;
use crate::rdma_core::{Release, Variables};
use crate::setup::packages;
use crate::shell::{Log, Run, Running, root};
use crate::sim;
use anyhow::{Context, Result, ensure};
use network::Network;
use std::path::Path;
use std::time::{Duration, Instant};

const LIMIT: Duration = Duration::from_secs(120);
const IB: &str = "mlx5:devx=on";
const ROCE: &str = "mlx5:link=roce:devx=on:lag=2:ece=20000001";
const WITHOUT_DEVX: &str = "mlx5";

/// What these programs print when they lose a race of their own, as they may on a busy machine. Such
/// a case is run again.
const RACES: [&str; 4] = [
    // The client came between the server's `rdma_bind_addr` and its `rdma_listen`. perftest 4.5 also
    // listens a second time, and its client does not wait for that.
    "RDMA_CM_EVENT_REJECTED, error",
    "RDMA_CM_EVENT_REJECTED; error: 8",
    "Unexpected CM event bl blka 8",
    // rping destroys its channel without stopping the thread that reads it.
    "rdma_get_cm_event: Bad file descriptor",
];
const ATTEMPTS: usize = 8;

/// A client, and the server that it needs.
struct Case {
    device: &'static str,
    release: Release,
    server: Option<String>,
    client: String,
    /// What the output has after a whole run.
    proof: &'static str,
}

/// Both ends have `{port}` where their port number goes.
fn pair(device: &'static str, both: &str, server: &str, client: &str, proof: &'static str) -> Case {
    let (server, client) = (format!("{both} {server}"), format!("{both} {client}"));
    Case { device, release: Release::System, server: Some(server), client, proof }
}

fn ucx() -> Vec<Case> {
    let case = |device, transport: &str, test: &str| {
        let client = format!("-x {transport} -d mlx5_0:1 {test} -n 300 -w 10 127.0.0.1");
        pair(device, "ucx_perftest -p {port}", "", &client, "Final:")
    };
    let mut cases = vec![case(ROCE, "ud_mlx5", "-t am_lat"), case(ROCE, "dc_mlx5", "-t am_lat")];
    cases.push(case(WITHOUT_DEVX, "rc_mlx5", "-t am_lat"));
    for transport in ["ud_verbs", "ud_mlx5"] {
        cases.push(case(IB, transport, "-t am_lat"));
    }
    for transport in ["rc_verbs", "rc_mlx5", "dc_mlx5"] {
        cases.push(case(IB, transport, "-t am_lat"));
        cases.push(case(IB, transport, "-t put_bw -D zcopy -s 65536"));
    }
    cases
}

/// Without this, libfabric sends through shared memory to a process of the same machine.
const EFA: &str = "FI_EFA_ENABLE_SHM_TRANSFER=0 FI_EFA_USE_DEVICE_RDMA=1";

/// rxm drops the completions that it has not polled when it sees a disconnect. By default it looks for
/// one every 10 ms, and so straight after any time slice that it has lost on a busy machine.
const RXM: &str = "FI_OFI_RXM_CM_PROGRESS_INTERVAL=1000000";

fn libfabric() -> Vec<Case> {
    let case = |device, settings, provider| {
        let both = format!("{settings} fi_pingpong -p {provider} -e rdm -c -I 5");
        // The table's last line is for messages of 1 MiB.
        pair(device, &both, "-B {port}", "-P {port} 127.0.0.1", "\n1m ")
    };
    vec![case("efa", EFA, "efa"), case(ROCE, RXM, "verbs;ofi_rxm")]
}

fn mpi() -> Vec<Case> {
    let case = |device, settings: &str, transport: &str| {
        // With no other BTL, there is no other way.
        let run = "mpirun --allow-run-as-root --oversubscribe --bind-to none -n 3 --mca btl self";
        let client = format!("{settings} {run} {transport} /usr/bin/python3 exchange.py");
        Case { device, release: Release::System, server: None, client, proof: "every byte arrived" }
    };
    let ucx = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any";
    let ofi = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include efa";
    vec![case(IB, "UCX_TLS=rc,self", ucx), case("efa", EFA, ofi)]
}

fn rdma_cm() -> Vec<Case> {
    let on = |(device, release)| {
        let cases = [
            pair(device, "rping -V -v -C 20 -a 127.0.0.1 -p {port}", "-s", "-c", "rdma-ping-19"),
            pair(device, "rping -V -v -C 20 -a ::1 -p {port}", "-s", "-c", "rdma-ping-19"),
            pair(device, "ucmatose -c 4 -p {port}", "", "-s 127.0.0.1", "return status 0"),
            pair(device, "ib_write_bw -R -F -n 100 -p {port}", "", "127.0.0.1", "BW average"),
        ];
        cases.map(|case| Case { release, ..case })
    };
    [(IB, Release::System), (ROCE, Release::V65)].into_iter().flat_map(on).collect()
}

pub fn run(totals: &mut Totals) -> Result<()> {
    packages::ensure(&[packages::RDMA, packages::STOCK, packages::CLIENTS].concat())?;
    let (library, network) = (sim::library()?, Network::new()?);
    let cases = [ucx(), libfabric(), mpi(), rdma_cm()].into_iter().flatten();
    let mut ports = 20_000..;
    for case in cases {
        for attempts_left in (0..ATTEMPTS).rev() {
            let (log, variables, fabric) =
                (Log::new()?, case.release.variables()?, sim::new_fabric());
            let port = ports.next().context("no port is left")?;
            let bed = Bed { network: &network, library: &library, variables, fabric, log, port };
            let name = format!("{} ({})", bed.words(&case.client).trim(), case.device);
            match (bed.run(&case), bed.lost_race()) {
                (Err(_), Some(race)) if attempts_left > 0 => println!("again   {name}: {race}"),
                (result, _) => {
                    tally(
                        totals,
                        &name,
                        result.with_context(|| format!("it printed:\n{}\n", bed.log.text())),
                    );
                    break;
                }
            }
        }
    }
    Ok(())
}

/// Where one case runs.
struct Bed<'a> {
    network: &'a Network,
    library: &'a Path,
    variables: Variables,
    fabric: String,
    log: Log,
    port: u16,
}

impl Bed<'_> {
    fn words(&self, pattern: &str) -> String {
        pattern.replace("{port}", &self.port.to_string())
    }

    fn start(&self, device: &str, pattern: &str) -> Result<Running> {
        let mut command = self.network.command(&self.words(pattern));
        simulate(command.envs(&self.variables), self.library, device, &self.fabric);
        command.current_dir(root().join("xtask/src/ci/clients")).stdin(std::process::Stdio::null());
        command.stdout(self.log.stream()?).stderr(self.log.stream()?).start()
    }

    fn lost_race(&self) -> Option<&'static str> {
        let text = self.log.text();
        RACES.into_iter().find(|sign| text.contains(sign))
    }

    fn finish(&self, process: &mut Running) -> Result<()> {
        let started = Instant::now();
        loop {
            if let Some(status) = process.wait_for(Duration::from_millis(100))? {
                ensure!(status.success(), "{status}");
                return Ok(());
            }
            ensure!(started.elapsed() < LIMIT && self.lost_race().is_none(), "it did not finish");
        }
    }

    fn run(&self, case: &Case) -> Result<()> {
        let started = Instant::now();
        let mut server = case.server.as_ref().map(|s| self.start(case.device, s)).transpose()?;
        while let Some(server) = server.as_mut().filter(|_| !self.network.has_server(self.port)) {
            let ended = server.wait_for(Duration::from_millis(10))?;
            ensure!(ended.is_none() && started.elapsed() < LIMIT, "the server does not listen");
        }
        self.finish(&mut self.start(case.device, &case.client)?).context("the client")?;
        server.iter_mut().try_for_each(|server| self.finish(server)).context("the server")?;
        // rping reports a failed check, and may still exit with 0.
        ensure!(!self.log.text().contains("data mismatch"), "the data arrived changed");
        ensure!(self.log.text().contains(case.proof), "{:?} is not in its output", case.proof);
        Ok(())
    }
}
