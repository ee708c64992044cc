//! Which addresses of a range are free.

use std::alloc::Layout;
use std::collections::{BTreeMap, BTreeSet};

/// Free extents, none of which touches another.
#[derive(Default)]
pub(crate) struct FreeList {
    /// Start to length.
    by_start: BTreeMap<usize, usize>,
    /// Length, then start.
    by_len: BTreeSet<(usize, usize)>,
}

impl FreeList {
    /// Takes room for `layout` from the shortest extent that has it, so that doorbell records fill
    /// the gaps which aligning the rings has left.
    pub(crate) fn take(&mut self, layout: Layout) -> Option<usize> {
        let (start, len, skip) =
            self.by_len.range((layout.size(), 0)..).find_map(|&(len, start)| {
                let skip = start.wrapping_neg() % layout.align();
                (skip <= len - layout.size()).then_some((start, len, skip))
            })?;
        self.remove(start, len);
        self.insert(start, skip);
        self.insert(start + skip + layout.size(), len - skip - layout.size());
        Some(start + skip)
    }

    /// Frees an extent, of which no part is free yet.
    pub(crate) fn give(&mut self, mut start: usize, mut len: usize) {
        if let Some(&after) = self.by_start.get(&(start + len)) {
            self.remove(start + len, after);
            len += after;
        }
        if let Some((&before, &before_len)) = self.by_start.range(..start).next_back()
            && before + before_len == start
        {
            self.remove(before, before_len);
            (start, len) = (before, len + before_len);
        }
        self.insert(start, len);
    }

    /// The length of the longest extent.
    pub(crate) fn longest(&self) -> usize {
        self.by_len.last().map_or(0, |&(len, _)| len)
    }

    fn insert(&mut self, start: usize, len: usize) {
        if len > 0 {
            self.by_start.insert(start, len);
            self.by_len.insert((len, start));
        }
    }

    fn remove(&mut self, start: usize, len: usize) {
        self.by_start.remove(&start);
        self.by_len.remove(&(len, start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_use_never_overlaps_never_misses_room_and_ends_in_one_extent() {
        const START: usize = 1000;
        const LEN: usize = 2048;
        let (mut list, mut owned, mut held) = (FreeList::default(), [false; LEN], Vec::new());
        list.give(START, LEN);
        let mut state = 1u64;
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % bound
        };
        for _ in 0..20_000 {
            if below(5) < 2 && !held.is_empty() {
                let (at, len): (usize, usize) = held.swap_remove(below(held.len()));
                owned[at - START..][..len].fill(false);
                list.give(at, len);
                continue;
            }
            let (size, align) = (1 + below(100), 1 << below(8));
            let is_free = |at: usize| !owned[at - START..][..size].contains(&true);
            match list.take(Layout::from_size_align(size, align).unwrap()) {
                Some(at) => {
                    assert!(at % align == 0 && is_free(at));
                    owned[at - START..][..size].fill(true);
                    held.push((at, size));
                }
                None => {
                    let places = START.next_multiple_of(align)..=START + LEN - size;
                    assert!(!places.step_by(align).any(is_free));
                }
            }
        }
        held.into_iter().for_each(|(at, len)| list.give(at, len));
        assert_eq!((list.longest(), list.by_start.len(), list.by_len.len()), (LEN, 1, 1));
    }
}
