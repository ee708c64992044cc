//! The protocol of `use_count.rs`, in every interleaving and with every stale load that loom allows.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use loom::cell::UnsafeCell;
use loom::thread;

mod sync {
    pub(super) use loom::sync::{Arc, Mutex, atomic};
}

#[allow(clippy::duplicate_mod, reason = "the same source, on loom's primitives")]
#[path = "use_count.rs"]
mod modelled;

use modelled::{DeferredDrops, Shared, StillUsed, UseRef};

/// Stands for a region. loom fails a run in which a use does not happen before the drop.
struct Memory {
    registered: UnsafeCell<bool>,
    drops: Arc<AtomicUsize>,
}

// SAFETY: loom checks each access to the cell.
unsafe impl Sync for Memory {}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the memory is borrowed exclusively.
        self.registered.with_mut(|registered| unsafe { *registered = false });
        self.drops.fetch_add(1, SeqCst);
    }
}

fn memory() -> (Shared<Memory>, Arc<AtomicUsize>) {
    let drops = Arc::new(AtomicUsize::new(0));
    (Shared::new(Memory { registered: UnsafeCell::new(true), drops: Arc::clone(&drops) }), drops)
}

/// A posted request, which reaches its memory without a handle, as a device does.
struct Request(UseRef, *const Memory, Arc<AtomicUsize>);

impl Request {
    fn post(memory: &Shared<Memory>, worker: &mut DeferredDrops) -> Self {
        let count = memory.known_use_count(worker).unwrap_or_else(|| memory.use_count(worker));
        // SAFETY: the count is this worker's.
        Self(unsafe { count.acquire() }, &**memory, Arc::clone(&memory.drops))
    }

    fn report(self, worker: &mut DeferredDrops) {
        assert_eq!(self.2.load(SeqCst), 0, "the memory was dropped under a request");
        // SAFETY: it has not been dropped, and the reference is this worker's.
        unsafe {
            assert!((*self.1).registered.with(|registered| *registered));
            worker.release(self.0);
        }
    }
}

fn explore(preemptions: Option<usize>, scene: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = preemptions;
    builder.check(scene);
}

#[test]
fn the_last_handle_may_go_while_another_thread_reports_its_requests() {
    explore(None, || {
        let ((memory, drops), mut worker) = (memory(), DeferredDrops::new());
        let requests = [(); 2].map(|()| Request::post(&memory, &mut worker));
        let dropper = thread::spawn(move || drop(memory));
        for request in requests {
            request.report(&mut worker);
            worker.check_mail();
        }
        dropper.join().unwrap();
        worker.check_mail();
        assert_eq!(drops.load(SeqCst), 1);
    });
}

#[test]
fn two_workers_post_and_drop_their_handles_at_once() {
    explore(Some(3), || {
        let (memory, drops) = memory();
        let work = |memory: Shared<Memory>| {
            let mut worker = DeferredDrops::new();
            let request = Request::post(&memory, &mut worker);
            drop(memory);
            request.report(&mut worker);
            worker
        };
        let clone = memory.clone();
        let other = thread::spawn(move || work(clone));
        let mut workers = [work(memory), other.join().unwrap()];
        workers.iter_mut().for_each(DeferredDrops::check_mail);
        assert_eq!(drops.load(SeqCst), 1);
    });
}

#[test]
fn a_worker_may_end_while_the_last_handle_mails_it_the_object() {
    explore(None, || {
        let ((memory, drops), mut worker) = (memory(), DeferredDrops::new());
        let request = Request::post(&memory, &mut worker);
        let dropper = thread::spawn(move || drop(memory));
        request.report(&mut worker);
        drop(worker);
        dropper.join().unwrap();
        assert_eq!(drops.load(SeqCst), 1);
    });
}

#[test]
fn a_close_gets_the_object_only_after_its_last_request() {
    explore(None, || {
        let ((memory, drops), mut worker) = (memory(), DeferredDrops::new());
        let request = Request::post(&memory, &mut worker);
        let closer = thread::spawn(move || memory.into_inner().map(drop));
        request.report(&mut worker);
        assert_ne!(closer.join().unwrap(), Err(StillUsed::ForEver));
        worker.check_mail();
        assert_eq!(drops.load(SeqCst), 1);
    });
}

