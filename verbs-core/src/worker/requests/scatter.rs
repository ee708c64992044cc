//! Receives that are not only buffers: into ranges of regions, or into nothing.
//!
//! **Invariant.** Such a receive holds a use reference for each of its ranges, from its post to its
//! report. The CPU writes only to ranges that it can access, and a queue whose messages the provider may
//! copy with the CPU never has a receive with any other.

use std::ptr;

use super::Requests;
use super::receives::NewRecv;
use super::slab::Slot;
use crate::memory::{Bufs, UseRef, racy_copy};
use crate::qp::Sge;
use crate::worker::id::Id;
use crate::worker::outcome::Flags;
use crate::worker::refusal::Why;
use crate::worker::source::sealed::{Entry, Local};

/// The scatter list of one receive. The table keeps those that are not in use for later receives.
#[derive(Default)]
pub(in crate::worker) struct Scatter {
    /// Its SGEs, none of which is empty, and whether each is a buffer.
    parts: Vec<(Sge, bool)>,
    regions: Vec<UseRef>,
    /// Whether the CPU can access all the parts.
    is_host: bool,
}

impl Scatter {
    pub(in crate::worker) fn sges(&self) -> impl Iterator<Item = Sge> {
        self.parts.iter().map(|&(sge, _)| sge)
    }

    pub(super) fn capacity(&self) -> usize {
        self.sges().map(|sge| sge.len() as usize).sum()
    }

    /// How many of a message's `len` bytes are in its buffers, or `None` if the message is too long.
    pub(super) fn in_bufs(&self, mut len: u32) -> Option<u32> {
        let mut in_bufs = 0;
        for &(sge, is_buf) in &self.parts {
            let here = len.min(sge.len());
            (len, in_bufs) = (len - here, in_bufs + if is_buf { here } else { 0 });
        }
        (len == 0).then_some(in_bufs)
    }

    /// Where its bytes from `skip` on are, for the CPU. There are none unless it can access them all.
    fn ranges(&self, mut skip: usize) -> impl Iterator<Item = (*mut u8, usize)> {
        self.sges().filter(|_| self.is_host).map(move |sge| {
            let skipped = skip.min(sge.len() as usize);
            skip -= skipped;
            let start = ptr::with_exposed_provenance_mut(sge.address() as usize + skipped);
            (start, sge.len() as usize - skipped)
        })
    }

    /// Copies `bytes` to `offset`, as far as there is room. False if there is not enough.
    ///
    /// # Safety
    /// The receive is not reported yet, and no reference to its buffers' bytes is in use.
    pub(super) unsafe fn write(&self, offset: usize, mut bytes: &[u8]) -> bool {
        for (start, room) in self.ranges(offset) {
            let (here, rest) = bytes.split_at(room.min(bytes.len()));
            // SAFETY: the receive holds the range, which is writable host memory.
            unsafe { racy_copy(start, here.as_ptr(), here.len()) };
            bytes = rest;
        }
        bytes.is_empty()
    }

    /// Its first 8 bytes, with zeroes for those that it lacks.
    ///
    /// # Safety
    /// As for [`Self::write`].
    pub(super) unsafe fn start(&self) -> [u8; 8] {
        let (mut bytes, mut had) = ([0; 8], 0);
        for (start, room) in self.ranges(0) {
            let here = room.min(bytes.len() - had);
            // SAFETY: the receive holds the range, which is host memory.
            unsafe { racy_copy(bytes[had..].as_mut_ptr(), start, here) };
            had += here;
        }
        bytes
    }

    /// Leaks its regions.
    pub(super) fn abandon(&mut self) {
        self.regions.clear();
    }
}

impl Slot {
    /// The scatter list of a receive that has one.
    ///
    /// # Safety
    /// The slot's table is borrowed exclusively for `'a`, and no other result of this is in use.
    #[inline]
    pub(super) unsafe fn scatter<'a>(&self) -> Option<&'a mut Scatter> {
        let list = ptr::with_exposed_provenance_mut::<Scatter>(self.remote_address as usize);
        // SAFETY: while the flag is set, the field has the address of a box that the slot owns.
        self.head.flags.contains(Flags::SCATTERED).then(|| unsafe { &mut *list })
    }
}

/// What the checks find out about a receive's memory.
#[derive(Default)]
struct Survey {
    sges: usize,
    has_device_memory: bool,
    /// The bytes of regions and buffers so far.
    len: usize,
    /// A region has one of the first 8 bytes, which is where a marker goes.
    starts_in_region: bool,
    /// A buffer follows that region.
    has_later_buf: bool,
}

