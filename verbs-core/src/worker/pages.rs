//! One request for many pages.

use std::ops::Range;
use std::sync::Arc;

use super::id::PeerId;
use super::limits::Needs;
use super::op::Op;
use super::opcode::Opcode;
use super::refusal::Why;
use crate::highest::highest;
use crate::memory::{RegionSlice, RemoteRegion};

/// Which pages of a region a [`Pages`] request means, in order. Page `n` starts `n` strides into the
/// region.
///
/// It is made from a `Range<u32>`, or from indices in a `Vec<u32>` or an `Arc<[u32]>`. The request
/// owns it, since a long one outlives the call. Share an `Arc` to use a list again without a copy.
#[derive(Clone, Debug)]
pub struct PageList {
    indices: Indices,
    stride: Option<usize>,
}

#[derive(Clone, Debug)]
enum Indices {
    Counted(Range<u32>),
    Owned(Vec<u32>),
    Shared(Arc<[u32]>),
}

impl From<Range<u32>> for PageList {
    #[inline]
    fn from(range: Range<u32>) -> Self {
        Self { indices: Indices::Counted(range), stride: None }
    }
}

impl From<Vec<u32>> for PageList {
    #[inline]
    fn from(indices: Vec<u32>) -> Self {
        Self { indices: Indices::Owned(indices), stride: None }
    }
}

impl From<Arc<[u32]>> for PageList {
    #[inline]
    fn from(indices: Arc<[u32]>) -> Self {
        Self { indices: Indices::Shared(indices), stride: None }
    }
}

/// Stands in for the indices of a range, a part at a time.
static COUNTING: [u32; 256] = {
    let (mut all, mut index) = ([0; 256], 0);
    while index < all.len() {
        all[index] = index as u32;
        index += 1;
    }
    all
};

impl PageList {
    /// The bytes from the start of one page to the start of the next. By default that is the length
    /// of a page.
    #[must_use]
    pub fn stride(self, bytes: usize) -> Self {
        Self { stride: Some(bytes), ..self }
    }

    /// How many pages it names.
    #[inline]
    pub fn len(&self) -> usize {
        self.listed().map_or_else(|range| range.len(), <[u32]>::len)
    }

    /// Whether it names no page.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    fn listed(&self) -> Result<&[u32], Range<u32>> {
        match &self.indices {
            Indices::Counted(range) => Err(range.clone()),
            Indices::Owned(all) => Ok(all),
            Indices::Shared(all) => Ok(all),
        }
    }
}

/// The local or the remote side of a request.
#[derive(Debug)]
pub(super) struct Side {
    list: PageList,
    address: u64,
    stride: u64,
    pub(super) key: u32,
}

/// Consecutive pages of a side. Each starts at `address + index * stride`.
#[derive(Clone, Copy)]
pub(super) struct SidePart<'a> {
    pub(super) indices: &'a [u32],
    pub(super) address: u64,
    pub(super) stride: u64,
}

impl SidePart<'_> {
    /// The address of its n-th page.
    #[inline(always)]
    pub(super) fn page(&self, n: usize) -> u64 {
        self.address + u64::from(self.indices[n]) * self.stride
    }
}

impl Side {
    /// Its pages from `position` on, or at least the first of them. Inlined, its arithmetic would be
    /// merged into that of each page, which costs those 2 instructions and as many registers.
    #[inline(never)]
    pub(super) fn part(&self, position: u32) -> SidePart<'_> {
        let (indices, skipped) = match self.list.listed() {
            Ok(all) => (&all[position as usize..], 0),
            Err(range) => (&COUNTING[..], range.start + position),
        };
        let address = self.address + u64::from(skipped) * self.stride;
        SidePart { indices, address, stride: self.stride }
    }

    /// The position of a page that does not lie within `size` bytes. The last page has `last_len`
    /// bytes, which is no more than the `len` of the others. The list is not empty.
    #[inline]
    fn stray_page(&self, size: usize, len: usize, last_len: usize) -> Option<usize> {
        let limit = |len: usize| {
            let most = (size.checked_sub(len)? as u64).checked_div(self.stride);
            Some(most.unwrap_or(u64::MAX).min(u32::MAX.into()) as u32)
        };
        let (most, last) = (limit(len), self.list.len() - 1);
        let (stray, last_index) = match self.list.listed() {
            Ok(all) if Some(highest(all)) <= most => return None,
            Ok(all) => (all[..last].iter().position(|&index| Some(index) > most), all[last]),
            Err(range) => {
                let fitting = most.map_or(0, |most| u64::from(most) + 1);
                let first = fitting.saturating_sub(range.start.into()) as usize;
                ((first < last).then_some(first), range.end - 1)
            }
        };
        stray.or((Some(last_index) > limit(last_len)).then_some(last))
    }
}

