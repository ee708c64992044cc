//! Keeping shared memory registered under requests, without an atomic read-modify-write for each.
//!
//! A region has one [`Tally`] for each `Worker` that has used it. Only that worker writes it, so
//! plain stores do. Posting borrows a handle, so no tally rises once the last handle is being
//! dropped. That drop reads the tallies. If all are zero the region is deregistered there and
//! then. Otherwise it is mailed to each worker that still has requests in it, and goes when the
//! last of them lets go.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::handle::{ObjectId, lock};

/// How many requests of one worker use an object. It has a cache line to itself.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct Tally {
    requests: AtomicUsize,
    /// The object's handles are gone, so the worker holds it, or soon will.
    orphaned: AtomicBool,
}

impl Tally {
    /// Counts one more request. Only the tally's own worker may call this.
    #[inline]
    pub(crate) fn pin(&self) -> Pin {
        self.requests.store(self.requests.load(Relaxed) + 1, Relaxed);
        Pin(NonNull::from(self))
    }

    /// Pairs with the release in [`Keeper::unpin`].
    pub(crate) fn is_zero(&self) -> bool {
        self.requests.load(Acquire) == 0
    }
}

/// One request's count in a [`Tally`]. The tally lives as long as the pin does, or for ever if the
/// pin is dropped without being given to [`Keeper::unpin`].
#[derive(Debug)]
pub(crate) struct Pin(NonNull<Tally>);

// SAFETY: a tally is `Sync`.
unsafe impl Send for Pin {}

/// A tally, and the object that it lies in.
type Orphan = (Pin, Arc<dyn Send + Sync>);

#[derive(Default)]
struct Mailbox {
    has_mail: AtomicBool,
    mail: Mutex<Vec<Orphan>>,
}

/// A worker's side: it holds the objects that only its requests still use.
pub struct Keeper {
    id: u64,
    /// The worker's protection domain.
    pub(crate) keys: ObjectId,
    mailbox: Arc<Mailbox>,
    orphans: HashMap<usize, Arc<dyn Send + Sync>>,
}

impl Keeper {
    pub(crate) fn new(keys: ObjectId) -> Self {
        Self { id: ObjectId::next().0, keys, mailbox: Arc::default(), orphans: HashMap::new() }
    }

    /// Ends a request's use of an object. If that was the last use, the object is dropped.
    #[inline]
    pub(crate) fn unpin(&mut self, pin: Pin) {
        // SAFETY: the pin is still counted, so the tally is alive. The store below may let another
        // thread free it, and is the last access.
        let tally = unsafe { pin.0.as_ref() };
        let (left, orphaned) = (tally.requests.load(Relaxed) - 1, tally.orphaned.load(Relaxed));
        tally.requests.store(left, Release);
        if orphaned && left == 0 {
            self.release(pin.0.addr().get());
        }
    }

    #[cold]
    fn release(&mut self, tally: usize) {
        let orphan = self.orphans.remove(&tally);
        self.read_mail();
        drop(orphan);
    }

    /// Holds `object`, which `tally` lies in, until the tally is zero.
    pub(crate) fn adopt(&mut self, tally: &Tally, object: Arc<dyn Send + Sync>) {
        if !tally.is_zero() {
            tally.orphaned.store(true, Relaxed);
            self.orphans.insert(NonNull::from(tally).addr().get(), object);
        }
    }

    /// Adopts what was mailed. A last request can finish just as its region is being dropped, and
    /// see no sign of that, so the worker also calls this whenever it is idle.
    #[inline]
    pub(crate) fn check_mail(&mut self) {
        if self.mailbox.has_mail.load(Relaxed) {
            self.read_mail();
        }
    }

    #[cold]
    fn read_mail(&mut self) {
        let mut mail = lock(&self.mailbox.mail);
        self.mailbox.has_mail.store(false, Relaxed);
        let letters = std::mem::take(&mut *mail);
        drop(mail);
        for (tally, object) in letters {
            let keep = Arc::clone(&object);
            // SAFETY: the tally lies in the object, which `keep` holds.
            self.adopt(unsafe { tally.0.as_ref() }, object);
            drop(keep);
        }
    }
}

