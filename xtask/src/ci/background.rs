//! Steps that run beside the others, in the processor time that those leave.

use crate::shell::{Log, Run, command};
use anyhow::{Result, ensure};
use std::env;
use std::time::{Duration, Instant};

/// A step that has run in a process of its own.
pub struct Finished {
    pub result: Result<()>,
    pub output: String,
    pub took: Duration,
}

/// Runs the step `name` at the lowest priority, so that it delays no test.
pub fn run(name: &str) -> Finished {
    let (started, mut output) = (Instant::now(), String::new());
    let mut attempt = || {
        let (log, mut step) = (Log::new()?, command("nice -n 19"));
        step.arg(env::current_exe()?).args(["ci", name]);
        let status = step.stdout(log.stream()?).stderr(log.stream()?).start()?.wait()?;
        output = log.text();
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    };
    Finished { result: attempt(), output, took: started.elapsed() }
}
