//! Indirect keys, whose bytes are ranges of other keys.

use crate::sys::Map;
use crate::{ObjectKind, Status};

/// What one is among the live objects. Its number there is its key without the tag.
pub(crate) const INDIRECT_KEY: ObjectKind = ObjectKind::Vendor("mkey");

/// The low bits of a key, which its owner chooses. The rest is its index.
pub(crate) const TAG_BITS: u32 = 8;

/// A range of a key. It can be longer than an SGE.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub key: u32,
    pub address: u64,
    pub len: u64,
}

/// What each round of a [`Layout`] takes from one key. `count` is never 0.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub key: u32,
    pub address: u64,
    pub count: u64,
    /// From the address of one round to that of the next.
    pub stride: u64,
}

impl Entry {
    /// The address of the `n`-th byte that the entry gives. One that overflows is in no region.
    fn address_of(&self, n: u64) -> u64 {
        self.address.saturating_add(n / self.count * self.stride + n % self.count)
    }
}

/// The entries take turns, `rounds` times. A list has one round.
#[derive(Clone, Default)]
pub(crate) struct Layout {
    pub entries: Vec<Entry>,
    pub rounds: u32,
}

impl Layout {
    fn round_len(&self) -> u64 {
        self.entries.iter().map(|entry| entry.count).sum()
    }

    /// Each entry, with the place of its first byte in a round.
    fn placed(&self) -> impl Iterator<Item = (u64, &Entry)> {
        self.entries
            .iter()
            .scan(0, |next, entry| Some((std::mem::replace(next, *next + entry.count), entry)))
    }

    /// The ranges that hold the bytes `start..end`, in order.
    pub fn pieces(&self, start: u64, end: u64) -> impl Iterator<Item = Span> {
        let round_len = self.round_len().max(1);
        (start / round_len..end.div_ceil(round_len)).flat_map(move |round| {
            self.placed().filter_map(move |(place, entry)| {
                let first = round * round_len + place;
                let (from, to) = (first.max(start), (first + entry.count).min(end));
                (from < to).then(|| Span {
                    key: entry.key,
                    address: entry.address_of(round * entry.count + from - first),
                    len: to - from,
                })
            })
        })
    }

    /// For each entry, one range round all its [`pieces`](Self::pieces). Checking these costs the same
    /// however many rounds a message spans.
    pub fn hulls(&self, start: u64, end: u64) -> impl Iterator<Item = Span> {
        let round_len = self.round_len().max(1);
        self.placed().filter_map(move |(place, entry)| {
            let [from, to] = [start, end].map(|at| {
                at / round_len * entry.count
                    + (at % round_len).saturating_sub(place).min(entry.count)
            });
            (from < to).then(|| {
                // With a stride shorter than the count, the second round can start before the first
                // byte, and the last but one can end after the last.
                let second = (from / entry.count + 1) * entry.count;
                let last_but_one = ((to - 1) / entry.count * entry.count).saturating_sub(1);
                let low = entry.address_of(from).min(entry.address_of(second.min(to - 1)));
                let high = entry.address_of(to - 1).max(entry.address_of(last_but_one.max(from)));
                Span { key: entry.key, address: low, len: high - low + 1 }
            })
        })
    }
}

/// A key that names other keys. It holds none of them, and so outlives them.
#[derive(Default)]
pub(crate) struct IndirectKey {
    pub pd: u32,
    pub tag: u8,
    /// How many entries its table has room for.
    pub slots: u32,
    /// A free key reaches nothing.
    pub is_free: bool,
    pub access: u32,
    pub start: u64,
    pub len: u64,
    pub layout: Layout,
}

impl IndirectKey {
    /// Where `span` starts and ends in the layout, if the key allows `access` to it from `pd`.
    pub fn admit(&self, pd: u32, span: Span, access: u32) -> Option<(u64, u64)> {
        let start = span.address.checked_sub(self.start)?;
        let end = start.checked_add(span.len)?;
        let mapped = self.layout.round_len().saturating_mul(self.layout.rounds.into());
        let allowed = !self.is_free && self.pd == pd && self.access & access == access;
        (allowed && end <= self.len.min(mapped)).then_some((start, end))
    }
}

/// What a work request changes in a key. `None` leaves a field as it is.
pub(crate) struct KeyChange {
    /// Only its index counts.
    pub key: u32,
    pub must_be_free: bool,
    pub is_free: Option<bool>,
    pub tag: Option<u8>,
    /// The rights to change, and those of them to give.
    pub access: (u32, u32),
    pub start: Option<u64>,
    pub len: Option<u64>,
    /// With the slots that it takes.
    pub layout: Option<(Layout, u32)>,
}

/// By index.
#[derive(Default)]
pub(crate) struct IndirectKeys {
    by_index: Map<IndirectKey>,
    destroyed: Vec<u32>,
}

impl IndirectKeys {
    pub fn insert(&mut self, index: u32, key: IndirectKey) {
        self.by_index.insert(index, key);
    }

    pub fn remove(&mut self, index: u32) {
        self.destroyed.extend(self.by_index.remove(&index).map(|_| index));
    }

    /// Takes the index of the key that was destroyed last.
    pub fn recycle(&mut self) -> Option<u32> {
        self.destroyed.pop()
    }

    pub fn has_index(&self, index: u32) -> bool {
        self.by_index.contains_key(&index)
    }

    pub fn get(&self, key: u32) -> Option<&IndirectKey> {
        self.by_index.get(&(key >> TAG_BITS)).filter(|found| found.tag == key as u8)
    }

    /// Carries out a request of a QP on `pd`. The entries are not looked at until they are used.
    pub fn change(&mut self, pd: u32, change: &KeyChange) -> Result<(), Status> {
        let key = self.by_index.get_mut(&(change.key >> TAG_BITS)).filter(|key| key.pd == pd);
        let key = key.filter(|key| key.is_free || !change.must_be_free);
        let key = key.ok_or(Status::LocalProtection)?;
        if let Some((layout, slots)) = &change.layout {
            if *slots > key.slots {
                return Err(Status::LocalLength);
            }
            key.layout = layout.clone();
        }
        let (changed, given) = change.access;
        key.access = key.access & !changed | given & changed;
        key.is_free = change.is_free.unwrap_or(key.is_free);
        key.tag = change.tag.unwrap_or(key.tag);
        key.start = change.start.unwrap_or(key.start);
        key.len = change.len.unwrap_or(key.len);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_has_the_pieces_and_hulls_of_its_bytes() {
        let entry = |key, count, stride| Entry { key, address: 100, count, stride };
        let layout =
            Layout { entries: vec![entry(0, 3, 5), entry(1, 4, 1), entry(2, 2, 9)], rounds: 3 };
        let bytes_of =
            |span: Span| (span.address..span.address + span.len).map(move |a| (span.key, a));
        let mut all = Vec::new();
        for round in 0..3 {
            for entry in &layout.entries {
                all.extend((0..entry.count).map(|n| (entry.key, 100 + round * entry.stride + n)));
            }
        }
        for end in 0..=all.len() {
            for start in 0..=end {
                let (bytes, from, to) = (&all[start..end], start as u64, end as u64);
                assert!(layout.pieces(from, to).flat_map(bytes_of).eq(bytes.iter().copied()));
                let hull = |key| {
                    let own = || bytes.iter().filter(|byte| byte.0 == key).map(|byte| byte.1);
                    Some((key, own().min()?, own().max()?))
                };
                let found =
                    layout.hulls(from, to).map(|s| (s.key, s.address, s.address + s.len - 1));
                assert!(found.eq((0..3).filter_map(hull)));
            }
        }
    }
}
