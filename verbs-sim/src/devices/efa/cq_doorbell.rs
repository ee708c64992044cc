//! A CQ's doorbell register, which carries the consumer's count and the request for an event.
//!
//! Hardware sees every write. Memory keeps only the last, and libefa rings again, without the arm
//! bit, after each poll. So "arm, then poll once more" could lose its event. Unless writes are
//! [trapped](super::trap), the device therefore wraps `req_notify_cq` in the context's table of
//! functions: libefa's own code still writes the register, and the wrapper then makes the device
//! look. For code that writes the register itself, it also looks before it writes each completion.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::trap::Trap;
use crate::Trace;
use crate::dma::{Dma, Rights};
use crate::sys::{Reply, lock};

// The fields of the register, beside the consumer's count in its low 16 bits.
const CMD_SN_SHIFT: u32 = 29;
const CMD_SN: u32 = 3;
const ARM: u32 = 1 << 31;
/// What the device leaves in the register, so that it can tell when that is written again.
const QUIET: u32 = u32::MAX;
/// Room for the writes between two looks, so that a program's poll allocates nothing.
const WRITES_BETWEEN_LOOKS: usize = 1 << 14;
/// `offsetof(struct ibv_context, ops.req_notify_cq)`.
const REQ_NOTIFY_CQ: u64 = 104;

type Arm = unsafe extern "C" fn(*mut c_void, c_int) -> c_int;

static LIBRARY_ARM: OnceLock<Arm> = OnceLock::new();
/// By the address of the `ibv_cq`.
static WATCHED: Mutex<BTreeMap<u64, Weak<CqDoorbell>>> = Mutex::new(BTreeMap::new());

pub(super) struct CqDoorbell {
    page: Dma,
    /// How many completions the CQ holds.
    capacity: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The completions that have been written, and the events that have been sent.
    produced: u16,
    events: u32,
    /// `produced` at the last look. Any write that is found later was made at this count or above.
    produced_before: u16,
    /// The consumer's count at an arming that has had no event yet.
    armed_at: Option<u16>,
    /// A write has shown the consumer to be more than a ring behind.
    overrun: bool,
    /// The writes that a trace has not been offered.
    writes: Vec<u32>,
}

impl CqDoorbell {
    pub fn new(page: Dma, capacity: u32) -> Arc<Self> {
        page.atomic_u32(0).store(QUIET, Ordering::Relaxed);
        let state = State { writes: Vec::with_capacity(WRITES_BETWEEN_LOOKS), ..State::default() };
        Arc::new(Self { page, capacity, state: Mutex::new(state) })
    }

    /// Sees every write from now on. The library has mapped the page.
    pub fn trap(self: &Arc<Self>) -> Reply<Trap> {
        let doorbell = self.clone();
        Trap::set(&self.page, move |offset, value| {
            if offset == 0 {
                let state = &mut *lock(&doorbell.state);
                doorbell.take_register(state);
                doorbell.apply(state, value);
            }
        })
    }

    /// Wraps the arming of the `ibv_cq` at `cq`, unless that is not one of libefa's.
    pub fn watch(self: &Arc<Self>, cq: u64) {
        if wrap_arming(cq).is_ok() {
            let mut watched = lock(&WATCHED);
            watched.retain(|_, doorbell| doorbell.strong_count() > 0);
            watched.insert(cq, Arc::downgrade(self));
        }
    }

    fn take_register(&self, state: &mut State) {
        let register = self.page.atomic_u32(0);
        if register.load(Ordering::Relaxed) != QUIET {
            self.apply(state, register.swap(QUIET, Ordering::AcqRel));
        }
        state.produced_before = state.produced;
    }

