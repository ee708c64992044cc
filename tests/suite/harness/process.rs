//! Other programs that a test runs.
//!
//! These helpers panic where they cannot do their job. Their waits end with the test's time limit.

use super::is_listening;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

/// Waits until `condition` holds, and panics with `what` after a minute.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(poll(Duration::from_secs(60), condition), "waited in vain until {what}");
}

pub(super) fn poll(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > limit {
            return false;
        }
        thread::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(50)),
        );
    }
    true
}

/// Whether `child` has ended. Unlike `try_wait`, this leaves its process id taken.
pub(super) fn has_ended(child: &Child) -> bool {
    // SAFETY: all zeroes is a valid siginfo_t, and waitid writes only to that.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        libc::waitid(libc::P_PID, child.id(), &mut info, flags) != 0 || info.si_pid() != 0
    }
}

/// Has the kernel kill the process when the thread that starts it ends, so that an interrupted
/// run leaves nothing polling.
pub(super) fn die_with_this_thread(command: &mut Command) -> &mut Command {
    // SAFETY: between fork and exec the closure makes one system call, which takes no pointers.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            Ok(())
        })
    }
}

/// Ways to run a [`Command`] in a test.
pub trait Launch {
    /// Starts the program, with its output collected.
    fn start(&mut self) -> Process;

    /// Runs the program, which must succeed, and returns its standard output.
    #[track_caller]
    fn succeed(&mut self) -> String {
        self.start().succeed()
    }
}

impl Launch for Command {
    #[track_caller]
    fn start(&mut self) -> Process {
        let name = self.get_program().display().to_string();
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().expect("a temporary file"));
        let open = |file: &NamedTempFile| file.reopen().expect("the temporary file is there");
        self.stdin(Stdio::null()).stdout(open(&stdout)).stderr(open(&stderr));
        if thread::current().name() == Some("main") {
            die_with_this_thread(self);
        }
        let child = self.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Process { name, child, stdout, stderr }
    }
}

/// A running program. Dropping it kills it, and adds what it printed to the test's output.
pub struct Process {
    name: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// How a program ended.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// What the program has printed so far.
    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    /// What the program has printed to its standard error so far.
    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    /// Waits until the program listens on the TCP port.
    #[track_caller]
    pub fn wait_until_listening(&self, port: u16) {
        self.wait_until(&format!("port {port} is open"), || is_listening(port));
    }

    /// Waits until the program has printed `text`, on either stream.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        let printed = || self.stdout().contains(text) || self.stderr().contains(text);
        self.wait_until(&format!("{text:?} is printed"), printed);
    }

    #[track_caller]
    fn wait_until(&self, what: &str, condition: impl Fn() -> bool) {
        eventually(what, || has_ended(&self.child) || condition());
        assert!(!has_ended(&self.child) || condition(), "{} ended before {what}", self.name);
    }

    /// Waits for the program to end.
    pub fn wait(mut self) -> Finished {
        let status = self.child.wait().expect("the child is ours");
        Finished { status, stdout: self.stdout(), stderr: self.stderr() }
    }

    /// Waits for the program, which must succeed, and returns its standard output.
    #[track_caller]
    pub fn succeed(self) -> String {
        let name = self.name.clone();
        let Finished { status, stdout, .. } = self.wait();
        assert!(status.success(), "{name} failed: {status}");
        stdout
    }

    /// Ends the program with SIGKILL.
    pub fn kill(mut self) -> Finished {
        self.child.kill().expect("the child is ours");
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        eprint!("-- {} printed:\n{}{}", self.name, self.stdout(), self.stderr());
    }
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file.path()).unwrap_or_default()).into_owned()
}
