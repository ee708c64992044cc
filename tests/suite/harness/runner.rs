//! Probes a row, decides which tests it can run, and runs them.

use super::protocol::{EVENT, Event, PLAN, Plan, Record, Verdict};
use super::{Env, Need, PROBE, Result, TEST, Test, env, process};
use crate::capability::Capability;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

/// The exit code of a test or a peer in which memcheck found an error.
pub const MEMCHECK_FOUND_ERRORS: i32 = 99;

/// How much of a test's output is kept, from its end.
const OUTPUT_BYTES: usize = 32 << 10;

pub type Capabilities = BTreeSet<Capability>;

pub fn run_row(plan: Plan) -> Result {
    let suppressions = tempfile::NamedTempFile::new()?;
    fs::write(&suppressions, include_str!("memcheck.supp"))?;
    let plan = &Plan { suppressions: Some(suppressions.path().into()), ..plan };
    thread::spawn(|| {
        loop {
            report(&Event::Alive);
            thread::sleep(Duration::from_secs(5));
        }
    });

    let answer = tempfile::NamedTempFile::new()?;
    let mut prober = suite(plan, true)?;
    prober.arg(PROBE).arg(answer.path());
    let mut record = supervise("row::has_its_capabilities", prober, limit(plan, false))?;
    let mut tests = Vec::new();
    let mut found = Capabilities::new();
    if record.verdict == Verdict::Passed {
        found = serde_json::from_slice(&fs::read(answer.path())?)?;
        record.verdict = compare(plan, &found);
        record.output += &format!("found: {}\n", list(&found));
        tests = Test::all().into_iter().filter(|test| is_selected(plan, test.name())).collect();
    }
    report(&Event::Finished(record));

    tests.sort_by_key(|test| !test.slow);
    let (alone, together): (Vec<_>, Vec<_>) = tests.into_iter().partition(|test| test.alone);
    let queue = Mutex::new(together.into_iter());
    let next = || queue.lock().expect("nothing panics under the lock").next();
    thread::scope(|scope| {
        for _ in 0..plan.jobs {
            scope.spawn(|| {
                while let Some(test) = next() {
                    report(&Event::Finished(run_test(plan, &found, test)));
                }
            });
        }
    });
    for test in alone {
        report(&Event::Finished(run_test(plan, &found, test)));
    }
    report(&Event::End);
    Ok(())
}

/// The probe's own process.
pub fn probe(env: &Env, answer: &Path) -> Result {
    let found = crate::probe::probe(env)?.into_iter().filter(|(_, present)| *present);
    let found: Capabilities = found.map(|(capability, _)| capability).collect();
    Ok(fs::write(answer, serde_json::to_vec(&found)?)?)
}

fn report(event: &Event) {
    let line = format!("{EVENT}{}\n", serde_json::to_string(event).expect("events serialize"));
    if io::stdout().write_all(line.as_bytes()).is_err() {
        // Nobody listens any more. The tests die with this process.
        std::process::exit(1);
    }
}

pub fn is_selected(plan: &Plan, name: &str) -> bool {
    let in_topic = |topic: &String| name.strip_prefix(topic).is_some_and(|n| n.starts_with("::"));
    (plan.topics.is_empty() || plan.topics.iter().any(in_topic))
        && (plan.filters.is_empty() || plan.filters.iter().any(|filter| name.contains(filter)))
}

fn list<'a>(capabilities: impl IntoIterator<Item = &'a Capability>) -> String {
    capabilities.into_iter().map(Capability::to_string).collect::<Vec<_>>().join(", ")
}

/// Holds what the probe found against what the row declares.
pub fn compare(plan: &Plan, found: &Capabilities) -> Verdict {
    let missing = list(plan.declared.difference(found));
    let undeclared = list(found.difference(&plan.declared));
    if !missing.is_empty() {
        Verdict::Failed(format!("the row declares, but does not have: {missing}"))
    } else if plan.exact && !undeclared.is_empty() {
        Verdict::Failed(format!("the row has, but does not declare: {undeclared}"))
    } else {
        Verdict::Passed
    }
}

