//! Runs the suite on one row.

use super::remote::{Copy, Session};
use super::rows::{Host, Row};
use super::{Args, Source, emulation};
use crate::capability::Capability;
use crate::guest;
use crate::programs::{Programs, target_dir};
use crate::protocol::{self, Event, Plan, Record, SecondHost};
use crate::rdma_core::Release;
use crate::setup::{Unavailable, conda, kernel, packages};
use crate::shell::{Log, Run, command, in_ci, quote, root, xtask};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

/// A running suite speaks every few seconds. This also covers booting the guest.
const SILENCE: Duration = Duration::from_secs(300);

/// Runs the suite, and passes each result to `report` as it arrives.
pub fn run(
    row: &Row,
    source: Source,
    args: &Args,
    programs: &Programs,
    report: &mut dyn FnMut(Record),
) -> Result<()> {
    let log = Log::new()?;
    run_logged(row, source, args, programs, &log, report).map_err(|error| match log.text() {
        text if text.is_empty() => error,
        text => anyhow!("{error:#}\n{text}"),
    })
}

fn run_logged(
    row: &Row,
    source: Source,
    args: &Args,
    programs: &Programs,
    log: &Log,
    report: &mut dyn FnMut(Record),
) -> Result<()> {
    let mut first = set_up(row, source, args)?;
    let launcher =
        if row.aarch64 { emulation::set_up(&mut first)? } else { first.launcher.clone() };
    let mut plan = Plan {
        simulate: row.simulate.clone(),
        guest: row.guest.is_some(),
        memcheck: args.memcheck,
        direct: row.direct,
        hbl_standin: row.hbl_standin.is_some(),
        declared: row.capabilities.clone(),
        // Only where the release is pinned can a row know all that it will have.
        exact: row.rdma_core == Release::V65,
        topics: row.topics.clone(),
        filters: args.filters.clone(),
        seconds: args.timeout.or(row.timeout).map_or(120, |seconds| seconds.get().into()),
        jobs: row.jobs.map_or(2, |jobs| jobs.get().into()),
        ..Plan::default()
    };
    plan.declared.extend(args.memcheck.then_some(Capability::Memcheck));

    let route = vec![launcher];
    let copy = |route, host: &Host| Copy::new(route, host.directory.as_deref(), programs, log);
    let first_copy =
        (!first.launcher.is_empty()).then(|| copy(route.clone(), &first)).transpose()?;
    let _second_copy = match row.second_host(&first) {
        None => None,
        Some(second) => {
            let copy = copy(vec![first.launcher.clone(), second.launcher.clone()], &second)?;
            let command = suite_command(&second, &copy.directory, plan.clone())?;
            plan.second_host = Some(SecondHost { launcher: second.launcher, command });
            Some(copy)
        }
    };
    let directory = first_copy.as_ref().map_or(programs.directory(), |copy| &copy.directory);
    let script = format!("{} {}", suite_command(&first, directory, plan)?, protocol::RUN);

    let mut session = match row.guest {
        Some(driver) => {
            let mut guest =
                xtask(&format!("guest --timeout 7200 --device {} sh -c", driver.name()))?;
            let mut process =
                guest.arg(script).stdout(Stdio::piped()).stderr(log.stream()?).start()?;
            Session { lines: process.lines(), process }
        }
        None => {
            let mut session = Session::open(&route, log)?;
            session.send(&script)?;
            session.process.stdin = None;
            session
        }
    };
    loop {
        let line = match session.lines.recv_timeout(SILENCE) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => bail!("no word for {} s", SILENCE.as_secs()),
            Err(RecvTimeoutError::Disconnected) => {
                session.process.wait_for(SILENCE)?;
                bail!("the suite ended before it had run every test");
            }
        };
        let Some((_, event)) = line.split_once(protocol::EVENT) else { continue };
        match serde_json::from_str(event).with_context(|| format!("a garbled result: {line}"))? {
            Event::Alive => {}
            Event::Finished(record) => report(record),
            Event::End => break,
        }
    }
    // The guest's status also tells whether its kernel survived.
    match session.process.wait_for(SILENCE)? {
        Some(status) if status.success() => {}
        Some(status) => bail!("the launcher failed after the tests ({status})"),
        None => bail!("the launcher did not end after the tests"),
    }
    if !log.text().is_empty() {
        eprintln!("{}", log.text());
    }
    Ok(())
}

