//! Completion counters. The device keeps each count itself, and copies it to the program's word
//! whenever it changes. It does not touch the word before the first change, and a change by command
//! shows only when the device next looks for work.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crate::ObjectKind;
use crate::abi::efa::*;
use crate::abi::ioctl::*;
use crate::abi::verbs::*;
use crate::dma::{Dma, Rights};
use crate::nic::Core;
use crate::nic::qp::State;
use crate::sys::{Map, Reply, require};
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
    /// A count in the memory that `buffer` describes.
    fn new(buffer: ib_uverbs_buffer_desc, max: u64) -> Reply<Self> {
        let (place, len) = (buffer.addr, buffer.length);
        require(len == 8 && place.is_multiple_of(8) && buffer.flags == 0, libc::EINVAL)?;
        let word = match buffer.r#type {
            IB_UVERBS_BUFFER_TYPE_DMABUF => Dma::map(buffer.fd, place, len)?,
            IB_UVERBS_BUFFER_TYPE_VA => Dma::pin(place, len, Rights::Write)?,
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
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_COMP_CNTR_CAPS) => {
                call.output_if_asked(
                    UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_COUNTERS,
                    &MAX_COUNTERS.to_ne_bytes(),
                )?;
                call.output_if_asked(
                    UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_VALUE,
                    &self.max_value.to_ne_bytes(),
                )?;
                call.output_if_asked(
                    UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_SUPPORTED_QP_ATTACH_OPS,
                    &ALL_OPERATIONS.to_ne_bytes(),
                )
            }
            (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_ATTACH_COMP_CNTR) => self.attach(core, call),
            (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_CREATE) => self.create(core, call),
            (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_DESTROY) => core
                .destroy(call.context, COUNTER, call.handle(UVERBS_ATTR_DESTROY_COMP_CNTR_HANDLE)?)
                .map(drop),
            (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_MODIFY) => self.modify(core, call),
            _ => Err(libc::EPROTONOSUPPORT),
        }
    }

    fn get(&self, core: &mut Core, call: &Call, handle: u32) -> Reply<&Arc<Counter>> {
        core.objects.get(call.context, COUNTER, handle)?;
        self.by_handle.get(&handle).ok_or(libc::ENOENT)
    }

    fn create(&mut self, core: &mut Core, call: &Call) -> Reply {
        let count = |id| Count::new(call.input(id)?, self.max_value);
        let counter = [
            count(EFA_IB_ATTR_CREATE_COMP_CNTR_COMP_BUFFER)?,
            count(EFA_IB_ATTR_CREATE_COMP_CNTR_ERR_BUFFER)?,
        ];
        let handle = core.objects.add(call.context, COUNTER, MAX_COUNTERS, &[])?;
        self.by_handle.insert(handle, Arc::new(counter));
        call.set_handle(UVERBS_ATTR_CREATE_COMP_CNTR_HANDLE, handle)
    }

    fn modify(&mut self, core: &mut Core, call: &Call) -> Reply {
        const SET: u64 = 0;
        const ADD: u64 = 1;
        let handle = call.handle(UVERBS_ATTR_MODIFY_COMP_CNTR_HANDLE)?;
        let which = call.number(UVERBS_ATTR_MODIFY_COMP_CNTR_ENTRY)? as usize;
        let count = self.get(core, call, handle)?.get(which).ok_or(libc::EINVAL)?;
        match (
            call.number(UVERBS_ATTR_MODIFY_COMP_CNTR_OP)?,
            call.number(UVERBS_ATTR_MODIFY_COMP_CNTR_VALUE)?,
        ) {
            (SET, value) if value <= count.max => count.set(value),
            (ADD, amount) => count.add(amount),
            _ => return Err(libc::EINVAL),
        }
        self.late.push((handle, which));
        Ok(())
    }

    fn attach(&self, core: &mut Core, call: &Call) -> Reply {
        let qp = call.handle(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_HANDLE)?;
        let handle = call.handle(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_CNTR_HANDLE)?;
        let mask = call.number32(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_OP_MASK)?;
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
