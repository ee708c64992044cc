//! Hosts behind a launcher: `ssh`, `srun`, or any other command prefix.
//!
//! Launchers disagree on quoting: ssh hands its arguments to a shell, and srun does not. So the
//! only argument that we add is `sh`, and every command goes to that shell's standard input.

use crate::programs::Programs;
use crate::shell::{Log, Run, Running, command, join, quote};
use anyhow::{Context, Result, bail};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// What comes before an answer, which tells it from a login banner.
const ANSWER: &str = "verbs-xtask-answer:";

const REACH: Duration = Duration::from_secs(120);
const COPY: Duration = Duration::from_secs(1800);

/// The launchers that lead to a host, each of which runs on the host before it.
pub type Route = Vec<Vec<String>>;

/// A shell at the end of a route.
pub struct Session {
    pub process: Running,
    pub lines: Receiver<String>,
}

impl Session {
    /// Starts the shell. What the launchers and its commands complain of goes to `log`.
    pub fn open(route: &Route, log: &Log) -> Result<Self> {
        let (first, others) = route.split_first().context("a route has a launcher")?;
        let mut words = first.iter().map(String::as_str).chain(["sh"]);
        let mut launcher = Command::new(words.next().expect("there is at least `sh`"));
        launcher.args(words).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.stream()?);
        let mut process = launcher.start()?;
        let mut session = Self { lines: process.lines(), process };

        // A shell reads ahead. Its answer shows that it has stopped, so that what we send next
        // reaches the command that follows the answer.
        let mut hops = others.iter().map(|launcher| format!("exec {} sh", join(launcher)));
        for launcher in route {
            let next = hops.next().unwrap_or_default();
            let answer = session.ask(&format!("echo {ANSWER}; {next}"), REACH);
            answer.with_context(|| format!("cannot reach the host by `{}`", join(launcher)))?;
        }
        Ok(session)
    }

    /// Sends one line of commands.
    pub fn send(&mut self, commands: &str) -> Result<()> {
        let stdin = self.process.stdin.as_mut().context("the shell's input is closed")?;
        stdin.write_all(format!("{commands}\n").as_bytes()).context("the launcher has ended")
    }

    fn ask(&mut self, commands: &str, limit: Duration) -> Result<String> {
        self.send(commands)?;
        self.answer(limit)
    }

    fn answer(&self, limit: Duration) -> Result<String> {
        let deadline = Instant::now() + limit;
        loop {
            match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => {
                    if let Some((_, answer)) = line.split_once(ANSWER) {
                        return Ok(answer.to_owned());
                    }
                }
                Err(RecvTimeoutError::Timeout) => bail!("no answer in {} s", limit.as_secs()),
                Err(RecvTimeoutError::Disconnected) => bail!("the launcher has ended"),
            }
        }
    }

    /// Ends the shell's input, and gives its launcher time to finish by itself.
    fn close(mut self) -> Result<()> {
        self.process.stdin = None;
        self.process.wait_for(REACH).map(drop)
    }
}

/// A copy of the programs on a host. Dropping it removes the copy.
pub struct Copy {
    route: Route,
    pub directory: PathBuf,
}

impl Copy {
    /// Copies `programs` into a new directory below `parent`, by default the host's temporary one.
    pub fn new(
        route: Route,
        parent: Option<&Path>,
        programs: &Programs,
        log: &Log,
    ) -> Result<Self> {
        let mut session = Session::open(&route, log)?;
        let copy = Self { route, directory: make_directory(&mut session, parent)? };

        let archive = tempfile::NamedTempFile::new()?;
        let mut tar = command("tar --create --dereference --file - .");
        tar.current_dir(programs.directory()).stdout(archive.reopen()?).run()?;
        let unpack = format!("cd {} && tar -xof - && echo {ANSWER}; exit", quote(&copy.directory));
        session.ask(&format!("echo {ANSWER}; {unpack}"), REACH)?;
        let mut archive: File = archive.into_file();
        let mut stdin = session.process.stdin.take().context("the shell's input is closed")?;
        // On a thread, because a write to a lost host can block. That ends with the launcher.
        thread::spawn(move || io::copy(&mut archive, &mut stdin));
        session.answer(COPY).context("cannot copy the programs to the host")?;
        session.close()?;
        Ok(copy)
    }

    fn remove(&self) -> Result<()> {
        let mut session = Session::open(&self.route, &Log::new()?)?;
        session.ask(&format!("rm -rf {}; echo {ANSWER}", quote(&self.directory)), REACH)?;
        session.close()
    }
}

/// Makes a new directory on the host, and returns exactly its path, since that is removed later.
fn make_directory(session: &mut Session, parent: Option<&Path>) -> Result<PathBuf> {
    let parent = parent.map_or(r#""${TMPDIR:-/tmp}""#.into(), quote);
    // In hexadecimal, because `echo` interprets backslashes and an answer ends at a newline.
    let answer = format!(r#"echo {ANSWER} $(printf %s "$made" | od -An -v -tx1)"#);
    let hex =
        session.ask(&format!("made=$(mktemp -d {parent}/verbs-suite.XXXXXX); {answer}"), REACH)?;
    let bytes = hex.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).ok());
    match bytes.collect::<Option<_>>().and_then(|bytes| String::from_utf8(bytes).ok()) {
        Some(path) if path.starts_with('/') => Ok(path.into()),
        _ => {
            session.ask(&format!(r#"[ -z "$made" ] || rmdir -- "$made"; echo {ANSWER}"#), REACH)?;
            bail!("cannot make a directory on the host, with an absolute path in UTF-8")
        }
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            eprintln!("xtask: {} is left on its host: {error:#}", self.directory.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    fn copy(variable: &str, parent: Option<&Path>) -> Result<Copy> {
        let programs = Programs::empty()?;
        fs::write(programs.directory().join("suite"), "")?;
        Copy::new(vec![vec!["env".into(), variable.into()]], parent, &programs, &Log::new()?)
    }

    #[test]
    fn only_the_directory_that_was_made_is_removed() {
        let root = tempfile::tempdir().unwrap();
        let sibling = root.path().join("a");
        fs::create_dir(&sibling).unwrap();
        for name in [r"a\c", r"a\nb", r"a\0", "a\nb", "a\n", "a\r\n", "a *", "a'\"$(b)`c`", "é"] {
            let parent = root.path().join(name);
            fs::create_dir(&parent).unwrap();
            let variable = format!("TMPDIR={}", parent.display());
            for copy in [copy("A=1", Some(&parent)).unwrap(), copy(&variable, None).unwrap()] {
                assert_eq!(copy.directory.parent(), Some(&*parent));
                assert!(copy.directory.join("suite").exists(), "{name:?}");
            }
            fs::remove_dir(&parent).expect("it is still there, and is empty");
            assert_eq!(fs::read_dir(&sibling).unwrap().count(), 0, "{name:?}");
        }
    }

    #[test]
    fn a_directory_that_cannot_be_used_is_an_error_and_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        assert!(copy("A=1", Some(&root.path().join("missing"))).is_err());
        let depth = std::env::current_dir().unwrap().components().count();
        let relative = format!("TMPDIR={}{}", "../".repeat(depth), root.path().display());
        assert!(copy(&relative, None).is_err());
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }
}
