//! Lists of pages, and where those lie in a region.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use crate::highest::highest;

/// Which pages of a region a [`Pages`](crate::Pages) request means, in order. Page `n` starts `n` strides into the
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
        self.indices.len()
    }

    /// Whether it names no page.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Indices {
    #[inline]
    fn len(&self) -> usize {
        self.listed().map_or_else(|range| range.len(), <[u32]>::len)
    }

    #[inline]
    fn listed(&self) -> Result<&[u32], Range<u32>> {
        match self {
            Self::Counted(range) => Err(range.clone()),
            Self::Owned(all) => Ok(all),
            Self::Shared(all) => Ok(all),
        }
    }
}

/// The local or the remote side of a request.
#[derive(Debug)]
pub(super) struct Side {
    list: Indices,
    address: u64,
    stride: u64,
    pub(super) key: u32,
}

/// Consecutive pages of a side. Each starts at `address + index * stride`.
#[derive(Clone, Copy, Debug)]
pub struct SidePart<'a> {
    /// The index of each.
    pub indices: &'a [u32],
    /// Where the page of index 0 starts.
    pub address: u64,
    /// The bytes from one index to the next.
    pub stride: u64,
}

impl SidePart<'_> {
    /// The address of the page that has this index.
    #[inline(always)]
    pub(super) fn page(&self, index: u32) -> u64 {
        self.address + u64::from(index) * self.stride
    }
}

impl Side {
    /// `page_len` is the stride, unless the list has one.
    #[inline]
    pub(super) fn new(list: PageList, (address, key): (u64, u32), page_len: usize) -> Self {
        Self { stride: list.stride.unwrap_or(page_len) as u64, list: list.indices, address, key }
    }

    /// Moves its pages to the result, and leaves it with none.
    #[inline]
    pub(super) fn take(&mut self) -> Self {
        Self { list: mem::replace(&mut self.list, Indices::Counted(0..0)), ..*self }
    }

    /// How many pages it has.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.list.len()
    }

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
    #[inline(always)]
    pub(super) fn stray_page(&self, size: usize, len: usize, last_len: usize) -> Option<usize> {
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
                let side = Side { list: list.indices, address: 0, stride, key: 0 };
                let found = side.stray_page(size as usize, len as usize, last_len as usize);
                assert_eq!(found, indices.iter().enumerate().position(is_stray), "{side:?}");
            }
        }
    }
}
