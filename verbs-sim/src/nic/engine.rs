//! The loop that makes a device work, run by its thread or by hand.

use std::cmp::Reverse;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::qp::{Qp, State};
use super::{Core, Nic};
use crate::fabric::{self, LOOPBACK};
use crate::sys::{lock, remember_thread_id};

/// A round stops taking up QPs after this many bytes, so that commands get their turn.
const ROUND_BYTES: u64 = 2 << 20;
/// How many failed QPs the thread looks at in a round.
const FAILED_PER_ROUND: usize = 64;
/// Doorbells are plain memory, so the thread polls. It sleeps between looks, since a thread that
/// only yields starves behind programs that spin on their CQs.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(4);
pub(crate) const THREAD_NAME: &str = "verbs-sim";

/// A device, shared by its thread, its handle and the library's descriptors.
pub(crate) struct Shared {
    nic: Mutex<Nic>,
    /// Threads waiting for `nic`. The device's thread lets them go first.
    waiting: AtomicUsize,
    alarm: (UnixStream, UnixStream),
}

impl Shared {
    pub fn new(nic: Nic) -> io::Result<Arc<Self>> {
        let alarm = UnixStream::pair()?;
        alarm.0.set_nonblocking(true)?;
        alarm.1.set_nonblocking(true)?;
        Ok(Arc::new(Self { nic: Mutex::new(nic), waiting: AtomicUsize::new(0), alarm }))
    }

    pub fn lock(&self) -> MutexGuard<'_, Nic> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let nic = lock(&self.nic);
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        nic
    }

    /// Ends the thread's sleep.
    pub fn wake(&self) {
        // A full socket will wake it just as well.
        let _ = (&self.alarm.0).write(&[0]);
    }

    /// Starts the device's thread, which calls `strike` without the lock when an outage is due.
    pub fn spawn(
        self: &Arc<Self>,
        strike: impl Fn(&Arc<Self>) + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let shared = self.clone();
        std::thread::Builder::new()
            .name(THREAD_NAME.into())
            .spawn(move || shared.run(|| strike(&shared)))
    }

    fn run(&self, strike: impl Fn()) {
        block_signals();
        remember_thread_id();
        // SAFETY: the call affects this thread alone.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong) };
        let (mut last_work, mut last_check) = (Instant::now(), Instant::now());
        loop {
            if last_check.elapsed() >= Duration::from_secs(1) {
                if has_outlived_the_program() {
                    return;
                }
                last_check = Instant::now();
            }
            let mut nic = lock(&self.nic);
            if nic.core.removed {
                return;
            }
            if nic.core.faults.outages.is_due() {
                drop(nic);
                strike();
                continue;
            }
            let paused = nic.core.faults.paused;
            let worked = !paused && nic.round(FAILED_PER_ROUND);
            if worked {
                last_work = Instant::now();
                if self.waiting.load(Ordering::Relaxed) == 0 {
                    continue;
                }
            }
            let mut fds = if paused || worked { Vec::new() } else { nic.core.wires.interests() };
            fds.push(fabric::watch(self.alarm.1.as_raw_fd(), libc::POLLIN));
            let nap = if paused || nic.core.contexts.is_empty() {
                Duration::from_secs(1)
            } else {
                (last_work.elapsed() / 8).clamp(SHORTEST_NAP, LONGEST_NAP)
            };
            drop(nic);
            fabric::wait(&mut fds, nap);
            if fds.last().is_some_and(|alarm| alarm.revents != 0) {
                let _ = (&self.alarm.1).read(&mut [0; 256]);
            }
        }
    }
}

/// Leaves the program's signals to its own threads.
pub(crate) fn block_signals() {
    // SAFETY: the set is filled before use, and the mask is this thread's alone.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigfillset(&mut signals);
        libc::sigdelset(&mut signals, libc::SIGSEGV);
        libc::sigdelset(&mut signals, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
    }
}

