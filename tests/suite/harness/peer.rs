//! A second process for a test: on the row's second host if it has one, else on this one.

use super::{Env, PEER, PeerEntry, Result, runner};
use anyhow::{Context, ensure};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;

/// The peer's first line, which ends whatever its launcher printed.
const GREETING: &[u8] = b"verbs-suite-peer\n";

/// Carries messages between a test and its peer, over the peer's standard input and output.
pub struct Link {
    from: Box<dyn BufRead + Send>,
    to: Box<dyn Write + Send>,
}

impl Link {
    pub fn send(&mut self, message: impl AsRef<[u8]>) -> Result {
        let message = message.as_ref();
        let frame = [&(message.len() as u64).to_le_bytes(), message].concat();
        self.to.write_all(&frame).context("the other process has gone")
    }

    /// Waits for the next message.
    pub fn recv(&mut self) -> Result<Vec<u8>> {
        let mut length = [0; 8];
        self.from.read_exact(&mut length).context("the other process has gone")?;
        let mut message = vec![0; usize::try_from(u64::from_le_bytes(length))?];
        self.from.read_exact(&mut message).context("the other process has gone")?;
        Ok(message)
    }

    /// Sends `mine`, and returns what the other side sent. Empty messages make a barrier.
    pub fn exchange(&mut self, mine: impl AsRef<[u8]>) -> Result<Vec<u8>> {
        self.send(mine)?;
        self.recv()
    }
}

/// The test's end of a running peer. It derefs to the [`Link`]. Dropping it kills the peer.
#[must_use = "call `finish` to learn whether the peer succeeded"]
pub struct Peer {
    child: Child,
    link: Link,
}

impl Peer {
    pub(super) fn start(env: &Env, name: &str) -> Result<Self> {
        let mut script = String::new();
        let command = match &env.plan().second_host {
            None => return Self::start_here(env, name, runner::suite(env.plan(), false)?),
            Some(host) => {
                for (variable, value) in env.peer_variables()? {
                    script += &format!("export {variable}={}; ", shlex::try_quote(&value)?);
                }
                script += &format!("{} {PEER} {}\n", host.command, shlex::try_quote(name)?);
                // A script on standard input needs no quoting that depends on the launcher.
                let mut launcher = Command::new("env");
                launcher.args(&host.launcher).arg("sh").env_remove("LD_LIBRARY_PATH");
                launcher.env_remove("TMPDIR");
                launcher
            }
        };
        Self::launch(command, &script, name)
    }

    /// Starts the peer on this host, by `suite`, which is a command that lacks only its arguments.
    pub(super) fn start_here(env: &Env, name: &str, mut suite: Command) -> Result<Self> {
        suite.args([PEER, name]).envs(env.peer_variables()?);
        Self::launch(suite, "", name)
    }

    fn launch(mut command: Command, script: &str, name: &str) -> Result<Self> {
        ensure!(find(name).is_some(), "{name} lacks its `peer!` declaration");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let from = Box::new(BufReader::new(child.stdout.take().expect("piped")));
        let to = Box::new(child.stdin.take().expect("piped"));
        let mut peer = Self { child, link: Link { from, to } };

        // The shell reads ahead, so nothing more may be sent until the peer has taken its place.
        peer.to.write_all(script.as_bytes()).context("the peer did not start")?;
        let mut line = Vec::new();
        while !line.ends_with(GREETING) {
            line.clear();
            ensure!(peer.from.read_until(b'\n', &mut line)? > 0, "the peer did not start");
        }
        Ok(peer)
    }

    /// Waits for the peer's function to return, and fails if that failed.
    pub fn finish(self) -> Result {
        let status = self.wait()?;
        ensure!(status.success(), "the peer failed: {status}");
        Ok(())
    }

    /// Waits for the peer to end, in whatever way.
    pub fn wait(mut self) -> Result<ExitStatus> {
        Ok(self.child.wait()?)
    }

    /// Ends the peer with SIGKILL, and returns when it is dead.
    pub fn kill(self) {}
}

impl Drop for Peer {
    fn drop(&mut self) {
        // A signal would reach only the launcher. The peer kills itself when its input ends.
        self.link.to = Box::new(io::sink());
        let _ = self.child.wait();
    }
}

impl Deref for Peer {
    type Target = Link;
    fn deref(&self) -> &Link {
        &self.link
    }
}

impl DerefMut for Peer {
    fn deref_mut(&mut self) -> &mut Link {
        &mut self.link
    }
}

fn find(name: &str) -> Option<&'static PeerEntry> {
    inventory::iter::<PeerEntry>().find(|peer| (peer.name)() == name)
}

/// The peer's own process.
pub(super) fn serve(name: &str) -> Result {
    let peer = find(name).context("no such peer")?;
    let mut to = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // From here on, what the peer prints joins the test's output and stays out of the link.
    // SAFETY: dup2 takes no pointers, and descriptor 1 stays open.
    unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) };
    let env = Env::enter()?;

    let (messages, mut relay) = io::pipe()?;
    let (sender, chunks) = std::sync::mpsc::channel::<Vec<u8>>();
    // Two threads, so that the end of the input is seen even while unread messages fill the pipe.
    thread::spawn(move || chunks.iter().try_for_each(|chunk| relay.write_all(&chunk)));
    thread::spawn(move || {
        let mut chunk = vec![0; 64 << 10];
        while let Ok(length @ 1..) = io::stdin().read(&mut chunk) {
            let _ = sender.send(chunk[..length].to_vec());
        }
        // SAFETY: kill takes no pointers.
        unsafe { libc::kill(libc::getpid(), libc::SIGKILL) };
    });
    to.write_all(GREETING)?;
    (peer.run)(&env, &mut Link { from: Box::new(BufReader::new(messages)), to: Box::new(to) })
}
