//! From unread to lent, and from lent to posted: the user's end of a ring.

use std::iter;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::{Cell, Link, Ring, RingLayout};
use crate::qp::Sge;
use crate::sys::ibv_recv_wr;
use crate::worker::id::Id;
use crate::worker::message::Message;
use crate::worker::recv_marker::RecvMarker;

/// The user's end of a ring. It can move to another thread than the table's.
pub(in crate::worker) struct RingReader {
    pub(super) ring: Arc<Ring>,
    /// The link to the next lent cell that it has not read, and how many of those there are.
    pub(super) link: Link,
    pub(super) left: u32,
    pub(super) grh_len: usize,
}

// SAFETY: its pointer is into the ring, and only `&mut` methods follow it.
unsafe impl Send for RingReader {}
// SAFETY: as for `Send`.
unsafe impl Sync for RingReader {}

impl RingReader {
    #[inline]
    pub(in crate::worker) fn queue(&self) -> Id {
        self.ring.queue
    }

    pub(in crate::worker) fn layout(&self) -> &RingLayout {
        &self.ring.layout
    }

    /// Whether it has read all that was lent to it.
    #[inline(always)]
    pub(in crate::worker) fn is_exhausted(&self) -> bool {
        self.left == 0
    }

    /// The next message that was lent to it.
    #[inline(always)]
    pub(in crate::worker) fn next(&mut self) -> Option<Message<'_>> {
        self.left = self.left.checked_sub(1)?;
        // SAFETY: the link leads to a lent cell. The table may write that cell's own link, but nothing
        // else of it, until it is given back, which takes `self` exclusively.
        unsafe {
            let cell = *self.link.place();
            self.link = Link(cell);
            let start = (*cell).sge.address() as usize + self.grh_len;
            std::hint::assert_unchecked(start != 0);
            let start = NonNull::new_unchecked(ptr::with_exposed_provenance_mut::<u8>(start));
            Some(Message {
                outcome: &(*cell).outcome,
                data: NonNull::slice_from_raw_parts(start, (*cell).filled as usize).as_ref(),
                len: (*cell).len,
                imm: (*cell).imm,
                notes: (*cell).notes,
                qp: (*cell).qp,
            })
        }
    }

    /// Gives back all that was lent, as posted, and is lent the oldest unread cells instead. Those are
    /// at most half of the ring, so that the device has receives while they are read.
    ///
    /// # Safety
    /// The ring's table is borrowed exclusively, and the reader is exhausted.
    #[inline(always)]
    pub(super) unsafe fn exchange(&mut self) -> Option<Reposts> {
        // SAFETY: the caller's promise, so the link is the last lent cell's, if there is any.
        unsafe {
            let state = self.ring.state.get();
            let given = Reposts { first: (*state).first, count: (*state).lent };
            if given.count > 0 {
                (*state).first = self.link.place().replace(ptr::null_mut());
            }
            self.link = Link::at(&raw mut (*state).first);
            if (*state).unread == 0 {
                (*state).end = self.link;
            }
            self.left = (*state).unread.min(self.ring.layout.depth.div_ceil(2));
            ((*state).unread, (*state).lent) = ((*state).unread - self.left, self.left);
            (given.count > 0).then_some(given)
        }
    }
}

/// One or more receives of a ring that count as posted, and that the back end has yet to give to the
/// device. It is good only for the table that returned it, and only until that is next changed.
#[derive(Clone, Copy)]
pub(in crate::worker) struct Reposts {
    first: *mut Cell,
    count: u32,
}

impl Reposts {
    #[inline]
    pub(in crate::worker) fn count(self) -> u32 {
        self.count
    }

    /// The list, for `ibv_post_recv`.
    #[inline]
    pub(in crate::worker) fn as_raw(self) -> *mut ibv_recv_wr {
        self.first.cast()
    }

    /// The id and the one SGE of each.
    ///
    /// # Safety
    /// The list is still good while the result is in use.
    #[inline(always)]
    pub(in crate::worker) unsafe fn iter(self) -> impl Iterator<Item = (u64, Sge)> {
        // SAFETY: the caller's promise, and the list ends in null.
        unsafe {
            // All have the same length and key, which lets a back end convert them once.
            let (mut next, alike) = (self.first, (*self.first).sge);
            iter::from_fn(move || {
                let cell = next.as_ref()?;
                next = cell.next;
                Some((cell.wr_id, Sge::new(cell.sge.address(), alike.len(), alike.lkey())))
            })
        }
    }

    /// Puts the marker at the start of each buffer.
    ///
    /// # Safety
    /// The list is still good, the device has not got it, and its buffers are apart from each other.
    #[cold]
    pub(in crate::worker) unsafe fn mark(self, marker: RecvMarker) {
        // SAFETY: the caller's promise, and each SGE has room for a marker.
        unsafe {
            for (wr_id, sge) in self.iter() {
                let start = ptr::with_exposed_provenance_mut::<[u8; 8]>(sge.address() as usize);
                start.write(marker.bytes(wr_id));
            }
        }
    }
}