/// Whether only devices' threads are left. A program whose main thread calls `pthread_exit` ends
/// with its last thread, and these must not keep it alive.
pub(crate) fn has_outlived_the_program() -> bool {
    let says = |task: &Path, text: &str| {
        let status = std::fs::read(task.join("status")).unwrap_or_default();
        String::from_utf8_lossy(&status).lines().any(|line| line == text)
    };
    let has_ended = |task: &Path| says(task, "State:\tZ (zombie)");
    let is_over = |task: &Path| has_ended(task) || says(task, &format!("Name:\t{THREAD_NAME}"));
    // A thread that has ended has no directory. That test comes first since it opens no file, which the
    // program would now and then find among its descriptors.
    std::fs::read_link("/proc/self/cwd").is_err()
        && has_ended(Path::new("/proc/self"))
        && std::fs::read_dir("/proc/self/task")
            .is_ok_and(|mut tasks| tasks.all(|task| task.is_ok_and(|task| is_over(&task.path()))))
}

impl Nic {
    /// Reads the clock and the doorbells.
    fn look(&mut self) {
        self.core.clock = self.core.born.elapsed().as_nanos() as u64;
        self.driver.poll(&mut self.core);
    }

    /// Lets work that was posted before a command start before it, as it would on hardware.
    pub fn catch_up(&mut self) {
        if self.core.steps.is_some() || self.core.faults.paused {
            self.look();
        } else {
            self.round(0);
        }
    }

    /// Does everything that needs neither the program nor another device, and says whether there
    /// was anything.
    pub fn step(&mut self) -> bool {
        if let Some(steps) = &mut self.core.steps {
            *steps += 1;
        }
        let mut worked = false;
        while !self.core.removed && self.round(usize::MAX) {
            worked = true;
        }
        worked
    }

    fn round(&mut self, failed_qps: usize) -> bool {
        self.look();
        let core = &mut self.core;
        let reports = core.reports.len();
        let mut worked = false;
        for link in core.wires.readable() {
            worked |= core.receive(link);
        }
        core.expire_timers();
        core.release_late_reports();
        let mut bytes = 0;
        for _ in 0..core.active.len() {
            let Some(number) = core.active.pop_front() else { break };
            bytes += core.with_qp(number, Core::run_send_queue).unwrap_or(0);
            while core.receive(LOOPBACK) {}
            if bytes >= ROUND_BYTES {
                break;
            }
        }
        core.flush_failed(failed_qps);
        worked |= bytes > 0 || core.reports.len() > reports;
        // Answers leave first: a program may exit as soon as it sees its last completion.
        worked |= core.wires.flush();
        core.publish();
        worked
    }
}

impl Core {
    /// The time as retries count it. By hand, any finite wait is over at the next step.
    pub fn now(&self) -> u64 {
        self.steps.unwrap_or(self.clock)
    }

    /// How far [`Self::now`] moves in `delay`.
    pub fn span_of(&self, delay: Duration) -> u64 {
        if self.steps.is_some() { 1 } else { delay.as_nanos() as u64 }
    }

    /// Runs the QP's send queue again after `delay`, and says when that is.
    pub fn wake_after(&mut self, qp: &Qp, delay: Duration) -> u64 {
        let when = self.now() + self.span_of(delay);
        self.timers.push(Reverse((when, qp.number)));
        when
    }

    fn expire_timers(&mut self) {
        while let Some(&Reverse((when, number))) = self.timers.peek()
            && when <= self.now()
        {
            self.timers.pop();
            self.with_qp(number, Core::activate);
        }
    }

    fn flush_failed(&mut self, most: usize) {
        for _ in 0..most.min(self.failed.len()) {
            let Some(number) = self.failed.pop_front() else { break };
            self.with_qp(number, |core, qp| {
                qp.in_failed_list &= qp.attr.state == State::Error;
                if qp.in_failed_list {
                    core.flush_receives(qp);
                    core.failed.push_back(number);
                }
            });
        }
    }
}

#[test]
fn watching_for_the_programs_end_takes_none_of_its_descriptors() {
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| (0..5000).any(|_| has_outlived_the_program()));
        while !watcher.is_finished() {
            let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
            let mut files = descriptors.filter_map(|entry| entry.path().read_link().ok());
            assert_eq!(files.find(|file| file.ends_with("status")), None);
        }
        assert!(!watcher.join().unwrap());
    });
}
