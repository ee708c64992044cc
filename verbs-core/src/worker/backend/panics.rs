//! Going on with a shut-down past a user's `Drop` that panics. A second panic during the unwinding
//! of the first would abort the process.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// The first panic that was caught.
#[derive(Default)]
pub(super) struct Panics(Option<Box<dyn Any + Send>>);

impl Panics {
    /// Runs `step`, which must leave everything consistent if it panics. `None` if it did.
    pub(super) fn catch<T>(&mut self, step: impl FnOnce() -> T) -> Option<T> {
        let caught = catch_unwind(AssertUnwindSafe(step));
        caught.map_err(|panic| _ = self.0.get_or_insert(panic)).ok()
    }

    /// Lets the first panic go on, unless the thread is unwinding already.
    pub(super) fn resume(self) {
        if let Some(panic) = self.0.filter(|_| !std::thread::panicking()) {
            resume_unwind(panic);
        }
    }
}
