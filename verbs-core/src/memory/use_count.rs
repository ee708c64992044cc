//! Keeping a shared object alive under requests, without an atomic read-modify-write for each.
//!
//! A [`Shared`] object, such as a region, has one [`UseCount`] for each worker that has used it. Only
//! that worker writes it, so plain stores do. Posting borrows a handle, so no count rises once the
//! last handle is being dropped. That drop reads the counts. If all are zero the object is dropped
//! there and then. Otherwise it is mailed to each worker that still has requests in it, and goes when
//! the last of them lets go. `use_count_tests.rs` checks this with loom.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::{OnceLock, PoisonError};

use super::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use super::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use super::sync::{Arc, Mutex};
use crate::fork::{Origin, PerProcess};
use crate::handle::{ObjectId, lock};

/// How many requests of one worker use an object. It has a cache line to itself.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct UseCount {
    requests: AtomicUsize,
    /// The object's handles are gone, so the worker holds it, or soon will.
    orphaned: AtomicBool,
}

impl UseCount {
    /// Counts one more request.
    ///
    /// # Safety
    /// The caller has the count's own [`DeferredDrops`], exclusively.
    #[inline]
    pub(crate) unsafe fn acquire(&self) -> UseRef {
        self.requests.store(self.requests.load(Relaxed) + 1, Relaxed);
        UseRef(NonNull::from(self))
    }

    /// Pairs with the release in [`DeferredDrops::release`].
    fn is_zero(&self) -> bool {
        self.requests.load(Acquire) == 0
    }
}

/// One request's share of a [`UseCount`]. Dropping it without a
/// [release](DeferredDrops::release) leaks the object.
pub(crate) struct UseRef(NonNull<UseCount>);

// SAFETY: a use count is `Sync`.
unsafe impl Send for UseRef {}

impl UseRef {
    /// Whether the object's handles are known to be gone.
    #[inline]
    pub(crate) fn is_orphaned(&self) -> bool {
        // SAFETY: the reference is counted, so the object is alive.
        unsafe { self.0.as_ref() }.orphaned.load(Relaxed)
    }
}

/// An object whose handles are gone, and the receiving worker's count in it.
struct Letter {
    count: UseRef,
    object: Box<dyn Send>,
}

struct Mailbox {
    has_mail: AtomicBool,
    /// `None` once the worker is gone.
    letters: Mutex<Option<Vec<Letter>>>,
}

