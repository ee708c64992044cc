//! Owning a C object, and destroying it before its parents.

use std::ffi::c_int;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::device::Presence;
use crate::domain::dropping_blocks_after;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::fork::Origin;
use crate::sys::call;

/// Names a CQ, QP or SRQ in events. No two objects of a process ever share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(pub(crate) u64);

impl ObjectId {
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// The value for a C object's user context field.
    pub(crate) fn as_context(self) -> *mut std::ffi::c_void {
        std::ptr::without_provenance_mut(self.0 as usize)
    }

    pub(crate) fn from_context(context: *mut std::ffi::c_void) -> Self {
        Self(context.addr() as u64)
    }
}

/// The C function that destroys a `T`, with its name.
pub type Destructor<T> = (&'static str, unsafe extern "C" fn(*mut T) -> c_int);

/// A C object and `P`, everything that it depends on.
///
/// The parents are dropped only after the object is destroyed. If that fails the device may still
/// reach them, so they are leaked. So they are in a forked child, which leaves the object alone.
pub struct Handle<T, P> {
    raw: NonNull<T>,
    destructor: Destructor<T>,
    device: Arc<str>,
    /// `None` for a context, and for what belongs to no device.
    presence: Option<Arc<Presence>>,
    life: Life,
    origin: Origin,
    parents: ManuallyDrop<P>,
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Alive,
    Destroyed,
    Leaked,
}

// SAFETY: libibverbs objects are not tied to a thread. Wrappers of the lock-free ones add their
// own exclusion.
unsafe impl<T, P: Send> Send for Handle<T, P> {}
// SAFETY: a shared handle gives out only the pointer, and using that is `unsafe`.
unsafe impl<T, P: Sync> Sync for Handle<T, P> {}

impl<T, P> Handle<T, P> {
    /// Takes ownership of `raw`.
    ///
    /// # Safety
    /// `raw` is live, nothing else destroys it, and `destructor` is the function that does.
    pub unsafe fn new(
        raw: NonNull<T>,
        destructor: Destructor<T>,
        device: Arc<str>,
        parents: P,
    ) -> Self {
        let (origin, parents) = (Origin::here(), ManuallyDrop::new(parents));
        Self { raw, destructor, device, presence: None, life: Life::Alive, origin, parents }
    }

    /// Lets the object be destroyed after its device is removed. The parents must keep the device's
    /// context open.
    pub(crate) fn on_device(mut self, presence: Arc<Presence>) -> Self {
        self.presence = Some(presence);
        self
    }

    /// The object, live as long as the handle is and `destroy` has not been called.
    #[inline]
    pub fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// What the object depends on.
    #[inline]
    pub fn parents(&self) -> &P {
        &self.parents
    }

    /// The process that made the object, and alone may end it.
    pub(crate) fn origin(&self) -> Origin {
        self.origin
    }

    /// Whether no destroy has been tried yet.
    pub(crate) fn is_alive(&self) -> bool {
        self.life == Life::Alive
    }

    /// Destroys the object and releases the parents.
    ///
    /// # Errors
    /// The destroy's, or `InvalidState` in a forked child. The parents are leaked then.
    pub fn close(mut self) -> Result<()> {
        self.destroy()
    }

    /// Destroys the object but keeps the parents until the handle is dropped. The pointer is not
    /// to be used afterwards. A failed destroy is never retried: some providers free even then.
    pub(crate) fn destroy(&mut self) -> Result<()> {
        if !self.is_alive() {
            return Ok(());
        }
        let (verb, destroy) = self.destructor;
        self.origin.require_here(verb).inspect_err(|_| self.life = Life::Leaked)?;
        // SAFETY: `new`'s contract, and `life` lets this run once.
        let destroy = || call::status(verb, || unsafe { destroy(self.raw()) });
        let result = dropping_blocks_after(|| match &self.presence {
            // SAFETY: the parents keep the context open.
            Some(presence) => unsafe { presence.destroy(destroy) },
            None => destroy(),
        });
        self.life = if result.is_ok() { Life::Destroyed } else { Life::Leaked };
        result.map_err(|error| {
            error.with_device(&self.device).because("whatever the device can still reach is leaked")
        })
    }
}

impl<T, P> Drop for Handle<T, P> {
    fn drop(&mut self) {
        // `close` is how a caller learns of a failure.
        let _ = self.destroy();
        if self.life == Life::Destroyed {
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.parents) }
        }
    }
}

impl<T, P> fmt::Debug for Handle<T, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:p} on {}", self.raw, self.device)
    }
}

/// Takes a shared object out of its last handle, for a `close` method.
///
/// # Errors
/// `Busy` if there is another handle.
pub fn sole_owner<T>(shared: Arc<T>, what: &str) -> Result<T> {
    Arc::into_inner(shared).ok_or_else(|| {
        let cause = format!("the {what} is still in use; it is destroyed with its last user");
        Error::new(ErrorKind::Busy, cause)
    })
}

/// Locks a mutex whose contents are valid at every point where a holder can panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