    /// An arming counts only if it has the number of events so far. With any other it is taken for a
    /// repeat of one that has had its event.
    fn apply(&self, state: &mut State, value: u32) {
        let consumed = value as u16;
        if value & ARM != 0 && value >> CMD_SN_SHIFT & CMD_SN == state.events & CMD_SN {
            state.armed_at.get_or_insert(consumed);
        }
        // The consumer may be ahead of the last look, so the difference has a sign. That leaves too
        // few bits to judge a ring of 32,768 entries or more.
        let unread = state.produced_before.wrapping_sub(consumed) as i16;
        state.overrun |= self.capacity < 1 << 15 && i32::from(unread) > self.capacity as i32;
        state.writes.push(value);
    }

    /// Counts the completion that `write` hands over.
    pub fn produce(&self, write: impl FnOnce()) {
        let state = &mut *lock(&self.state);
        self.take_register(state);
        write();
        state.produced = state.produced.wrapping_add(1);
    }

    /// An armed CQ owes an event for any entry that had not been consumed when it was armed.
    pub fn take_event(&self) -> bool {
        let state = &mut *lock(&self.state);
        self.take_register(state);
        let produced = state.produced;
        let owes = state.armed_at.take_if(|consumed| *consumed != produced).is_some();
        state.events = state.events.wrapping_add(owes.into());
        owes
    }

    /// Takes the latest write, and records all since the last look as those of the CQ `cq`.
    pub fn look(&self, cq: u32, trace: Option<&mut Vec<Trace>>) -> Found {
        let state = &mut *lock(&self.state);
        self.take_register(state);
        let writes = state.writes.drain(..).map(|value| Trace::CqDoorbell { cq, value });
        if let Some(trace) = trace {
            trace.extend(writes);
        }
        Found { armed: state.armed_at.is_some(), overrun: state.overrun }
    }
}

/// What the writes to a CQ's doorbell have shown.
pub(super) struct Found {
    pub armed: bool,
    pub overrun: bool,
}

fn is_in_libefa(function: usize) -> bool {
    // SAFETY: `Dl_info` is plain pointers; dladdr takes any address, and on success gives a name.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(std::ptr::without_provenance(function), &mut info) != 0
            && CStr::from_ptr(info.dli_fname).to_string_lossy().contains("libefa")
    }
}

fn wrap_arming(cq: u64) -> Reply {
    let pointer_at = |address: u64| {
        let word = Dma::pin(address, 8, Rights::Write)?;
        if word.is_aligned(0, 8) { Ok(word) } else { Err(libc::EINVAL) }
    };
    // An `ibv_cq` starts with its context, which libibverbs sets before the command.
    let context = pointer_at(cq)?.atomic_u64(0).load(Ordering::Relaxed);
    let slot = pointer_at(context.saturating_add(REQ_NOTIFY_CQ))?;
    let (slot, wrapper) = (slot.atomic_u64(0), (arm as *const ()).expose_provenance());
    let current = slot.load(Ordering::Acquire) as usize;
    if current != wrapper {
        crate::sys::require(is_in_libefa(current), libc::EINVAL)?;
        // SAFETY: that slot of the context holds a function of this type.
        LIBRARY_ARM.get_or_init(|| unsafe { std::mem::transmute::<usize, Arm>(current) });
        slot.store(wrapper as u64, Ordering::Release);
    }
    Ok(())
}

unsafe extern "C" fn arm(cq: *mut c_void, solicited_only: c_int) -> c_int {
    let Some(library_arm) = LIBRARY_ARM.get() else { return libc::EIO };
    let doorbell = lock(&WATCHED).get(&(cq.addr() as u64)).and_then(Weak::upgrade);
    // The arming must not replace a write that the device has not seen.
    if let Some(doorbell) = &doorbell {
        doorbell.take_register(&mut lock(&doorbell.state));
    }
    // SAFETY: the caller meant these arguments for this function.
    let result = unsafe { library_arm(cq, solicited_only) };
    if let Some(doorbell) = &doorbell {
        doorbell.take_register(&mut lock(&doorbell.state));
    }
    result
}
