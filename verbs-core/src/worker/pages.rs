//! One request for many pages.

use super::id::PeerId;
use super::limits::Needs;
use super::op::Op;
use super::opcode::Opcode;
use super::page_list::{PageList, Side};
use super::refusal::Why;
use crate::memory::{RegionSlice, RemoteRegion};

/// A request for [`Worker::post_pages`](crate::Worker::post_pages), which writes or reads any
/// number of equal pages between a [`Region`](crate::Region) and a [`RemoteRegion`].
///
/// The n-th page of the local list is paired with the n-th of the remote one. Pages may land in any
/// order, so it is unspecified which stays if two have the same destination.
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { pd, mut worker, a, b, .. } = pair();
/// # let cache = pd.alloc_region(100 * 4096, Access::LOCAL_WRITE)?;
/// # let theirs = pd.alloc_region(100 * 4096, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
/// # let far = theirs.remote();
/// # worker.recv(b, pd.alloc_buf(8)?, 0)?;
/// use rdma_verbs::{PageList, Pages};
///
/// // Pages 7, 2 and 9 of the cache become the peer's pages 0, 1 and 2. Then it gets the value 5.
/// worker.post_pages(a, Pages::write(&cache, far, 4096, vec![7, 2, 9], 0..3).with_imm(5), 1)?;
/// // The first 256 bytes of each of the peer's first 100 pages, side by side.
/// let heads = PageList::from(0..100).stride(4096);
/// worker.post_pages(a, Pages::read(&cache, far, 256, 0..100, heads), 2)?;
/// # for _ in 0..3 { next_done(&mut worker).result()?; }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Pages<'a> {
    pub(super) local: RegionSlice<'a>,
    remote: RemoteRegion,
    pub(super) peer: Option<PeerId>,
    /// How many pages a whole range has, if that is more than a list can hold.
    excess: Option<usize>,
    pub(super) plan: Plan,
}

/// What is left of a request once it has been checked.
#[derive(Debug)]
pub(super) struct Plan {
    is_read: bool,
    pub(super) local: Side,
    pub(super) remote: Side,
    pub(super) page_len: usize,
    pub(super) last_len: usize,
    pub(super) imm: Option<u32>,
}

impl Plan {
    #[inline(always)]
    pub(super) fn opcode(&self) -> Opcode {
        if self.is_read { Opcode::Read } else { Opcode::Write }
    }

    /// Moves its pages to the result, and leaves it with none.
    #[inline]
    pub(super) fn take(&mut self) -> Self {
        Self { local: self.local.take(), remote: self.remote.take(), ..*self }
    }
}

impl<'a> Pages<'a> {
    /// Writes the pages `from` of `local` to the pages `to` of `remote`. Each has `page_len` bytes.
    #[inline]
    pub fn write(
        local: impl Into<RegionSlice<'a>>,
        remote: RemoteRegion,
        page_len: usize,
        from: impl Into<PageList>,
        to: impl Into<PageList>,
    ) -> Self {
        Self::new(Opcode::Write, local.into(), remote, page_len, [from.into(), to.into()])
    }

    /// Fills the pages `into` of `local` from the pages `from` of `remote`.
    #[inline]
    pub fn read(
        local: impl Into<RegionSlice<'a>>,
        remote: RemoteRegion,
        page_len: usize,
        into: impl Into<PageList>,
        from: impl Into<PageList>,
    ) -> Self {
        Self::new(Opcode::Read, local.into(), remote, page_len, [into.into(), from.into()])
    }

    /// Writes all of `local` to the start of `remote`, as pages of `page_len` bytes and a shorter
    /// last one. That moves a range that is longer than the device's limit for one request.
    pub fn write_all(
        local: impl Into<RegionSlice<'a>>,
        remote: RemoteRegion,
        page_len: usize,
    ) -> Self {
        Self::all(Opcode::Write, local.into(), remote, page_len)
    }

    /// Fills all of `local` from the start of `remote`, as [`write_all`](Self::write_all) writes.
    pub fn read_all(
        local: impl Into<RegionSlice<'a>>,
        remote: RemoteRegion,
        page_len: usize,
    ) -> Self {
        Self::all(Opcode::Read, local.into(), remote, page_len)
    }

