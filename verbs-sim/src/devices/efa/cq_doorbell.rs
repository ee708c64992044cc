//! A CQ's doorbell register, which carries the consumer's count and the request for an event.
//!
//! Hardware sees every write. Memory keeps only the last, and libefa rings again, without the arm
//! bit, after each poll. So "arm, then poll once more" could lose its event. To see every arming,
//! the device wraps `req_notify_cq` in the context's table of functions: libefa's own code still
//! writes the register, and the wrapper then makes the device look.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::dma::{Dma, Rights};
use crate::sys::{Reply, lock};

const ARM: u32 = 1 << 31;
/// `offsetof(struct ibv_context, ops.req_notify_cq)`.
const REQ_NOTIFY_CQ: u64 = 104;

type Arm = unsafe extern "C" fn(*mut c_void, c_int) -> c_int;

static LIBRARY_ARM: OnceLock<Arm> = OnceLock::new();
/// By the address of the `ibv_cq`.
static WATCHED: Mutex<BTreeMap<u64, Weak<CqDoorbell>>> = Mutex::new(BTreeMap::new());

pub(super) struct CqDoorbell {
    page: Dma,
    /// The consumer's count at an arming that has had no event yet.
    armed_at: Mutex<Option<u16>>,
}

impl CqDoorbell {
    pub fn new(page: Dma) -> Arc<Self> {
        Arc::new(Self { page, armed_at: Mutex::new(None) })
    }

    /// Wraps the arming of the `ibv_cq` at `cq`, unless that is not one of libefa's.
    pub fn watch(self: &Arc<Self>, cq: u64) {
        if wrap_arming(cq).is_ok() {
            let mut watched = lock(&WATCHED);
            watched.retain(|_, doorbell| doorbell.strong_count() > 0);
            watched.insert(cq, Arc::downgrade(self));
        }
    }

    fn word(&self) -> u32 {
        self.page.atomic_u32(0).load(Ordering::Acquire)
    }

    /// Whether the register holds an arming that the device has not taken.
    pub fn is_rung(&self) -> bool {
        self.word() & ARM != 0
    }

    fn take_register(&self) -> u32 {
        self.page.atomic_u32(0).fetch_and(!ARM, Ordering::AcqRel)
    }

    /// An armed CQ owes an event for any entry that had not been consumed when it was armed.
    pub fn take_event(&self, produced: u16) -> bool {
        let mut armed_at = lock(&self.armed_at);
        if self.is_rung() {
            *armed_at = Some(self.take_register() as u16);
        }
        armed_at.take_if(|consumed| *consumed != produced).is_some()
    }

    /// Whether [`take_event`](Self::take_event) has anything to look at.
    pub fn is_armed(&self) -> bool {
        self.is_rung() || lock(&self.armed_at).is_some()
    }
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
    // Held across the write, so that the device cannot take the same arming a second time.
    let armed_at = doorbell.as_ref().map(|doorbell| (doorbell, lock(&doorbell.armed_at)));
    // SAFETY: the caller meant these arguments for this function.
    let result = unsafe { library_arm(cq, solicited_only) };
    if let (0, Some((doorbell, mut armed_at))) = (result, armed_at) {
        *armed_at = Some(doorbell.take_register() as u16);
    }
    result
}
