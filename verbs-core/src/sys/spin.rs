//! A lock that one C function takes and another releases, as a provider's are.

use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Default)]
pub(crate) struct SpinLock(AtomicBool);

impl SpinLock {
    pub(crate) fn lock(&self) {
        while self.0.swap(true, Ordering::Acquire) {
            std::thread::yield_now();
        }
    }

    pub(crate) fn unlock(&self) {
        self.0.store(false, Ordering::Release);
    }
}
