//! The microbenchmarks: one kind of request on fixed addresses, in batches whose size the compiler
//! knows, on one queue pair or on many.

mod raw;
pub mod rig;
mod setup;
mod worker;

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::{ptr, slice};

use anyhow::{Context, Result, bail, ensure};
use rig::{COUNT, COUNTER, Job, MOST, Open, PAGE, Plan, READ, SEND, SMALL, Select, WRITE};
use verbs_sim::{Device, Model};

use crate::case::Case;
use crate::rounds::{Referee, Trial};

/// A contender's queues, on a simulated device of their own. They are never destroyed.
#[derive(Clone, Copy)]
struct Rig {
    device: &'static Device,
    state: *mut c_void,
    select: Select,
}

impl Rig {
    fn open(case: &Case) -> Result<Self> {
        let (open, select): (Open, Select) = match case.path {
            "raw" => (raw::open, raw::select),
            "worker" => (worker::open::<false>, worker::select),
            "direct" => (worker::open::<true>, worker::select),
            _ => {
                let library = case.library("micro")?;
                // SAFETY: every contender gives these names these types.
                unsafe { (*library.get(b"rig_open")?, *library.get(b"rig_select")?) }
            }
        };
        let device = Box::leak(Box::new(case.new_device()?));
        // SAFETY: the name is a C string.
        let state = unsafe { open(CString::new(device.name())?.as_ptr(), case.efa, case.qps) };
        ensure!(!state.is_null(), "the queues could not be made");
        Ok(Self { device, state, select })
    }
}

/// The rigs that have been made. Later cases use them again, since 2,000 queue pairs take a while.
pub struct Rigs {
    rigs: HashMap<String, Rig>,
    /// A rig does one job at a time, so cases of one contender that take turns need a rig each.
    in_turns: bool,
    cases: u64,
}

impl Rigs {
    pub fn new(in_turns: bool) -> Self {
        Self { rigs: HashMap::new(), in_turns, cases: 0 }
    }

    pub fn open(&mut self, case: &Case) -> Result<Trial> {
        let work = match case.work {
            "write" => WRITE,
            "send" => SEND,
            "read" => READ,
            "counter" => COUNTER,
            other => bail!("there is no work {other}"),
        };
        let &Case { batch, signal_last, classic_post, classic_poll, .. } = case;
        let job = Job { work, batch, signal_last, classic_post, classic_poll };
        ensure!([1, MOST as u32].contains(&batch), "a batch has 1 or {MOST} requests");

        let apart = self.in_turns && case.path == "c" && signal_last;
        let key = format!("{}/{}/{}/{apart}", case.efa, case.path, case.qps);
        if !self.rigs.contains_key(&key) {
            self.rigs.insert(key.clone(), Rig::open(case)?);
        }
        let (rig, mut plan) = (self.rigs[&key], Plan::default());
        // SAFETY: the function and the state are of one contender.
        ensure!(unsafe { (rig.select)(rig.state, &job, &mut plan) }, "the job was refused");

        // A worker reports unsignalled requests too.
        let (batch, reports_all) = (u64::from(batch), matches!(case.path, "worker" | "direct"));
        let sends: u64 = if signal_last && !reports_all { batch } else { (1..=batch).sum() };
        let sum = match work {
            COUNTER => COUNT,
            SEND => sends + (1..=batch).map(|id| MOST as u64 + id).sum::<u64>(),
            _ => sends,
        };
        self.cases += 1;
        let checks = Checks { device: rig.device, job, plan, sum, word: self.cases << 48 };
        Ok(Trial {
            name: case.name.into(),
            contender: (plan.run.context("the job has no plan")?, rig.state),
            referee: Some(Box::new(checks)),
            batch: batch as usize,
            qps: case.qps as usize,
            counted_rounds: (2, 64),
            turn: 0,
        })
    }
}

struct Checks {
    device: &'static Device,
    job: Job,
    plan: Plan,
    /// What the poll must return.
    sum: u64,
    /// The value of the next word that is moved. It is new in every round of every case.
    word: u64,
}

impl Checks {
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
}

impl Referee for Checks {
    fn prepare(&mut self) -> Result<()> {
        for place in self.places(self.plan.from) {
            self.word += 1;
            place
                .chunks_exact_mut(8)
                .for_each(|word| word.copy_from_slice(&self.word.to_ne_bytes()));
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        self.device.step();
        Ok(())
    }

    fn check(&mut self, sum: u64) -> Result<()> {
        ensure!(sum == self.sum, "the poll gave {sum:#x}, not {:#x}", self.sum);
        let (mut sent, mut arrived) = (self.places(self.plan.from), self.places(self.plan.to));
        // EFA completes requests in any order, so buffers change places.
        if self.device.model() == Model::Efa {
            sent.sort_unstable();
            arrived.sort_unstable();
        }
        ensure!(sent == arrived, "the data did not arrive");
        Ok(())
    }
}
