//! Pages, as a back end reads them: each is a write or a read of one SGE.

use std::ops::Range;
use std::slice;

use super::send_request::{Payload, PeerAddress, SendRequest, SendRun};
use super::slab::{Slot, UNSIGNALLED_PAGE};
use crate::qp::Sge;
use crate::worker::opcode::Opcode;
use crate::worker::page_list::SidePart;
use crate::worker::pages::Plan;

/// The pages of one request for one doorbell: one or more. It borrows the table.
pub(in crate::worker) struct PageBatch<'t> {
    wr_id: u64,
    peer: *const PeerAddress,
    plan: &'t Plan,
    /// The position of the next page of a run, and that of the last page.
    next: u32,
    last: u32,
    ends_request: bool,
    /// How many pages share a completion, on an ordered queue.
    step: Option<u32>,
}

impl<'t> PageBatch<'t> {
    /// # Safety
    /// The slot and the plan are of one posted request of `total` pages, and the positions are some of them.
    #[inline]
    pub(super) unsafe fn new(
        slot: &'t Slot,
        own_peer: *const PeerAddress,
        plan: &'t Plan,
        positions: Range<u32>,
        total: u32,
        step: Option<u32>,
    ) -> Self {
        let (next, last) = (positions.start, positions.end - 1);
        let (wr_id, peer) = (slot.wr_id(), slot.named_peer().map_or(own_peer, |named| named));
        Self { wr_id, peer, plan, next, last, ends_request: positions.end == total, step }
    }

    #[inline]
    pub(in crate::worker) fn is_single(&self) -> bool {
        self.next == self.last
    }

    #[inline]
    pub(in crate::worker) fn is_read(&self) -> bool {
        self.plan.opcode() == Opcode::Read
    }

    /// How many of its pages are signalled.
    #[inline]
    pub(in crate::worker) fn completions(&self) -> u64 {
        let step = self.step.unwrap_or(1);
        u64::from(self.last / step - self.next / step) + 1
    }

    /// The next run of pages before the last. `READ` is [what it is](Self::is_read).
    #[inline(always)]
    pub(in crate::worker) fn next_run<const READ: bool>(&mut self) -> Option<PageRun<'t, READ>> {
        if self.is_single() {
            return None;
        }
        let (signalled, alike) = match self.step.map(|step| step - 1 - self.next % step) {
            None => (true, u32::MAX),
            Some(0) => (true, 1),
            Some(unsignalled) => (false, unsignalled),
        };
        let (local, remote) = (self.plan.local.part(self.next), self.plan.remote.part(self.next));
        let listed = local.indices.len().min(remote.indices.len());
        let count = listed.min(alike.min(self.last - self.next) as usize);
        self.next += count as u32;
        let sides = [local, remote].map(|part| (part.indices[..count].as_ptr_range().end, part));
        Some(PageRun { sides, position: -(count as isize), common: self.common(signalled) })
    }

    /// The last page, which is signalled. It borrows only the peer, which the request's slot holds.
    #[inline]
    pub(in crate::worker) fn last(&self) -> LastPage {
        let Plan { local, remote, last_len, imm, .. } = self.plan;
        let (mut common, imm) = (self.common(true), imm.filter(|_| self.ends_request));
        if self.ends_request {
            common.len = *last_len as u32;
        }
        let address = |part: SidePart<'_>| part.page(part.indices[0]);
        let addresses = (address(local.part(self.last)), address(remote.part(self.last)));
        let opcode = self.plan.opcode();
        let opcode = imm.and(opcode.with_imm()).unwrap_or(opcode);
        LastPage { opcode, imm: imm.unwrap_or(0), addresses, common }
    }

    #[inline(always)]
    fn common(&self, signalled: bool) -> Common {
        Common {
            wr_id: self.wr_id | if signalled { 0 } else { UNSIGNALLED_PAGE },
            signalled,
            len: self.plan.page_len as u32,
            lkey: self.plan.local.key,
            rkey: self.plan.remote.key,
            peer: self.peer,
        }
    }
}

/// What the pages of a run have in common.
#[derive(Clone, Copy)]
struct Common {
    wr_id: u64,
    signalled: bool,
    len: u32,
    lkey: u32,
    rkey: u32,
    peer: *const PeerAddress,
}

/// One or more pages that differ only in their addresses.
pub(in crate::worker) struct PageRun<'t, const READ: bool> {
    /// The local side and the remote one, each after the end of the run's indices.
    sides: [(*const u32, SidePart<'t>); 2],
    /// It counts up to 0, which takes one register and one comparison less than an index and a count.
    position: isize,
    common: Common,
}

impl<const READ: bool> PageRun<'_, READ> {
    #[inline(always)]
    fn addresses(&self) -> (u64, u64) {
        let address = |(end, part): (*const u32, SidePart<'_>)| {
            // SAFETY: a run is not read once its position is 0.
            part.page(unsafe { *end.offset(self.position) })
        };
        (address(self.sides[0]), address(self.sides[1]))
    }
}

impl<const READ: bool> SendRun for PageRun<'_, READ> {
    #[inline(always)]
    unsafe fn advance(&mut self) -> bool {
        self.position += 1;
        self.position != 0
    }

    #[inline(always)]
    fn pages_left(&self) -> Option<[SidePart<'_>; 2]> {
        Some(self.sides.map(|(end, part)| {
            // SAFETY: that many indices come before the end, and the run borrows them.
            let indices = unsafe {
                slice::from_raw_parts(end.offset(self.position), self.position.unsigned_abs())
            };
            SidePart { indices, ..part }
        }))
    }
}

/// The page that ends a doorbell. It is good until its request is reported.
#[derive(Clone, Copy)]
pub(in crate::worker) struct LastPage {
    opcode: Opcode,
    imm: u32,
    addresses: (u64, u64),
    common: Common,
}

impl LastPage {
    #[inline(always)]
    fn addresses(&self) -> (u64, u64) {
        self.addresses
    }
}

/// The readers that both kinds of page have alike.
macro_rules! common_readers {
    () => {
        #[inline(always)]
        fn wr_id(&self) -> u64 {
            self.common.wr_id
        }

        #[inline(always)]
        fn payload(&self) -> Payload<'_> {
            Payload::One(Sge::new(self.addresses().0, self.common.len, self.common.lkey))
        }

        #[inline(always)]
        fn remote(&self) -> (u64, u32) {
            (self.addresses().1, self.common.rkey)
        }

        #[inline(always)]
        fn operands(&self) -> [u64; 2] {
            [0; 2]
        }

        #[inline(always)]
        fn is_fenced(&self) -> bool {
            false
        }

        #[inline(always)]
        fn is_signalled(&self) -> bool {
            self.common.signalled
        }

        #[inline(always)]
        fn peer(&self) -> &PeerAddress {
            // SAFETY: the request is posted, so its slot or its queue holds the peer.
            unsafe { &*self.common.peer }
        }
    };
}

impl<const READ: bool> SendRequest for PageRun<'_, READ> {
    common_readers!();

    #[inline(always)]
    fn opcode(&self) -> Opcode {
        if READ { Opcode::Read } else { Opcode::Write }
    }

    #[inline(always)]
    fn imm(&self) -> u32 {
        0
    }
}

impl SendRequest for LastPage {
    common_readers!();

    #[inline(always)]
    fn opcode(&self) -> Opcode {
        self.opcode
    }

    #[inline(always)]
    fn imm(&self) -> u32 {
        self.imm
    }
}