    fn all(opcode: Opcode, local: RegionSlice<'a>, remote: RemoteRegion, page_len: usize) -> Self {
        let count = local.len().div_ceil(page_len.max(1));
        let lists = [(); 2].map(|()| PageList::from(0..count as u32));
        let mut pages = Self::new(opcode, local, remote, page_len, lists);
        pages.plan.last_len = local.len() - count.saturating_sub(1) * page_len;
        Self { excess: (count > u32::MAX as usize).then_some(count), ..pages }
    }

    #[inline]
    fn new(
        opcode: Opcode,
        local: RegionSlice<'a>,
        remote: RemoteRegion,
        page_len: usize,
        [near, far]: [PageList; 2],
    ) -> Self {
        let plan = Plan {
            is_read: opcode == Opcode::Read,
            local: Side::new(near, (local.address, local.lkey()), page_len),
            remote: Side::new(far, (remote.address(), remote.key().raw()), page_len),
            page_len,
            last_len: page_len,
            imm: None,
        };
        Self { local, remote, peer: None, excess: None, plan }
    }

    /// Adds an immediate value to a write. The peer gets it once, with one receive, and only when
    /// **every page has landed**. On SRD that costs a round trip, since the last page waits for the
    /// others, and on UC a lost page goes unnoticed. The length that the peer sees is that of the last
    /// page. A read with one is refused.
    #[inline]
    pub fn with_imm(mut self, imm: u32) -> Self {
        self.plan.imm = Some(imm);
        self
    }

    /// As [`Op::to`].
    #[inline]
    pub fn to(mut self, peer: PeerId) -> Self {
        self.peer = Some(peer);
        self
    }

    /// What it needs of its queue.
    #[inline]
    pub(super) fn needs(&self) -> Needs {
        let peer = if self.peer.is_some() { Needs::NAMED_PEER } else { Needs::OWN_PEER };
        let imm = match (self.plan.imm, self.plan.opcode().with_imm()) {
            (None, _) => Needs::empty(),
            (Some(_), Some(opcode)) => Needs::of(opcode.send_op()),
            (Some(_), None) => Needs::STRAY_IMM,
        };
        Needs::of(self.plan.opcode().send_op()) | peer | imm
    }

    /// The request that does the same, if there are no pages.
    #[inline]
    pub(super) fn as_empty(&self) -> Option<Op<RegionSlice<'a>>> {
        let Plan { is_read, local, remote, imm, .. } = &self.plan;
        (local.len() == 0 && remote.len() == 0 && self.excess.is_none()).then_some(())?;
        let new = if *is_read { Op::read } else { Op::write };
        let mut op = new(self.local.slice(..0).ok()?, self.remote);
        if let Some(imm) = *imm {
            op = op.with_imm(imm);
        }
        if let Some(peer) = self.peer {
            op = op.to(peer);
        }
        Some(op)
    }

    /// Checks that there are pages, and that each lies within its region and has from 1 to `longest`
    /// bytes. Returns how many there are.
    #[inline]
    pub(super) fn check(&self, longest: u32) -> Result<u32, Why> {
        let Plan { local, remote, page_len, last_len, .. } = &self.plan;
        let count = self.excess.unwrap_or(local.len());
        let Ok(total) = u32::try_from(count) else { return Err(Why::TooManyPages(count)) };
        if count != remote.len() {
            return Err(Why::UnequalLists(count, remote.len()));
        }
        if *page_len == 0 || count == 0 {
            return Err(Why::EmptyPages);
        }
        if *page_len > longest as usize {
            return Err(Why::TooLong(*page_len, longest));
        }
        let check = |side: &Side, size, is_remote| match side.stray_page(size, *page_len, *last_len)
        {
            Some(position) => Err(Why::StrayPage { position: position as u32, size, is_remote }),
            None => Ok(()),
        };
        check(local, self.local.len(), false)?;
        check(remote, self.remote.len(), true)?;
        Ok(total)
    }
}
