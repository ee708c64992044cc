//! What tests of every topic start from: workers, connected pairs, bounded waits and patterns.

use crate::harness::{Env, Link, Result};
use anyhow::Context as _;
#[cfg(feature = "efa")]
use rdma_verbs::efa::{EfaContext, EfaCq, EfaCqOptions};
#[cfg(feature = "mlx5")]
use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
use rdma_verbs::prelude::*;
use rdma_verbs::{Error, QpSpec};
use std::fmt::Debug;
use std::time::Duration;

/// The bound on a wait for something that must happen. It is generous, and measures nothing.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// How long a test looks for something that must not happen.
pub const MOMENT: Duration = Duration::from_millis(50);

/// Lets a peer read and write a region.
pub const READ_WRITE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// A worker on `pd`, with the row's kind of CQ. Every worker that moves data is made here.
pub fn worker_on(
    env: &Env,
    pd: &(impl ProtectionDomain + ?Sized),
    cq: impl Into<CqOptions>,
) -> rdma_verbs::Result<Worker> {
    if env.plan().direct {
        #[cfg(feature = "efa")]
        if EfaContext::is_supported(pd.context().device()) {
            return Worker::new(pd, EfaCq::new(pd.context(), EfaCqOptions::new(cq).direct())?);
        }
        #[cfg(feature = "mlx5")]
        return Worker::new(pd, Mlx5Cq::new(pd.context(), Mlx5CqOptions::new(cq).direct())?);
    }
    Worker::new(pd, pd.context().create_cq(cq)?)
}

/// A worker on a context and a domain of its own.
pub fn worker(env: &Env) -> rdma_verbs::Result<Worker> {
    worker_on(env, &env.open()?.alloc_pd()?, 1024)
}

/// `spec`, on the row's port.
pub fn on_port(env: &Env, spec: impl Into<QpSpec>) -> QpSpec {
    env.port().into_iter().fold(spec.into(), QpSpec::port)
}

/// The row's reliable transport, which a test declares as `Reliable`: SRD on EFA, otherwise RC.
/// SRD keeps no order, so neither may a test that uses this.
pub fn reliable(env: &Env) -> QpSpec {
    #[cfg(feature = "efa")]
    if env.has(crate::capability::Capability::Efa) {
        return on_port(env, rdma_verbs::efa::Srd::new());
    }
    on_port(env, Rc::new())
}

/// [`reliable`], such that a send stays outstanding until the peer posts a receive. On RC, so do the
/// requests behind it.
pub fn patient(env: &Env) -> QpSpec {
    reliable(env).rnr_retries(7).rnr_delay(Duration::from_millis(2))
}

/// [`reliable`], such that a request soon fails if the peer is gone.
pub fn hasty(env: &Env) -> QpSpec {
    reliable(env).ack_timeout(Duration::from_millis(env.size(60, 250))).retries(2)
}

/// Creates two queue pairs in `worker`, and connects them to each other.
pub fn connect(worker: &mut Worker, a: QpSpec, b: QpSpec) -> rdma_verbs::Result<(QpId, QpId)> {
    let (a, b) = (worker.create_qp(a)?, worker.create_qp(b)?);
    worker.connect(a, &worker.endpoint(b)?)?;
    worker.connect(b, &worker.endpoint(a)?)?;
    Ok((a, b))
}

/// Creates a queue pair in each of two workers, and connects them to each other.
pub fn connect_across(
    near: &mut Worker,
    far: &mut Worker,
    spec: QpSpec,
) -> rdma_verbs::Result<(QpId, QpId)> {
    let (a, b) = (near.create_qp(spec.clone())?, far.create_qp(spec)?);
    near.connect(a, &far.endpoint(b)?)?;
    far.connect(b, &near.endpoint(a)?)?;
    Ok((a, b))
}

/// Creates a queue pair, and connects it to that of the process at the other end of `link`, which
/// makes the same call. It returns when both are connected.
pub fn connect_over(link: &mut Link, worker: &mut Worker, spec: QpSpec) -> Result<QpId> {
    let qp = worker.create_qp(spec)?;
    let theirs = link.exchange(worker.endpoint(qp)?.to_bytes())?;
    worker.connect(qp, &Endpoint::from_bytes(&theirs)?)?;
    link.exchange([])?;
    Ok(qp)
}

/// A worker with two queue pairs that are connected to each other. Tests take it apart:
/// `let Pair { mut worker, pd, a, b } = Pair::new(env)?`.
pub struct Pair {
    pub worker: Worker,
    pub pd: Pd,
    pub a: QpId,
    pub b: QpId,
}

impl Pair {
    /// On the row's [`reliable`] transport.
    pub fn new(env: &Env) -> rdma_verbs::Result<Self> {
        Self::of(env, reliable(env))
    }

    /// With both ends made from `spec`.
    pub fn of(env: &Env, spec: impl Into<QpSpec>) -> rdma_verbs::Result<Self> {
        Self::within(worker(env)?, on_port(env, spec))
    }

    /// In a given worker.
    pub fn within(mut worker: Worker, spec: QpSpec) -> rdma_verbs::Result<Self> {
        let (a, b) = connect(&mut worker, spec.clone(), spec)?;
        Ok(Self { pd: worker.pd().clone(), worker, a, b })
    }
}

/// Bounded waits for a worker's reports.
pub trait Reports {
    /// The next report, good or bad.
    fn report(&mut self) -> Result<Done>;

    /// Fails if anything is reported within a [`MOMENT`].
    fn stays_quiet(&mut self) -> Result;

