//! The hardware matrix for real, with an sshd on loopback for hosts and simulated devices behind it.

use super::tally;
use crate::matrix::report::Totals;
use crate::ports::{ClosedPort, free_port, is_listening};
use crate::setup::{conda, packages};
use crate::shell::{Log, Run, Running, command, xtask};
use anyhow::{Context, Result, bail, ensure};
use std::fs;
use std::path::Path;
use std::time::Duration;

pub fn run(totals: &mut Totals) -> Result<()> {
    packages::ensure(&[packages::SSH, packages::RDMA, packages::STOCK].concat())?;
    let rdma_core = conda::rdma_core_65()?;
    let work = tempfile::Builder::new().prefix("verbs-ssh").tempdir()?;
    let work = work.path();
    let (_sshd, port) = start_sshd(work)?;

    // The name has a space, and the file is as Windows saves it, since neither may matter.
    let copies = work.join("copies here");
    fs::create_dir(&copies)?;
    let ssh = |port| {
        format!(r#"["ssh", "-F", {:?}, "-p", "{port}", "127.0.0.1"]"#, work.join("ssh_config"))
    };
    let closed_port = ClosedPort::reserve()?;
    let (open, closed) = (ssh(port), ssh(closed_port.number()));
    let (libraries, programs) = (rdma_core.join("lib"), rdma_core.join("bin"));
    let hosts = format!(
        r#"version = 1
        [[row]]
        name = "unreachable"
        launcher = {closed}

        [[row]]
        name = "two-hosts"
        launcher = {open}
        directory = {copies:?}
        library_path = {libraries:?}
        program_path = {programs:?}
        simulate = "mlx5"
        capabilities = ["sim", "stock-programs"]
        peer.launcher = {open}
        # What uses the second host, our programs or the stock ones. The matrix has run the rest.
        topics = ["worker::processes", "faults::processes", "cli::bulk_write", "cli::info", "stock"]
        "#
    );
    fs::write(work.join("hosts.toml"), format!("\u{feff}{}", hosts.replace('\n', "\r\n")))?;

    let log = Log::new()?;
    let mut test = xtask("test --hosts hosts.toml --junit junit.xml")?;
    let status = test.current_dir(work).stdout(log.stream()?).stderr(log.stream()?).status()?;
    let (log, junit) = (log.text(), fs::read_to_string(work.join("junit.xml"))?);
    let counts = |row: &str| {
        let line = log.lines().rev().find_map(|line| line.strip_prefix(row)?.strip_prefix("  "));
        let numbers = line.unwrap_or_default().split_whitespace().map_while(|n| n.parse().ok());
        match numbers.collect::<Vec<usize>>()[..] {
            [passed, failed, skipped, _] => Ok(Totals { passed, failed, skipped }),
            _ => bail!("the table has no row {row}:\n{log}"),
        }
    };

    let (unreachable, reached) = (counts("unreachable")?, counts("two-hosts")?);
    println!("through ssh ({reached})");
    *totals += reached;
    let expect = |holds: bool| holds.then_some(()).with_context(|| format!("the run said:\n{log}"));
    tally(
        totals,
        "the suite passes through ssh",
        expect(reached.passed > 1 && reached.failed == 0),
    );
    let refused =
        unreachable.failed == 1 && log.contains("Connection refused") && !status.success();
    tally(totals, "an unreachable host fails its row, with the reason", expect(refused));
    let cases = reached.passed + reached.failed + reached.skipped + 1;
    tally(
        totals,
        "the JUnit file has every test",
        expect(junit.matches("<testcase ").count() == cases),
    );
    tally(totals, "nothing is left on the hosts", expect(fs::read_dir(copies)?.next().is_none()));
    Ok(())
}

/// Starts a server that admits only the key in `work/ssh_config`, and returns its port.
fn start_sshd(work: &Path) -> Result<(Running, u16)> {
    let [host_key, user_key, known] = ["host", "user", "known_hosts"].map(|name| work.join(name));
    for key in [&host_key, &user_key] {
        command("ssh-keygen -q -t ed25519 -f").arg(key).args(["-N", ""]).run()?;
    }
    fs::write(&known, format!("* {}", fs::read_to_string(host_key.with_extension("pub"))?))?;
    let client = format!(
        "BatchMode yes\nIdentitiesOnly yes\nIdentityFile {user_key:?}\nUserKnownHostsFile {known:?}\n"
    );
    fs::write(work.join("ssh_config"), client)?;
    let (port, admitted) = (free_port(), user_key.with_extension("pub"));
    let server = format!(
        "ListenAddress 127.0.0.1:{port}\nHostKey {host_key:?}\nAuthorizedKeysFile {admitted:?}\n\
         AuthenticationMethods publickey\nStrictModes no\nPidFile none\n"
    );
    fs::write(work.join("sshd_config"), server)?;
    if rustix::process::geteuid().is_root() {
        fs::create_dir_all("/run/sshd")?; // where root's sshd drops its privileges
    }

    let log = Log::new()?;
    let mut sshd = command("sshd -D -e -f");
    let mut sshd = sshd.arg(work.join("sshd_config")).stderr(log.stream()?).start()?;
    for _ in 0..600 {
        if is_listening(port) {
            return Ok((sshd, port));
        }
        ensure!(sshd.wait_for(Duration::from_millis(100))?.is_none(), "sshd said: {}", log.text());
    }
    bail!("sshd does not listen: {}", log.text())
}