impl Mailbox {
    fn letters(&self) -> impl std::ops::DerefMut<Target = Option<Vec<Letter>>> {
        self.letters.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A worker's side: it holds the objects that only its requests still use.
///
/// Dropping such an object can run a user's `Drop`, which can panic. So they are dropped one at a
/// time, when nothing else is left to do, and a later call goes on with the rest.
pub(crate) struct DeferredDrops {
    id: u64,
    seat: Seat,
    mailbox: Arc<Mailbox>,
    /// By the address of their counts.
    in_use: HashMap<usize, Box<dyn Send>>,
    unused: Vec<Box<dyn Send>>,
    /// Its counts in objects that another worker used first, with their serial numbers, by the low bits
    /// of those. An entry may outlive its object, whose number no other ever has.
    recent: Box<[Cell<(u64, usize)>; 256]>,
}

impl DeferredDrops {
    pub(crate) fn new() -> Self {
        let mailbox = Mailbox { has_mail: false.into(), letters: Mutex::new(Some(Vec::new())) };
        let (id, seat, mailbox) = (ObjectId::next().0, Seat::take(), Arc::new(mailbox));
        Self {
            id,
            seat,
            mailbox,
            in_use: HashMap::new(),
            unused: Vec::new(),
            recent: Box::new([const { Cell::new((0, 0)) }; 256]),
        }
    }

    /// Ends a request's use of an object. If that was the last use, the object is dropped.
    ///
    /// # Safety
    /// The reference is to one of this worker's counts.
    #[inline]
    pub(crate) unsafe fn release(&mut self, reference: UseRef) {
        let (count, orphaned) = (reference.0.addr().get(), reference.is_orphaned());
        // SAFETY: the caller's promise.
        if unsafe { self.release_shared(reference) } == 0 && orphaned {
            self.release_orphan(count);
        }
    }

    /// [`Self::release`], for a reference that was not [orphaned](UseRef::is_orphaned) just now, which
    /// drops nothing. Returns how many of this worker's requests are left.
    ///
    /// # Safety
    /// As for that.
    #[inline]
    pub(crate) unsafe fn release_shared(&mut self, reference: UseRef) -> usize {
        // SAFETY: the reference is still counted, so a handle, a letter or `in_use` holds the object.
        // The store below may let another thread free it, and is the last access.
        let count = unsafe { reference.0.as_ref() };
        let left = count.requests.load(Relaxed) - 1;
        count.requests.store(left, Release);
        left
    }

    #[cold]
    fn release_orphan(&mut self, count: usize) {
        self.unused.extend(self.in_use.remove(&count));
        self.read_mail();
    }

    /// Takes over what was mailed. A last request can finish just as its object is being dropped,
    /// and see no sign of that, so the worker calls this whenever it is idle.
    #[inline]
    pub(crate) fn check_mail(&mut self) {
        if self.has_mail() {
            self.read_mail();
        }
    }

    #[inline]
    pub(crate) fn has_mail(&self) -> bool {
        self.mailbox.has_mail.load(Relaxed)
    }

    #[cold]
    fn read_mail(&mut self) {
        loop {
            let mut letters = self.mailbox.letters();
            for Letter { count, object } in letters.iter_mut().flat_map(mem::take) {
                // SAFETY: the count lies in the object.
                if unsafe { count.0.as_ref() }.is_zero() {
                    self.unused.push(object);
                } else {
                    self.in_use.insert(count.0.addr().get(), object);
                }
            }
            // The flag stays set while drops are left, in case this one panics.
            let unused = self.unused.pop();
            self.mailbox.has_mail.store(!self.unused.is_empty(), Relaxed);
            drop(letters);
            match unused {
                Some(object) => drop(object),
                None => return,
            }
        }
    }
}

impl Drop for DeferredDrops {
    fn drop(&mut self) {
        let unread = self.mailbox.letters().take();
        drop(unread);
    }
}

/// A number that no other live worker has, and is as small as can be. It says where the worker's
/// count is in each object, so finding that costs the same however many workers share the object.
struct Seat {
    number: usize,
    row: usize,
    place: usize,
}

/// How many seats there are, and which are free. A forked child starts with all of them taken.
static SEATS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
static FREE_SEATS: PerProcess<std::sync::Mutex<BinaryHeap<Reverse<usize>>>> = PerProcess::new();

impl Seat {
    /// The seats in the first row. Each row has twice as many as the one before.
    const FIRST_ROW: usize = 8;

    fn take() -> Self {
        let free = lock(FREE_SEATS.get()).pop();
        let number = free.map_or_else(|| SEATS.fetch_add(1, Relaxed), |free| free.0);
        let row = (number / Self::FIRST_ROW + 1).ilog2() as usize;
        Self { number, row, place: number + Self::FIRST_ROW - (Self::FIRST_ROW << row) }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(FREE_SEATS.get()).push(Reverse(self.number));
    }
}

/// A handle to an object that requests can keep alive. Clones share the one object.
pub(super) struct Shared<T: Send + Sync + 'static>(Arc<Inner<T>>);

struct Inner<T> {
    value: ManuallyDrop<T>,
    handles: AtomicUsize,
    /// It is never 0.
    serial: u64,
    origin: Origin,
    /// The first worker's count is in place, so the common case is one comparison and no allocation.
    first: User,
    /// The other workers' counts, by [`Seat`].
    rows: OnceLock<Box<[OnceLock<Row>; 32]>>,
}

type Row = Box<[OnceLock<Box<User>>]>;

#[derive(Default)]
struct User {
    /// The id of the worker's [`DeferredDrops`], or 0.
    worker: AtomicU64,
    mailbox: Mutex<Option<Arc<Mailbox>>>,
    count: UseCount,
}

impl User {
    fn mailbox(&self) -> impl std::ops::DerefMut<Target = Option<Arc<Mailbox>>> {
        self.mailbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives this entry to `worker`, unless a worker has it that is alive. One that is gone leaves a
    /// count of zero, or else requests on a leaked queue, which stay counted for ever.
    fn claim(&self, worker: &DeferredDrops) -> bool {
        let mut mailbox = self.mailbox();
        let vacant = is_gone(&mailbox);
        if vacant {
            *mailbox = Some(Arc::clone(&worker.mailbox));
            self.worker.store(worker.id, Relaxed);
        }
        vacant
    }
}

/// Whether a [`User`] with this mailbox has no live worker.
fn is_gone(mailbox: &Option<Arc<Mailbox>>) -> bool {
    mailbox.as_ref().is_none_or(|mailbox| mailbox.letters().is_none())
}

/// Why [`Shared::into_inner`] gave nothing.
#[derive(Debug, PartialEq)]
pub(super) enum StillUsed {
    /// A handle or a request has the object, and the last of them drops it.
    ForNow,
    /// A request on a queue that could not be destroyed has it, so it is leaked.
    ForEver,
}

impl<T: Send + Sync + 'static> Shared<T> {
    pub(super) fn new(value: T) -> Self {
        let (value, handles) = (ManuallyDrop::new(value), AtomicUsize::new(1));
        let (serial, first, rows) = (ObjectId::next().0, User::default(), OnceLock::new());
        Self(Arc::new(Inner { value, handles, serial, origin: Origin::here(), first, rows }))
    }

    /// The worker's count, if it is the first user or has asked for it lately. Any other goes on to
    /// [`Self::use_count`].
    #[inline]
    pub(super) fn known_use_count(&self, worker: &DeferredDrops) -> Option<&UseCount> {
        if self.0.first.worker.load(Relaxed) == worker.id {
            return Some(&self.0.first.count);
        }
        crate::provider::cold();
        let (serial, count) = worker.recent[self.0.serial as usize % worker.recent.len()].get();
        // SAFETY: the entry is of this object, whose counts neither move nor change hands while it and
        // their worker live.
        (serial == self.0.serial).then(|| unsafe { &*std::ptr::with_exposed_provenance(count) })
    }

    /// The worker's count. Only a worker's first use of an object takes a lock.
    #[inline]
    pub(super) fn use_count(&self, worker: &DeferredDrops) -> &UseCount {
        let Seat { row, place, .. } = worker.seat;
        let seated = || self.0.rows.get()?.get(row)?.get()?.get(place)?.get();
        let count = match seated().filter(|user| user.worker.load(Relaxed) == worker.id) {
            Some(user) => &user.count,
            None => self.new_use_count(worker),
        };
        let entry = (self.0.serial, std::ptr::from_ref(count).expose_provenance());
        worker.recent[self.0.serial as usize % worker.recent.len()].set(entry);
        count
    }

    #[cold]
    fn new_use_count(&self, worker: &DeferredDrops) -> &UseCount {
        let (Inner { first, rows, .. }, Seat { row, place, .. }) = (&*self.0, &worker.seat);
        if first.worker.load(Relaxed) == worker.id || first.claim(worker) {
            return &first.count;
        }
        let new_row = || (0..Seat::FIRST_ROW << row).map(|_| OnceLock::new()).collect();
        let row = rows.get_or_init(Box::default)[*row].get_or_init(new_row);
        let user = row[*place].get_or_init(Box::default);
        assert!(user.claim(worker), "a worker closes its mailbox before it leaves its seat");
        &user.count
    }

    #[cfg(test)]
    pub(super) fn is_in_use(&self) -> bool {
        self.0.in_use()
    }

    pub(super) fn origin(&self) -> Origin {
        self.0.origin
    }

    /// Checks that no other handle and no request has the object, and changes nothing. Either would
    /// have to come from this handle, so [`Self::into_inner`] then succeeds.
    pub(super) fn require_unshared(&mut self) -> Result<(), StillUsed> {
        // Acquire, to see the requests that were posted through the handles that are gone. One that is
        // still being dropped holds its `Arc`.
        if self.0.handles.load(Acquire) > 1 || Arc::strong_count(&self.0) > 1 {
            return Err(StillUsed::ForNow);
        }
        // A worker that ends lowers its count before it closes its mailbox, so they are read in the other order.
        let is_stuck = |user: &User| is_gone(&user.mailbox()) && !user.count.is_zero();
        match self.0.in_use() {
            false => Ok(()),
            true if self.0.users().any(is_stuck) => Err(StillUsed::ForEver),
            true => Err(StillUsed::ForNow),
        }
    }

    /// Drops the handle, and returns the object if nothing else uses it.
    pub(super) fn into_inner(self) -> Result<T, StillUsed> {
        let inner = Arc::clone(&self.0);
        drop(self);
        // If this fails and the others have gone since, dropping the error drops the object.
        let mut inner = Arc::try_unwrap(inner).map_err(|_| StillUsed::ForNow)?;
        if inner.in_use() {
            return Err(StillUsed::ForEver);
        }
        // A count that is not zero keeps `Inner::drop` from the value.
        inner.first.count.requests.store(1, Relaxed);
        // SAFETY: so this is the value's last use.
        Ok(unsafe { ManuallyDrop::take(&mut inner.value) })
    }
}

impl<T> Inner<T> {
    fn users(&self) -> impl Iterator<Item = &User> {
        let rows = self.rows.get().into_iter().flat_map(|rows| rows.iter());
        let others = rows.filter_map(OnceLock::get).flatten().filter_map(OnceLock::get);
        std::iter::once(&self.first).chain(others.map(|user| &**user))
    }

    fn in_use(&self) -> bool {
        self.users().any(|user| !user.count.is_zero())
    }
}

impl<T: Send + Sync + 'static> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T: Send + Sync + 'static> Clone for Shared<T> {
    fn clone(&self) -> Self {
        self.0.handles.fetch_add(1, Relaxed);
        Self(Arc::clone(&self.0))
    }
}

impl<T: Send + Sync + 'static> Drop for Shared<T> {
    fn drop(&mut self) {
        // Acquire and release, so that the last handle sees the requests posted through all.
        if self.0.handles.fetch_sub(1, AcqRel) > 1 {
            return;
        }
        for user in self.0.users().filter(|user| !user.count.is_zero()) {
            if self.0.origin.is_inherited() {
                // A mailbox may be locked by a thread that is gone, and the requests need their count.
                return mem::forget(Arc::clone(&self.0));
            }
            user.count.orphaned.store(true, Relaxed);
            let Some(mailbox) = user.mailbox().clone() else { continue };
            if let Some(letters) = &mut *mailbox.letters() {
                let (count, object) = (UseRef(NonNull::from(&user.count)), Arc::clone(&self.0));
                letters.push(Letter { count, object: Box::new(object) });
                mailbox.has_mail.store(true, Relaxed);
            }
        }
    }
}

impl<T> Drop for Inner<T> {
    fn drop(&mut self) {
        // Requests that outlive their worker are on a queue that could not be destroyed.
        if !self.in_use() {
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