    /// The next `count` reports, good or bad, sorted by tag.
    fn report_list(&mut self, count: usize) -> Result<Vec<Done>> {
        let next = |had| self.report().with_context(|| format!("after {had} of {count} reports"));
        let mut all = (0..count).map(next).collect::<Result<Vec<_>>>()?;
        all.sort_by_key(Done::tag);
        Ok(all)
    }

    /// As [`report_list`](Self::report_list), and each must be a success.
    fn success_list(&mut self, count: usize) -> Result<Vec<Done>> {
        let all = self.report_list(count)?;
        for done in &all {
            done.result().with_context(|| format!("{done:?}"))?;
        }
        Ok(all)
    }

    /// [`report_list`](Self::report_list) as an array, for a pattern to take apart.
    fn reports<const N: usize>(&mut self) -> Result<[Done; N]> {
        Ok(self.report_list(N)?.try_into().expect("the list has that length"))
    }

    /// [`success_list`](Self::success_list) as an array.
    fn successes<const N: usize>(&mut self) -> Result<[Done; N]> {
        Ok(self.success_list(N)?.try_into().expect("the list has that length"))
    }
}

impl Reports for Worker {
    fn report(&mut self) -> Result<Done> {
        self.wait(PATIENCE)?.into_done().context("an event that belongs to no request")
    }

    fn stays_quiet(&mut self) -> Result {
        match self.wait(MOMENT) {
            Ok(event) => anyhow::bail!("nothing should have happened, but {event:?} did"),
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Sends one message from `a` to `b` of an idle worker, and checks what arrives.
pub fn ping(worker: &mut Worker, a: QpId, b: QpId) -> Result {
    let message = pattern(77, 100);
    worker.recv(b, worker.pd().alloc_buf(128)?, 0)?;
    worker.post(a, Op::send(worker.pd().buf_from(&message)?), 1)?;
    let [received, _] = worker.successes()?;
    assert_eq!(received.data(), message);
    Ok(())
}

/// The size of a page in bytes: 4 KiB on x86-64, and up to 64 KiB on aarch64.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The tags of some reports.
pub fn tags(reports: &[Done]) -> Vec<u64> {
    reports.iter().map(Done::tag).collect()
}

/// `len` bytes that differ with the seed and the position, so that a wrong offset shows. None is 0.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((state >> 56) as u8).max(1)
    };
    (0..len).map(next).collect()
}

/// A region that holds `bytes`.
pub fn region_of(pd: &Pd, bytes: &[u8], access: Access) -> rdma_verbs::Result<Region> {
    let region = pd.alloc_region(bytes.len(), access)?;
    region.write(0, bytes).map(|()| region)
}

/// A region of zeroes, and a flag that is raised when the library lets go of its memory.
pub fn watched_region(pd: &Pd, len: usize, access: Access) -> Result<(Region, Released)> {
    let (block, released) = (rdma_verbs::Block::pages(len)?, Released::default());
    let (start, access) = (block.as_ptr(), access | Access::LOCAL_WRITE);
    // SAFETY: the block's fresh pages go with the region, and nothing else points into them.
    let region = unsafe { Region::from_raw(pd, start, len, access, (block, released.on_drop())) }?;
    Ok((region, released))
}

/// Tells whether something has been dropped.
#[derive(Default)]
pub struct Released(std::sync::Arc<()>);

impl Released {
    /// The thing to drop.
    pub fn on_drop(&self) -> impl Send + Sync + use<> {
        self.0.clone()
    }

    /// Whether it is gone.
    pub fn get(&self) -> bool {
        std::sync::Arc::strong_count(&self.0) == 1
    }
}

/// Asserts that two long byte strings are equal, and prints only where they part.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    if found != expected {
        let at = found.iter().zip(expected).position(|(a, b)| a != b).unwrap_or_default();
        panic!("byte {at} of {} is {}, not {}", found.len(), found[at], expected[at]);
    }
}

/// Asserts that `result` is an error of `kind` whose message has each of `words`, and returns it.
#[track_caller]
pub fn refused<T: Debug>(
    result: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    words: &[&str],
) -> Error {
    let error = match result {
        Ok(value) => panic!("expected {kind:?}, and got {value:?}"),
        Err(error) => error.into(),
    };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
    error
}

/// Renames a device in the simulator's stand-in for sysfs, as udev would, and returns its new path.
pub fn rename_in_sysfs(device: &rdma_verbs::Device, name: &str) -> Result<std::path::PathBuf> {
    let new = device.sysfs_path().with_file_name(name);
    std::fs::rename(device.sysfs_path(), &new)?;
    for node in new.parent().unwrap().with_file_name("infiniband_verbs").read_dir()? {
        let ibdev = node?.path().join("ibdev");
        if std::fs::read_to_string(&ibdev).is_ok_and(|old| old.trim() == device.name()) {
            std::fs::write(ibdev, format!("{name}\n"))?;
        }
    }
    Ok(new)
}

/// Runs `work` while another thread takes every event of `channel` that it can get.
pub fn while_stealing_events<T>(channel: &rdma_verbs::CompChannel, work: impl FnOnce() -> T) -> T {
    let working = Released::default();
    std::thread::scope(|scope| {
        let _until_the_end = working.on_drop();
        scope.spawn(|| {
            while !working.get() {
                let _ = channel.wait_event(MOMENT);
            }
        });
        work()
    })
}

/// Whether `fd` becomes readable within `timeout`.
pub fn readable(fd: impl std::os::fd::AsFd, timeout: Duration) -> bool {
    let fd = std::os::fd::AsRawFd::as_raw_fd(&fd.as_fd());
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one live local.
    unsafe { libc::poll(&mut entry, 1, timeout.as_millis() as i32) == 1 }
}