impl Survey {
    fn add(&mut self, entry: Entry<'_>, sge: Sge) {
        match entry {
            Entry::Buf(_) => self.has_later_buf |= self.starts_in_region,
            Entry::Slice(slice) => {
                self.starts_in_region |= self.len < 8;
                self.has_device_memory |= slice.region.as_ptr().is_none();
            }
        }
        (self.sges, self.len) = (self.sges + 1, self.len + sge.len() as usize);
    }
}

/// The SGE that an entry of a receive becomes, unless it is empty. It is cut to the `room` that the
/// entries before it have left, so only the last SGE can be shorter than its entry.
fn sge_of(entry: Entry<'_>, room: &mut u32) -> Option<Sge> {
    let (address, lkey) = match entry {
        Entry::Buf(buf) => (buf.whole().address(), buf.whole().lkey()),
        Entry::Slice(slice) => (slice.address, slice.lkey()),
    };
    let len = entry.capacity().min(*room as usize) as u32;
    *room -= len;
    (len > 0).then(|| Sge::new(address, len, lkey))
}

impl Entry<'_> {
    /// How many bytes a receive can put in it.
    pub(in crate::worker) fn capacity(self) -> usize {
        match self {
            Self::Buf(buf) => buf.capacity(),
            Self::Slice(slice) => slice.len(),
        }
    }
}

impl<A> Requests<A> {
    /// [`Self::accept_recv`] for any memory, or none, of which the device gets at most `room` bytes.
    /// `is_marked` is whether it will get a marker.
    pub(in crate::worker) fn accept_scattered_recv(
        &mut self,
        id: Id,
        local: impl Local,
        tag: u64,
        mut room: u32,
        is_marked: bool,
    ) -> Result<NewRecv, (Why, Bufs)> {
        let checked = self.check_scattered(id, &local, room, is_marked).and_then(|survey| {
            Ok((self.take_recv_slot(id, survey.sges.max(1))?, survey.has_device_memory))
        });
        let ((new, flags), has_device_memory) = match checked {
            Ok(checked) => checked,
            Err(why) => return Err((why, local.into_bufs().unwrap_or_default())),
        };
        let mut list = self.scatter_lists.pop().unwrap_or_default();
        list.parts.clear();
        list.is_host = !has_device_memory;
        // SAFETY: the table is borrowed exclusively.
        unsafe { new.queue().get_mut() }.limits.has_device_memory |= has_device_memory;
        _ = local.each(|entry| {
            let is_buf = matches!(entry, Entry::Buf(_));
            list.parts.extend(sge_of(entry, &mut room).map(|it| (it, is_buf)));
            if let Ok(Some(count)) = self.domain().check::<false>(entry, true) {
                // SAFETY: a count that the domain finds is this worker's.
                list.regions.push(unsafe { count.acquire() });
            }
        });
        // Every region is counted, so dropping its handle runs no user's code.
        let bufs = local.into_bufs().unwrap_or_default();
        // SAFETY: the slot has just been taken for this queue, and gets the box that the flag stands for.
        unsafe {
            new.slot.get_mut().remote_address = Box::into_raw(list).expose_provenance() as u64;
            Ok(self.enter_recv(new, (id, flags | Flags::SCATTERED), bufs, tag))
        }
    }

    fn check_scattered(
        &self,
        id: Id,
        local: &impl Local,
        mut room: u32,
        is_marked: bool,
    ) -> Result<Survey, Why> {
        let limits = self.recv_queue(id)?.limits();
        let (mut survey, mut checked) = (Survey::default(), Ok(()));
        _ = local.each(|entry| {
            checked = checked.and(self.domain().check::<false>(entry, true).map(drop));
            sge_of(entry, &mut room).into_iter().for_each(|sge| survey.add(entry, sge));
        });
        checked?;
        if survey.has_device_memory && limits.copies_messages {
            return Err(Why::CopiesIntoDeviceMemory);
        }
        // Anyone can overwrite a marker in a region, which would pass a buffer's old bytes off as sent.
        if is_marked && (survey.has_device_memory || survey.has_later_buf) {
            return Err(Why::CannotMark);
        }
        Ok(survey)
    }

    /// Lets go of a receive's regions, if it has a scatter list, and keeps the list for another.
    ///
    /// That can run a user's `Drop`. If it panics, another call goes on with the rest.
    ///
    /// # Safety
    /// The slot is this table's, and the device is done with its receive, or never had it.
    pub(super) unsafe fn release_scatter(&mut self, slot: &mut Slot) {
        // SAFETY: the caller's promise. The references are to this worker's counts, and the list is the
        // box that `accept_scattered_recv` leaked.
        unsafe {
            let Some(list) = slot.scatter() else { return };
            while let Some(region) = list.regions.pop() {
                self.deferred.release(region);
            }
            slot.head.flags -= Flags::SCATTERED;
            let list = ptr::with_exposed_provenance_mut(slot.remote_address as usize);
            self.scatter_lists.push(Box::from_raw(list));
        }
    }
}
