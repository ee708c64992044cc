//! Keeping a forked child away from its parent's objects.
//!
//! A child has copies of the handles, but shares the kernel's objects behind them. It lacks the memory
//! of blocks, and may have mapped something else there. It has no thread to release the locks that it
//! inherits. So whatever it drops of all that is leaked, and no code of its owners runs.

mod protection;

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use crate::error::{Error, ErrorExt, ErrorKind, Result};
pub use protection::ForkStatus;
pub(crate) use protection::before_opening;

/// It rises in each child. A process id could be reused, or be the same in a new PID namespace.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made something.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        extern "C" fn in_the_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        // A `Once` could be inherited while it runs. Threads that race here only count a fork twice.
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.load(Acquire) {
            // SAFETY: the handler only changes an atomic, which is allowed after a fork.
            let failure = unsafe { libc::pthread_atfork(None, None, Some(in_the_child)) };
            WATCHING.fetch_or(failure == 0, Release);
        }
        Self(FORKS.load(Relaxed))
    }

    /// Whether this process is a descendant of that one.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }

    /// Refuses `what` in a descendant.
    ///
    /// # Errors
    /// `InvalidState` there.
    pub fn require_here(self, what: &str) -> Result<()> {
        if !self.is_inherited() {
            return Ok(());
        }
        let cause = format!("{what} is refused: the object belongs to the parent of this fork");
        Err(Error::new(ErrorKind::InvalidState, cause)
            .with_remedy("in a child, drop what is inherited, and make new objects"))
    }
}

/// A value that is dropped only in the process that made it.
// The value comes first, so that its address is the wrapper's and costs no instruction.
#[repr(C)]
pub(crate) struct LeakInChild<T> {
    value: ManuallyDrop<T>,
    origin: Origin,
}

impl<T> LeakInChild<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), origin: Origin::here() }
    }

    pub(crate) fn origin(&self) -> Origin {
        self.origin
    }

    /// The value, for `what`. A child gets an error instead.
    pub(crate) fn take_for(self, what: &str) -> Result<T> {
        self.origin.require_here(what)?;
        // SAFETY: the wrapper is not dropped, so this is the field's last use.
        Ok(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).value) })
    }
}

impl<T> Deref for LeakInChild<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for LeakInChild<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for LeakInChild<T> {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// A static that starts afresh in a child, where its lock may be held by a thread that is gone.
pub(crate) struct PerProcess<T>(AtomicPtr<(Origin, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub(crate) fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: a pointer that has been stored is never freed.
            match unsafe { current.as_ref() } {
                Some((origin, value)) if !origin.is_inherited() => return value,
                _ => {}
            }
            let fresh = Box::into_raw(Box::new((Origin::here(), T::default())));
            if self.0.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen the box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
