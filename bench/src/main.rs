//! Runs the cases that `cargo xtask bench` names, for callgrind to count or for criterion to time.
//!
//! ```text
//! verbs-bench count|time DIRECTORY CASE...
//! ```
//!
//! The directory has `rig-c.so` and `rig-sideway.so`, and gets criterion's results. A case is
//! `DEVICE/PATH/WORK/BATCH/QPS/all|last/wr|classic/ex|classic`: see [`rig::Job`].

mod raw;
mod rig;
mod rounds;
mod setup;
#[cfg(feature = "time")]
mod time;
mod worker;

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::hint::black_box;
use std::path::Path;
use std::{ptr, slice};

use anyhow::{Context, Result, bail, ensure};
use rig::{COUNT, COUNTER, Job, MOST, Open, PAGE, Plan, READ, SEND, SMALL, Select, WRITE};
use verbs_sim::{Device, Model};

/// How many rounds of a case are counted. `cargo xtask bench` divides by this.
const ROUNDS: usize = 64;

/// A contender's queues, on a simulated device of their own. They are never destroyed.
#[derive(Clone, Copy)]
struct Rig {
    device: &'static Device,
    state: *mut c_void,
    select: Select,
}

impl Rig {
    fn open(device: &str, path: &str, qps: u32, directory: &Path) -> Result<Self> {
        let (open, select): (Open, Select) = match path {
            "raw" => (raw::open, raw::select),
            "worker" => (worker::open::<false>, worker::select),
            "direct" => (worker::open::<true>, worker::select),
            // SAFETY: xtask built the library from `baseline.c` or `sideway/`. It is never unloaded.
            _ => unsafe {
                let library = libloading::Library::new(directory.join(format!("rig-{path}.so")))?;
                let library = Box::leak(Box::new(library));
                (*library.get(b"rig_open")?, *library.get(b"rig_select")?)
            },
        };
        let efa = device == "efa";
        let builder = Device::builder(if efa { Model::Efa } else { Model::Mlx5 }).stepped();
        let device = Box::leak(Box::new(builder.build()?));
        // SAFETY: the name is a C string.
        let state = unsafe { open(CString::new(device.name())?.as_ptr(), efa, qps) };
        ensure!(!state.is_null(), "the queues could not be made");
        Ok(Self { device, state, select })
    }
}

#[derive(Clone, Copy)]
struct Case {
    rig: Rig,
    job: Job,
    plan: Plan,
    /// What the poll must return.
    sum: u64,
    /// The value of the next word that is moved. It is new in every round of every case.
    word: u64,
    /// The next of the rig's turns.
    turn: usize,
}

impl Case {
    fn new(
        name: &str,
        directory: &Path,
        rigs: &mut HashMap<String, Rig>,
        number: u64,
    ) -> Result<Self> {
        let &[device, path, work, batch, qps, signal, post, poll] =
            &*name.split('/').collect::<Vec<_>>()
        else {
            bail!("a case has eight parts");
        };
        let work = match work {
            "write" => WRITE,
            "send" => SEND,
            "read" => READ,
            "counter" => COUNTER,
            _ => bail!("there is no work {work}"),
        };
        let (classic_post, classic_poll) = (post == "classic", poll == "classic");
        let job = Job {
            work,
            batch: batch.parse()?,
            signal_last: signal == "last",
            classic_post,
            classic_poll,
        };
        ensure!([1, MOST as u32].contains(&job.batch), "a batch has 1 or {MOST} requests");

        let key = format!("{device}/{path}/{qps}");
        if !rigs.contains_key(&key) {
            rigs.insert(key.clone(), Rig::open(device, path, qps.parse()?, directory)?);
        }
        let (rig, mut plan) = (rigs[&key], Plan::default());
        // SAFETY: the function and the state are of one contender.
        ensure!(unsafe { (rig.select)(rig.state, &job, &mut plan) }, "the job was refused");

        // A worker reports unsignalled requests too.
        let (batch, reports_all) = (u64::from(job.batch), matches!(path, "worker" | "direct"));
        let sends: u64 = if job.signal_last && !reports_all { batch } else { (1..=batch).sum() };
        let sum = match work {
            COUNTER => COUNT,
            SEND => sends + (1..=batch).map(|id| MOST as u64 + id).sum::<u64>(),
            _ => sends,
        };
        Ok(Self { rig, job, plan, sum, word: (number + 1) << 48, turn: 0 })
    }

    /// The first `batch` places of `addresses`, which no request is using.
    fn places(&self, addresses: [usize; MOST]) -> Vec<&'static mut [u8]> {
        let len = if self.job.work == READ { PAGE } else { SMALL };
        let count = if self.job.work == COUNTER { 0 } else { self.job.batch as usize };
        // SAFETY: the plan's addresses have that many bytes, apart from each other, which nothing
        // else touches between rounds.
        let place =
            |&at| unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(at), len) };
        addresses[..count].iter().map(place).collect()
    }

    /// Gives the next round new data to move.
    fn fill(&mut self) {
        for place in self.places(self.plan.from) {
            self.word += 1;
            place
                .chunks_exact_mut(8)
                .for_each(|word| word.copy_from_slice(&self.word.to_ne_bytes()));
        }
    }

    fn check(&self, sum: u64) -> Result<()> {
        ensure!(sum == self.sum, "the poll gave {sum:#x}, not {:#x}", self.sum);
        let (mut sent, mut arrived) = (self.places(self.plan.from), self.places(self.plan.to));
        // EFA completes requests in any order, so buffers change places.
        if self.rig.device.model() == Model::Efa {
            sent.sort_unstable();
            arrived.sort_unstable();
        }
        ensure!(sent == arrived, "the data did not arrive");
        Ok(())
    }
}

/// Has callgrind write three counts: of the first rounds, which bind symbols; of the rounds that
/// matter; and of as many empty ones.
fn count(case: &mut Case) -> Result<()> {
    for (count, real) in [(2, true), (ROUNDS, true), (ROUNDS, false)] {
        rounds::run(case, count, real)?;
        bench_counted();
    }
    Ok(())
}

/// Callgrind writes its counts out, and starts again from zero, at this function.
#[unsafe(no_mangle)]
#[inline(never)]
fn bench_counted() {
    black_box(());
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [mode, directory, names @ ..] = &arguments[..] else {
        bail!("run this through `cargo xtask bench`");
    };
    let (directory, mut rigs) = (Path::new(directory), HashMap::new());
    for (number, name) in (0..).zip(names) {
        let mut run = || {
            let mut case = Case::new(name, directory, &mut rigs, number)?;
            match mode.as_str() {
                "count" => count(&mut case),
                #[cfg(feature = "time")]
                "time" => time::time(&mut case, &number.to_string(), directory),
                _ => bail!("this build cannot {mode}"),
            }
        };
        run().with_context(|| name.clone())?;
    }
    Ok(())
}