/// A request for [`Worker::post_pages`](crate::Worker::post_pages), which writes or reads any
/// number of equal pages between a [`Region`](crate::Region) and a [`RemoteRegion`].
///
/// The n-th page of the local list is paired with the n-th of the remote one. Pages may land in any
/// order, so it is unspecified which stays if two have the same destination.
///
/// ```no_run
/// # use verbs_core::{PageList, Pages, prelude::*};
/// # fn example(worker: &mut Worker, qp: QpId, cache: &Region, far: RemoteRegion)
/// # -> verbs_core::Result<()> {
/// // Pages 7, 2 and 9 of the cache become the peer's pages 0, 1 and 2. Then it gets the value 5.
/// worker.post_pages(qp, Pages::write(cache, far, 4096, vec![7, 2, 9], 0..3).with_imm(5), 1)?;
/// // The first 256 bytes of each of the peer's first 100 pages, side by side.
/// let heads = PageList::from(0..100).stride(4096);
/// worker.post_pages(qp, Pages::read(cache, far, 256, 0..100, heads), 2)?;
/// # Ok(()) }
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
    /// `Write` or `Read`.
    pub(super) opcode: Opcode,
    pub(super) local: Side,
    pub(super) remote: Side,
    pub(super) page_len: usize,
    pub(super) last_len: usize,
    pub(super) imm: Option<u32>,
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
        let side = |list: PageList, address, key| Side {
            stride: list.stride.unwrap_or(page_len) as u64,
            list,
            address,
            key,
        };
        let plan = Plan {
            opcode,
            local: side(near, local.address, local.lkey()),
            remote: side(far, remote.address(), remote.key().raw()),
            page_len,
            last_len: page_len,
            imm: None,
        };
        Self { local, remote, peer: None, excess: None, plan }
    }

    /// Adds an immediate value to a write. The peer gets it once, with one receive, and only when
    /// **every page has landed**. On SRD that costs a round trip, since the last page waits for the
    /// others. The length that the peer sees is that of the last page. A read with one is refused.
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
        let imm = match (self.plan.imm, self.plan.opcode.with_imm()) {
            (None, _) => Needs::empty(),
            (Some(_), Some(opcode)) => Needs::of(opcode.send_op()),
            (Some(_), None) => Needs::STRAY_IMM,
        };
        Needs::of(self.plan.opcode.send_op()) | peer | imm
    }

    /// The request that does the same, if there are no pages.
    #[inline]
    pub(super) fn as_empty(&self) -> Option<Op<RegionSlice<'a>>> {
        let Plan { opcode, local, remote, imm, .. } = &self.plan;
        (local.list.is_empty() && remote.list.is_empty() && self.excess.is_none()).then_some(())?;
        let new = if opcode.fills_local() { Op::read } else { Op::write };
        let op = imm
            .iter()
            .fold(new(self.local.slice(..0).ok()?, self.remote), |op, &imm| op.with_imm(imm));
        Some(self.peer.into_iter().fold(op, Op::to))
    }

    /// Checks that there are pages, and that each lies within its region and has from 1 to `longest`
    /// bytes. Returns how many there are.
    #[inline]
    pub(super) fn check(&self, longest: u32) -> Result<u32, Why> {
        let Plan { local, remote, page_len, last_len, .. } = &self.plan;
        let count = self.excess.unwrap_or(local.list.len());
        let Ok(total) = u32::try_from(count) else { return Err(Why::TooManyPages(count)) };
        if count != remote.list.len() {
            return Err(Why::UnequalLists(count, remote.list.len()));
        }
        if *page_len == 0 || count == 0 {
            return Err(Why::EmptyPages);
        }
        if *page_len > longest as usize {
            return Err(Why::TooLong(*page_len, longest));
        }
        for (side, size, is_remote) in
            [(local, self.local.len(), false), (remote, self.remote.len(), true)]
        {
            if let Some(position) = side.stray_page(size, *page_len, *last_len) {
                return Err(Why::StrayPage { position: position as u32, size, is_remote });
            }
        }
        Ok(total)
    }
}

#[cfg(test)]
mod tests {
    use super::{PageList, Side};

    #[test]
    fn the_first_page_that_does_not_fit_is_found() {
        let mut rng = fastrand::Rng::with_seed(1);
        let edges = [0, 1, 2, 7, 64, 1 << 31, 1 << 32, 1 << 63, u64::MAX];
        for _ in 0..50_000 {
            let mut edge = || rng.choice(edges).unwrap().saturating_add(rng.u64(..3));
            let (size, stride, len) = (edge(), edge(), edge().max(1));
            let (last_len, start) = (edge().clamp(1, len), edge().min(u64::from(u32::MAX) - 6));
            let range = start as u32..start as u32 + rng.u32(1..6);
            let mut shuffled: Vec<_> = range.clone().collect();
            rng.shuffle(&mut shuffled);
            for (list, indices) in [
                (PageList::from(range.clone()), range.collect()),
                (PageList::from(shuffled.clone()), shuffled),
            ] {
                let is_stray = |(position, &index): (usize, &u32)| {
                    let len = if position + 1 == indices.len() { last_len } else { len };
                    u128::from(index) * u128::from(stride) + u128::from(len) > size.into()
                };
                let side = Side { list, address: 0, stride, key: 0 };
                let found = side.stray_page(size as usize, len as usize, last_len as usize);
                assert_eq!(found, indices.iter().enumerate().position(is_stray), "{side:?}");
            }
        }
    }
}
