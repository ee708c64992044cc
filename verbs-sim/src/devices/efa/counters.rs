//! Completion counters. The device keeps each count itself, and copies it to the program's word
//! whenever it changes. It does not touch the word before the first change, and a change by command
//! shows only when the device next looks for work.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crate::ObjectKind;
use crate::dma::{Dma, Rights};
use crate::nic::Core;
use crate::nic::qp::State;
use crate::sys::{Fields, Map, Reply, require};
use crate::uverbs::Call;

const COUNTER: ObjectKind = ObjectKind::Vendor("completion counter");
const MAX_COUNTERS: u32 = 512;
pub(super) const DEFAULT_MAX_VALUE: u64 = (1 << 31) - 1;

/// The operations, by their bits in an attach mask.
#[derive(Clone, Copy)]
pub(super) enum Counted {
    Send,
    Receive,
    Read,
    RemoteRead,
    Write,
    RemoteWrite,
}

const OPERATIONS: usize = 6;
const ALL_OPERATIONS: u32 = (1 << OPERATIONS) - 1;

/// Changed only under the device's lock.
struct Count {
    value: AtomicU64,
    max: u64,
    word: Dma,
}

impl Count {
    /// A count in the memory that an `ib_uverbs_buffer_desc` describes.
    fn new(buffer: &[u8], max: u64) -> Reply<Self> {
        let (place, len) = (buffer.u64(16), buffer.u64(24));
        require(len == 8 && place.is_multiple_of(8) && buffer.u32(8) == 0, libc::EINVAL)?;
        let word = match buffer.u32(0) {
            0 => Dma::map(buffer.u32(4) as i32, place, len)?,
            1 => Dma::pin(place, len, Rights::Write)?,
            _ => return Err(libc::EINVAL),
        };
        Ok(Self { value: AtomicU64::new(0), max, word })
    }

    /// The release makes the data that was counted visible before its count.
    fn publish(&self) {
        self.word.atomic_u64(0).store(self.value.load(Ordering::Relaxed), Ordering::Release);
    }

    fn set(&self, value: u64) {
        self.value.store(value, Ordering::Relaxed);
    }

    fn add(&self, amount: u64) {
        let sum = u128::from(self.value.load(Ordering::Relaxed)) + u128::from(amount);
        self.set((sum % (u128::from(self.max) + 1)) as u64);
    }
}

/// Successes, then errors.
type Counter = [Count; 2];

/// The counter of each of a QP's operations. Nothing but the QP's end detaches one.
#[derive(Default)]
pub(super) struct Attached([OnceLock<Arc<Counter>>; OPERATIONS]);

impl Attached {
    pub fn count(&self, operation: Counted, succeeded: bool) {
        if let Some(counter) = self.0[operation as usize].get() {
            let count = &counter[usize::from(!succeeded)];
            count.add(1);
            count.publish();
        }
    }
}

pub(super) struct Counters {
    max_value: u64,
    by_handle: Map<Arc<Counter>>,
    by_qp: Map<Arc<Attached>>,
    /// The counts that commands have changed and that do not show yet: a handle, and which.
    late: Vec<(u32, usize)>,
}

impl Counters {
    pub fn new(max_value: u64) -> Self {
        Self { max_value, by_handle: Map::default(), by_qp: Map::default(), late: Vec::new() }
    }

    pub fn publish_late(&mut self) {
        for (handle, which) in self.late.drain(..) {
            if let Some(counter) = self.by_handle.get(&handle) {
                counter[which].publish();
            }
        }
    }

    pub fn of_qp(&mut self, handle: u32) -> Arc<Attached> {
        self.by_qp.entry(handle).or_default().clone()
    }

    pub fn forget(&mut self, handle: u32) {
        self.by_handle.remove(&handle);
        self.by_qp.remove(&handle);
    }

    pub fn method(&mut self, core: &mut Core, call: &Call) -> Reply {
        match (call.object, call.method) {
            (0, 8) => {
                call.output_if_asked(0, &MAX_COUNTERS.to_ne_bytes())?;
                call.output_if_asked(1, &self.max_value.to_ne_bytes())?;
                call.output_if_asked(2, &ALL_OPERATIONS.to_ne_bytes())
            }
            (4, 2) => self.attach(core, call),
            (19, 0) => self.create(core, call),
            (19, 1) => core.destroy(call.context, COUNTER, call.handle(0)?).map(drop),
            (19, 2) => self.modify(core, call),
            _ => Err(libc::EPROTONOSUPPORT),
        }
    }

    fn get(&self, core: &mut Core, call: &Call, handle: u32) -> Reply<&Arc<Counter>> {
        core.objects.get(call.context, COUNTER, handle)?;
        self.by_handle.get(&handle).ok_or(libc::ENOENT)
    }

    fn create(&mut self, core: &mut Core, call: &Call) -> Reply {
        let count = |id| Count::new(&call.input::<[u8; 32]>(id)?, self.max_value);
        let counter = [count(0x1000)?, count(0x1001)?];
        let handle = core.objects.add(call.context, COUNTER, MAX_COUNTERS, &[])?;
        self.by_handle.insert(handle, Arc::new(counter));
        call.set_handle(0, handle)
    }

    fn modify(&mut self, core: &mut Core, call: &Call) -> Reply {
        let (handle, which) = (call.handle(0)?, call.number(1)? as usize);
        let count = self.get(core, call, handle)?.get(which).ok_or(libc::EINVAL)?;
        match (call.number(2)?, call.number(3)?) {
            (0, value) if value <= count.max => count.set(value),
            (1, amount) => count.add(amount),
            _ => return Err(libc::EINVAL),
        }
        self.late.push((handle, which));
        Ok(())
    }

    fn attach(&self, core: &mut Core, call: &Call) -> Reply {
        let (qp, handle, mask) = (call.handle(0)?, call.handle(1)?, call.number32(2)?);
        let counter = self.get(core, call, handle)?;
        let number = core.objects.get(call.context, ObjectKind::QueuePair, qp)?.number;
        let early = core.with_qp(number, |_, qp| qp.attr.state <= State::Init) == Some(true);
        require(early && (1..=ALL_OPERATIONS).contains(&mask), libc::EINVAL)?;
        let slots = &self.by_qp.get(&qp).ok_or(libc::ENOENT)?.0;
        let chosen = || (0..OPERATIONS).filter(|bit| mask >> bit & 1 != 0).map(|bit| &slots[bit]);
        require(chosen().all(|slot| slot.get().is_none()), libc::EBUSY)?;
        for slot in chosen() {
            slot.get_or_init(|| counter.clone());
        }
        core.objects.depend(qp, handle);
        Ok(())
    }
}
