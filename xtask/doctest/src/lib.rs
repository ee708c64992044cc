//! The hidden set-up of the workspace's rustdoc examples. `CONTRIBUTING.md` shows its use.
//!
//! rustdoc runs each example in a process of its own. An example therefore calls one of [`plug`],
//! [`rig`], [`pair`] and [`pair_on`], once and before it starts a thread. They panic if they fail.

use std::os::unix::process::CommandExt;
use std::process::{self, Command};
pub use std::time::Duration;
use std::{env, thread};

use verbs_core::QpSpec;
pub use verbs_core::prelude::*;
use verbs_sim::{Device, Devices, Fabric};

/// Gives the process the devices of a list such as `mlx5:link=roce,efa`, on a fabric of their own,
/// and hides the real ones. They are named `mlx5_0`, `mlx5_1`, `efa_0` and so on.
pub fn plug(devices: &str) -> &'static Devices {
    let operators = env::vars_os().filter(|(name, _)| {
        let name = name.to_string_lossy();
        name.starts_with("VERBS_") && !name.starts_with("VERBS_RDMA_CORE")
    });
    // SAFETY: an example calls this before it starts a thread.
    unsafe {
        operators.for_each(|(name, _)| env::remove_var(name));
        env::set_var(Fabric::ENV, Fabric::private().name());
    }
    // An example may poll in a loop without a deadline, as a user's would.
    thread::spawn(|| {
        thread::sleep(Duration::from_secs(120));
        eprintln!("the example has not ended after two minutes");
        process::exit(1)
    });
    match verbs_sim::start(devices) {
        Ok(devices) => Box::leak(Box::new(devices)),
        Err(error) => panic!("the examples run on the simulator, which cannot start: {error}"),
    }
}

/// Starts the example again on the rdma-core that `VERBS_RDMA_CORE_65` leads to. It comes first, in an
/// example that runs only under `cfg(rdma_core_65)`.
pub fn use_rdma_core_65() {
    let prefix = env::var("VERBS_RDMA_CORE_65").expect("xtask sets it together with the cfg");
    let (first, rest) = (format!("{prefix}/lib:"), env::var("LD_LIBRARY_PATH").unwrap_or_default());
    if !rest.starts_with(&first) {
        let mut again = Command::new(env::current_exe().unwrap());
        let error = again.args(env::args_os().skip(1)).env("LD_LIBRARY_PATH", first + &rest).exec();
        panic!("cannot start the example again: {error}");
    }
}

/// The first device of a list, opened.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rig {
    /// The simulated device, for faults.
    pub nic: &'static Device,
    /// Its context.
    pub ctx: Context,
    /// A protection domain.
    pub pd: Pd,
    /// A worker on `pd`, with a CQ of 1,024 entries and no queue pair.
    pub worker: Worker,
}

/// Plugs in `devices`, and opens the first.
pub fn rig(devices: &str) -> Rig {
    let nic = &plug(devices)[0];
    let ctx = Context::open(nic.name()).unwrap();
    let pd = ctx.alloc_pd().unwrap();
    let worker = Worker::new(&pd, ctx.create_cq(1024).unwrap()).unwrap();
    Rig { nic, ctx, pd, worker }
}

/// A [`Rig`] whose worker has two queue pairs that are connected to each other.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pair {
    /// The simulated device, for faults.
    pub nic: &'static Device,
    /// Its context.
    pub ctx: Context,
    /// A protection domain.
    pub pd: Pd,
    /// The worker of both queue pairs.
    pub worker: Worker,
    /// By convention, the sender.
    pub a: QpId,
    /// By convention, the receiver.
    pub b: QpId,
}

/// Two RC queue pairs on an mlx5 device.
pub fn pair() -> Pair {
    pair_on("mlx5", Rc::new())
}

/// Two queue pairs of `spec` on the first of `devices`.
pub fn pair_on(devices: &str, spec: impl Into<QpSpec> + Clone) -> Pair {
    let Rig { nic, ctx, pd, mut worker } = rig(devices);
    let (a, b) = (worker.create_qp(spec.clone()).unwrap(), worker.create_qp(spec).unwrap());
    worker.connect(a, &worker.endpoint(b).unwrap()).unwrap();
    worker.connect(b, &worker.endpoint(a).unwrap()).unwrap();
    Pair { nic, ctx, pd, worker, a, b }
}

/// The next [`Done`], for a hidden line that waits for a request or checks its result.
pub fn next_done(worker: &mut Worker) -> Done {
    match worker.wait(Duration::from_secs(30)).unwrap() {
        Event::Done(done) => done,
        other => panic!("expected a Done, and got {other:?}"),
    }
}