impl std::fmt::Debug for Keeper {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Keeper").field("orphans", &self.orphans.len()).finish_non_exhaustive()
    }
}

/// A region's side: the tallies of the workers that have used it.
///
/// The first worker's is in place, so that the common case is one comparison and no allocation.
/// The others hang in short chains, by worker id.
#[derive(Default)]
pub(super) struct Users {
    first: User,
    others: [OnceLock<Box<User>>; 8],
}

#[derive(Default)]
struct User {
    /// The keeper's id, or 0.
    worker: AtomicU64,
    mailbox: Mutex<Weak<Mailbox>>,
    next: OnceLock<Box<User>>,
    tally: Tally,
}

impl User {
    /// Takes this entry for `keeper` unless a worker has it that is alive or has leaked requests.
    fn claim(&self, keeper: &Keeper) -> bool {
        let mut mailbox = lock(&self.mailbox);
        let vacant = mailbox.strong_count() == 0 && self.tally.is_zero();
        if vacant {
            *mailbox = Arc::downgrade(&keeper.mailbox);
            self.worker.store(keeper.id, Relaxed);
        }
        vacant
    }
}

fn chain(link: &OnceLock<Box<User>>) -> impl Iterator<Item = &User> {
    std::iter::successors(link.get(), |user| user.next.get()).map(|user| &**user)
}

impl Users {
    /// The keeper's tally, if it is the first user. Any other goes on to [`Self::tally_or_new`].
    #[inline]
    pub(super) fn first_tally(&self, keeper: &Keeper) -> Option<&Tally> {
        (self.first.worker.load(Relaxed) == keeper.id).then_some(&self.first.tally)
    }

    /// The keeper's tally. Only a worker's first use of a region takes a lock.
    pub(super) fn tally_or_new(&self, keeper: &Keeper) -> &Tally {
        let mut link = &self.others[keeper.id as usize % self.others.len()];
        if let Some(user) = chain(link).find(|user| user.worker.load(Relaxed) == keeper.id) {
            return &user.tally;
        }
        let mut user = &self.first;
        while !user.claim(keeper) {
            user = link.get_or_init(Box::default);
            link = &user.next;
        }
        &user.tally
    }

    fn all(&self) -> impl Iterator<Item = &User> {
        std::iter::once(&self.first).chain(self.others.iter().flat_map(chain))
    }

    pub(super) fn in_use(&self) -> bool {
        self.all().any(|user| !user.tally.is_zero())
    }

    /// Mails `region`, which `self` lies in, to each worker that has requests in it.
    pub(super) fn hand_over(&self, region: &Arc<impl Send + Sync + 'static>) {
        for user in self.all().filter(|user| !user.tally.is_zero()) {
            user.tally.orphaned.store(true, Relaxed);
            let mailbox = lock(&user.mailbox).upgrade();
            if let Some(mailbox) = mailbox {
                let mut mail = lock(&mailbox.mail);
                mail.push((Pin(NonNull::from(&user.tally)), Arc::clone(region) as _));
                mailbox.has_mail.store(true, Relaxed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_lives_until_the_last_workers_last_request_ends() {
        let region = Arc::new(Users::default());
        let mut keepers: Vec<_> = (0..20).map(|_| Keeper::new(ObjectId(0))).collect();
        let pin = |keeper| region.first_tally(keeper).unwrap_or(region.tally_or_new(keeper)).pin();
        let pins: Vec<_> = keepers.iter().map(pin).collect();
        assert_eq!(region.all().filter(|user| !user.tally.is_zero()).count(), 20);

        region.hand_over(&region);
        let watch = Arc::downgrade(&region);
        drop(region);
        for (keeper, pin) in keepers.iter_mut().zip(pins) {
            assert!(watch.strong_count() > 0);
            keeper.unpin(pin);
        }
        assert_eq!(watch.strong_count(), 0);
    }

    #[test]
    fn the_entries_of_dead_workers_are_reused() {
        let region = Users::default();
        for _ in 0..100 {
            let mut keeper = Keeper::new(ObjectId(0));
            let pin = region.tally_or_new(&keeper).pin();
            keeper.unpin(pin);
        }
        assert_eq!(region.all().count(), 1);
    }
}