/// Installs what the row needs on this machine, and describes its first host.
fn set_up(row: &Row, source: Source, args: &Args) -> Result<Host> {
    let mut host = row.first_host();
    if row.aarch64 {
        ensure!(!args.memcheck, "valgrind does not run under emulation");
        return Ok(host);
    }
    if source == Source::Matrix {
        packages::ensure(&[packages::RDMA, packages::STOCK, packages::HEADERS].concat())?;
    }
    if args.memcheck && host.launcher.is_empty() {
        packages::ensure(packages::VALGRIND)?;
    }
    if source == Source::Matrix && row.simulate.is_some() {
        // Only a few tests need these, and outside CI those are skipped without them.
        packages::ensure(packages::VALGRIND).or_else(excuse)?;
        match conda::rdma_core_65() {
            Ok(prefix) => {
                // The name is not in `protocol.rs`, so that xtask also builds with a release's suite.
                let libraries = prefix.join("lib").display().to_string();
                host.env.insert("VERBS_SUITE_RDMA_CORE_65".into(), libraries);
            }
            Err(error) => excuse(error)?,
        }
    }
    if row.rdma_core == Release::V65 {
        let prefix = conda::rdma_core_65()?;
        (host.library_path, host.program_path) =
            (Some(prefix.join("lib")), Some(prefix.join("bin")));
    }
    if let Some(driver) = row.guest {
        kernel::prepare(driver)?;
        host.device = Some(format!("{}0", driver.name()));
        host.addresses = guest::ADDRESSES.into();
    }
    if let Some(release) = row.hbl_standin {
        host.env.insert("VERBS_HBL_LIB".into(), build_standin(release)?.display().to_string());
    }
    Ok(host)
}

/// Passes over something that this machine cannot have, unless CI relies on it.
fn excuse(error: anyhow::Error) -> Result<()> {
    if error.is::<Unavailable>() && !in_ci() { Ok(()) } else { Err(error) }
}

/// A shell command that becomes the suite on `host`, and lacks only its arguments.
fn suite_command(host: &Host, programs: &Path, plan: Plan) -> Result<String> {
    let plan = Plan {
        device: host.device.clone(),
        port: host.port.map(Into::into),
        addresses: host.addresses.clone(),
        programs: programs.to_owned(),
        ..plan
    };
    let mut script = String::new();
    for (name, value) in &host.env {
        script += &format!("export {name}={}; ", quote(value));
    }
    for (name, path) in [("LD_LIBRARY_PATH", &host.library_path), ("PATH", &host.program_path)] {
        if let Some(path) = path.as_ref().map(quote) {
            // Else the system's rdma-core would quietly stand in for the one that was asked for.
            let complain = format!("printf '%s is not a directory\\n' {path} >&2");
            script += &format!("[ -d {path} ] || {{ {complain}; exit 1; }}; ");
            script += &format!("export {name}={path}\"${{{name}:+:${name}}}\"; ");
        }
    }
    let (plan, suite) = (quote(serde_json::to_string(&plan)?), quote(programs.join("suite")));
    Ok(format!("{script}export {}={plan}; exec {suite}", protocol::PLAN))
}

/// Compiles the stand-in for Intel's libhbl, unless it is newer than its sources.
fn build_standin(release: u16) -> Result<PathBuf> {
    let library = target_dir()?.join(format!("libhbl-standin-{release}.so"));
    let entries = fs::read_dir(root().join("tests/hbl-standin"))?;
    let mut sources: Vec<PathBuf> =
        entries.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    let modified = |file: &PathBuf| fs::metadata(file).and_then(|data| data.modified()).ok();
    if modified(&library) <= sources.iter().filter_map(modified).max() {
        sources.retain(|file| file.extension() == Some("c".as_ref()));
        command("cc -std=gnu11 -O1 -g -Wall -Wextra -Werror -shared -fPIC -fvisibility=hidden")
            .args(["-pthread", "-Wl,-z,defs", &format!("-DHBL_RELEASE={release}"), "-o"])
            .arg(&library)
            .args(sources)
            .run()?;
    }
    Ok(library)
}
