//! Running other programs.

use anyhow::{Context, Result, ensure};
use std::env;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::ops::{Deref, DerefMut};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

/// The root of the workspace.
pub fn root() -> PathBuf {
    let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&xtask).parent().expect("xtask is inside the workspace").to_owned()
}

/// Whether this is a run of CI, which `.ci/run` and CI services say in the same way.
pub fn in_ci() -> bool {
    env::var_os("CI").is_some_and(|ci| !ci.is_empty() && ci != "false")
}

/// A command from words that spaces separate. The program may be in an `sbin` directory.
pub fn command(words: &str) -> Command {
    let mut words = words.split_whitespace();
    let program = words.next().expect("a command has a program");
    let mut command = Command::new(which(program).unwrap_or_else(|| program.into()));
    command.args(words);
    command
}

/// `cargo WORDS` in the root of the workspace.
pub fn cargo(words: &str) -> Command {
    cargo_at(env::var_os("CARGO").unwrap_or("cargo".into()), words)
}

/// [`cargo`] of another toolchain.
pub fn cargo_at(program: impl AsRef<OsStr>, words: &str) -> Command {
    let mut cargo = Command::new(program);
    cargo.args(words.split_whitespace()).current_dir(root());
    // `cargo run` describes xtask in these, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// This program again, with the arguments `words`.
pub fn xtask(words: &str) -> Result<Command> {
    let mut xtask = Command::new(env::current_exe()?);
    xtask.args(words.split_whitespace());
    Ok(xtask)
}

/// Finds a program on `PATH`, or among those for administrators.
pub fn which(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    directories.map(|directory| directory.join(program)).find(|file| file.is_file())
}

/// `word` as one word of a POSIX shell.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy().replace('\0', "");
    shlex::try_quote(&word).expect("only NUL cannot be quoted").into_owned()
}

/// `words` as one command of a POSIX shell.
pub fn join(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    words.into_iter().map(quote).collect::<Vec<_>>().join(" ")
}

/// The exit code that a shell would report for `status`.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
}

/// Ways to run a command whose errors say which command it was.
pub trait Run {
    /// Starts the command.
    fn start(&mut self) -> Result<Running>;
    /// Runs the command, which must succeed.
    fn run(&mut self) -> Result<()>;
    /// Runs the command, which must succeed, and returns its output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn start(&mut self) -> Result<Running> {
        let program = self.get_program().display().to_string();
        Ok(Running(self.spawn().with_context(|| format!("cannot start {program}"))?))
    }

    fn run(&mut self) -> Result<()> {
        let status = self.start()?.wait()?;
        let program = Path::new(self.get_program()).file_name().unwrap_or_default();
        let line = join([program].into_iter().chain(self.get_args()));
        ensure!(status.success(), "`{line}` failed ({status})");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = tempfile::NamedTempFile::new()?;
        self.stdout(output.reopen()?).run()?;
        Ok(String::from_utf8_lossy(&std::fs::read(output.path())?).into_owned())
    }
}

/// A child process that ends when this is dropped.
pub struct Running(Child);

impl Running {
    /// Waits at most `limit`, and gives `None` if the process is still running.
    pub fn wait_for(&mut self, limit: Duration) -> Result<Option<ExitStatus>> {
        let deadline = Instant::now() + limit;
        loop {
            let status = self.try_wait()?;
            if status.is_some() || Instant::now() >= deadline {
                return Ok(status);
            }
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// The lines of the standard output, which must be [`Stdio::piped`].
    pub fn lines(&mut self) -> Receiver<String> {
        let stdout: Box<dyn Read + Send> = Box::new(self.stdout.take().expect("stdout is piped"));
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            for line in BufReader::new(stdout).split(b'\n').map_while(Result::ok) {
                if sender.send(String::from_utf8_lossy(&line).trim_end().to_owned()).is_err() {
                    break;
                }
            }
        });
        receiver
    }
}

impl Deref for Running {
    type Target = Child;
    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for Running {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process};
        if let Ok(None) = self.try_wait() {
            // A launcher passes SIGTERM on to what it started, which it cannot do with SIGKILL.
            let _ = kill_process(Pid::from_child(self), Signal::TERM);
            let _ = self.wait_for(Duration::from_secs(5));
            let _ = self.kill();
            let _ = self.wait();
        }
    }
}

/// Collects what commands print, for an error message.
pub struct Log(tempfile::NamedTempFile);

impl Log {
    pub fn new() -> Result<Self> {
        Ok(Self(tempfile::Builder::new().append(true).tempfile()?))
    }

    /// A stream that adds to the log.
    pub fn stream(&self) -> Result<Stdio> {
        Ok(self.0.as_file().try_clone()?.into())
    }

    pub fn text(&self) -> String {
        let bytes = std::fs::read(self.0.path()).unwrap_or_default();
        String::from_utf8_lossy(&bytes).trim_end().to_owned()
    }
}