/// Why a test with `needs` does not run, if it does not.
pub fn obstacle(plan: &Plan, found: &Capabilities, needs: &[Need]) -> Option<Verdict> {
    let unmet = needs.iter().filter(|need| found.contains(&need.capability) != need.present);
    let is_surprise = |need: &&Need| need.present && plan.declared.contains(&need.capability);
    // One reason that the row admits to is enough to explain a skip.
    let need = unmet.min_by_key(is_surprise)?;
    let capability = need.capability;
    Some(if is_surprise(&need) {
        Verdict::Failed(format!("needs {capability}, which the row declares but does not have"))
    } else if need.present {
        Verdict::Skipped(format!("needs {capability}"))
    } else {
        Verdict::Skipped(format!("needs a row without {capability}"))
    })
}

pub fn run_test(plan: &Plan, found: &Capabilities, test: &Test) -> Record {
    let needs = (test.needs)();
    let run = || {
        let mut command = suite(plan, !test.leaks)?;
        command.args([TEST, test.name()]).env(env::FOUND, serde_json::to_string(found)?);
        supervise(test.name(), command, limit(plan, test.slow))
    };
    let lacks_tool = || (test.missing_tool)().map(|tool| Verdict::Skipped(format!("needs {tool}")));
    let mut record = match obstacle(plan, found, &needs).or_else(lacks_tool) {
        Some(verdict) => Record::new(test.name(), verdict),
        None => run().unwrap_or_else(|error| {
            Record::new(test.name(), Verdict::Failed(format!("cannot run the test: {error:#}")))
        }),
    };
    record.needs = needs.iter().filter(|need| need.present).map(|need| need.capability).collect();
    record
}

fn limit(plan: &Plan, slow: bool) -> Duration {
    let factor = |applies| if applies { 5 } else { 1 };
    Duration::from_secs(plan.seconds.saturating_mul(factor(slow) * factor(plan.memcheck)))
}

/// This binary again, on the same row.
pub fn suite(plan: &Plan, check_leaks: bool) -> Result<Command> {
    let exe = std::env::current_exe()?;
    let mut command = Command::new(if plan.memcheck { Path::new("valgrind") } else { &exe });
    if plan.memcheck {
        // Without fair scheduling, a polling loop starves the simulator's thread.
        command.args(["--quiet", "--fair-sched=yes", "--read-inline-info=no", "--num-callers=20"]);
        command.args(["--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]);
        command.args(plan.suppressions.iter().map(|f| format!("--suppressions={}", f.display())));
        command.arg(if check_leaks { "--leak-check=full" } else { "--leak-check=no" });
        command.arg(format!("--error-exitcode={MEMCHECK_FOUND_ERRORS}")).arg(&exe);
    }
    command.env(PLAN, serde_json::to_string(plan)?);
    Ok(command)
}

/// Runs `command` with a temporary directory of its own, and then ends all that it started.
fn supervise(name: &str, mut command: Command, limit: Duration) -> Result<Record> {
    // The name is short because Unix sockets are made below it.
    let scratch = tempfile::Builder::new().prefix("vs").tempdir()?;
    let log = tempfile::Builder::new().append(true).tempfile()?;
    let stream = || log.as_file().try_clone();
    command.env("TMPDIR", scratch.path()).process_group(0);
    command.stdin(Stdio::null()).stdout(stream()?).stderr(stream()?);

    let started = Instant::now();
    let mut child = process::die_with_this_thread(&mut command).spawn()?;
    let in_time = process::poll(limit, || process::has_ended(&child));
    // SAFETY: kill takes no pointers. The child is not reaped yet, so the group is still its own.
    unsafe { libc::kill(-(child.id() as libc::pid_t), libc::SIGKILL) };
    let status = child.wait()?;

    let verdict = match status.code() {
        _ if !in_time => Verdict::Failed(format!("did not finish in {} s", limit.as_secs())),
        Some(0) => Verdict::Passed,
        Some(MEMCHECK_FOUND_ERRORS) => Verdict::Failed("memcheck found errors".into()),
        _ => Verdict::Failed(status.to_string()),
    };
    let output = tail(log.reopen()?)?;
    Ok(Record { seconds: started.elapsed().as_secs_f64(), output, ..Record::new(name, verdict) })
}

fn tail(mut log: File) -> io::Result<String> {
    use io::{Read, Seek, SeekFrom};
    let skipped = log.metadata()?.len().saturating_sub(OUTPUT_BYTES as u64);
    log.seek(SeekFrom::Start(skipped))?;
    let mut bytes = Vec::new();
    log.take(OUTPUT_BYTES as u64).read_to_end(&mut bytes)?;
    let note = if skipped > 0 { format!("[{skipped} bytes left out]\n") } else { String::new() };
    Ok(note + &String::from_utf8_lossy(&bytes))
}