/// What `Region::try_close` does. It returns a handle that is not the only user.
fn try_close(mut memory: Shared<Memory>) -> Option<Shared<Memory>> {
    assert!(!memory.origin().is_inherited());
    match memory.require_unshared() {
        Ok(()) => memory.into_inner().map(|_| None).expect("it was unshared"),
        Err(why) => {
            assert_eq!(why, StillUsed::ForNow);
            Some(memory)
        }
    }
}

#[test]
fn a_close_that_is_tried_under_a_clone_and_its_request_succeeds_or_changes_nothing() {
    explore(Some(4), || {
        let (memory, drops) = memory();
        let clone = memory.clone();
        let other = thread::spawn(move || {
            let mut worker = DeferredDrops::new();
            let request = Request::post(&clone, &mut worker);
            drop(clone);
            request.report(&mut worker);
        });
        let kept = try_close(memory);
        other.join().unwrap();
        if let Some(memory) = kept {
            let mut worker = DeferredDrops::new();
            Request::post(&memory, &mut worker).report(&mut worker);
            assert!(try_close(memory).is_none());
        }
        assert_eq!(drops.load(SeqCst), 1);
    });
}

#[test]
fn of_two_closes_that_are_tried_at_once_neither_loses_its_handle() {
    explore(None, || {
        let (memory, drops) = memory();
        let clone = memory.clone();
        let other = thread::spawn(move || try_close(clone));
        let (first, second) = (try_close(memory).unwrap(), other.join().unwrap().unwrap());
        drop(first);
        assert!(try_close(second).is_none());
        assert_eq!(drops.load(SeqCst), 1);
    });
}

#[test]
fn a_request_that_is_never_reported_leaks_the_object() {
    explore(None, || {
        let ((mut memory, drops), mut leaker) = (memory(), DeferredDrops::new());
        let _abandoned = Request::post(&memory, &mut leaker);
        assert!(memory.is_in_use());
        drop(leaker);
        let mut successor = DeferredDrops::new();
        Request::post(&memory, &mut successor).report(&mut successor);
        drop(successor);
        assert_eq!(memory.require_unshared(), Err(StillUsed::ForEver));
        assert_eq!(memory.into_inner().map(drop), Err(StillUsed::ForEver));
        assert_eq!(drops.load(SeqCst), 0);
    });
}

#[test]
fn an_object_lives_until_the_last_of_many_workers_lets_go() {
    use super::use_count::{DeferredDrops, Shared};
    let witness = Arc::new(());
    let object = Shared::new(Arc::clone(&witness));
    let mut workers: Vec<_> = (0..100).map(|_| DeferredDrops::new()).collect();
    // SAFETY: each count is its worker's.
    let acquire = |worker| unsafe { object.use_count(worker).acquire() };
    let references: Vec<_> = workers.iter().map(acquire).collect();
    drop(object);
    for (worker, reference) in workers.iter_mut().zip(references) {
        assert_eq!(Arc::strong_count(&witness), 2);
        // SAFETY: as above.
        unsafe { worker.release(reference) };
    }
    assert_eq!(Arc::strong_count(&witness), 1);
}

#[test]
fn a_drop_that_panics_costs_no_other_object() {
    use super::use_count::{DeferredDrops, Shared};
    struct Bomb(#[expect(dead_code, reason = "it shows the drop")] Arc<()>);
    impl Drop for Bomb {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let (witness, mut worker) = (Arc::new(()), DeferredDrops::new());
    let bombs = [(); 3].map(|()| Shared::new(Bomb(Arc::clone(&witness))));
    // SAFETY: the counts are this worker's.
    let references = bombs.each_ref().map(|bomb| unsafe { bomb.use_count(&worker).acquire() });
    drop(bombs);
    for (reference, left) in references.into_iter().zip([2, 1, 0]) {
        // SAFETY: as above.
        assert!(catch_unwind(AssertUnwindSafe(|| unsafe { worker.release(reference) })).is_err());
        assert_eq!(Arc::strong_count(&witness) - 1, left);
    }
}
