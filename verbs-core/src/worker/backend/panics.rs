//! Going on past a panic, as of a user's `Drop`, with work that must be finished. A second
//! panic during the unwinding of the first would abort the process.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// The first panic that was caught. It goes on when this is dropped, unless the thread is unwinding
/// already.
#[derive(Default)]
pub(super) struct Panics(Option<Box<dyn Any + Send>>);

impl Panics {
    /// Runs `step`, which must leave everything consistent if it panics. `None` if it did.
    pub(super) fn catch<T>(&mut self, step: impl FnOnce() -> T) -> Option<T> {
        let caught = catch_unwind(AssertUnwindSafe(step));
        caught.map_err(|panic| _ = self.0.get_or_insert(panic)).ok()
    }
}

impl Drop for Panics {
    fn drop(&mut self) {
        if let Some(panic) = self.0.take().filter(|_| !std::thread::panicking()) {
            resume_unwind(panic);
        }
    }
}
