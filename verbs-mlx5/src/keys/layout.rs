//! Checks what a key is to be made of. Neither libmlx5 nor the device does.

use verbs_core::provider::{ContextExt, ErrorExt, KeyParts};
use verbs_core::{Access, Error, ErrorKind, Pd, ProtectionDomain, RegionSlice, Result};

use super::umr::{ListEntry, MAX_LIST_ENTRY, StridedEntry, Table};

/// One part of an [interleaved](super::KeyMaker::interleave) key: what each round takes from a range.
#[doc(alias = "mlx5dv_mr_interleaved")]
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Strided<'a> {
    range: RegionSlice<'a>,
    count: usize,
    skip: usize,
}

impl<'a> Strided<'a> {
    /// Each round takes the next `count` bytes of `range`.
    #[doc(alias = "bytes_count")]
    pub fn new(range: impl Into<RegionSlice<'a>>, count: usize) -> Self {
        Self { range: range.into(), count, skip: 0 }
    }

    /// Passes over `skip` bytes between one round and the next. The default is none.
    #[doc(alias = "bytes_skip")]
    pub fn skip(self, skip: usize) -> Self {
        Self { skip, ..self }
    }
}

/// A table that has bytes, fits its queue, and names nothing but ranges that `parts` holds.
pub(super) struct Layout {
    pub parts: KeyParts,
    pub table: Table,
}

impl Layout {
    pub fn list<'a>(
        pd: &Pd,
        ranges: impl Iterator<Item = RegionSlice<'a>>,
        access: Access,
        max_entries: usize,
    ) -> Result<Self> {
        let (mut parts, mut entries) = (KeyParts::new(pd, access)?, Vec::new());
        for (index, range) in ranges.enumerate().filter(|(_, range)| !range.is_empty()) {
            let (start, key) = parts.add(index, range)?;
            require_whole_words(pd, access, index, [start, range.len() as u64])?;
            if entries.len() + range.len().div_ceil(MAX_LIST_ENTRY) > max_entries {
                let limit =
                    format!("a list has at most {max_entries} entries, of up to 2 GiB each");
                return Err(too_many(pd, index, &limit));
            }
            entries.extend((0..range.len()).step_by(MAX_LIST_ENTRY).map(|offset| ListEntry {
                key,
                address: start + offset as u64,
                count: MAX_LIST_ENTRY.min(range.len() - offset) as u32,
            }));
        }
        Self::new(pd, parts, Table::List(entries))
    }

    pub fn interleaved<'a>(
        pd: &Pd,
        strided: impl Iterator<Item = Strided<'a>>,
        rounds: usize,
        access: Access,
        max_entries: usize,
    ) -> Result<Self> {
        let (mut parts, mut entries) = (KeyParts::new(pd, access)?, Vec::new());
        let refuse = |kind, cause: String| Err(pd.context().error(kind, cause));
        if !(1..=u32::MAX as usize).contains(&rounds) {
            let cause = format!("a key has 1 to {} rounds, and not {rounds}", u32::MAX);
            return refuse(ErrorKind::InvalidInput, cause);
        }
        for (index, Strided { range, count, skip }) in strided.enumerate() {
            // The table's header takes an entry.
            if index + 1 == max_entries {
                return Err(too_many(pd, index, &format!("at most {index} can be interleaved")));
            }
            let (address, key) = parts.add(index, range)?;
            let Some(stride) = u16::try_from(count.saturating_add(skip)).ok().filter(|_| count > 0)
            else {
                let cause = format!(
                    "part {index} takes {count} bytes and skips {skip}, but a round must take at \
                     least 1, and move on by at most {}",
                    u16::MAX
                );
                return refuse(ErrorKind::InvalidInput, cause);
            };
            let (needed, len) = ((rounds - 1) * usize::from(stride) + count, range.len());
            if needed > len {
                let cause =
                    format!("{rounds} rounds need {needed} bytes of part {index}, which has {len}");
                return refuse(ErrorKind::OutOfBounds, cause);
            }
            require_whole_words(pd, access, index, [address, count as u64, skip as u64])?;
            entries.push(StridedEntry { key, address, count: count as u16, stride });
        }
        Self::new(pd, parts, Table::Interleaved { entries, rounds: rounds as u32 })
    }

    fn new(pd: &Pd, parts: KeyParts, table: Table) -> Result<Self> {
        if table.len() == 0 {
            return Err(pd.context().error(ErrorKind::InvalidInput, "a key cannot have 0 bytes"));
        }
        Ok(Self { parts, table })
    }
}

fn too_many(pd: &Pd, index: usize, limit: &str) -> Error {
    pd.context()
        .error(ErrorKind::TooManySges, format!("part {index} does not fit in the key: {limit}"))
        .with_remedy("make keys over groups of the parts, and one over those keys")
}

/// An atomic's word must be aligned in memory, and in one piece, wherever it is aligned in the key.
fn require_whole_words<const N: usize>(
    pd: &Pd,
    access: Access,
    index: usize,
    measures: [u64; N],
) -> Result<()> {
    if !access.contains(Access::REMOTE_ATOMIC) || measures.iter().all(|n| n.is_multiple_of(8)) {
        return Ok(());
    }
    let cause =
        format!("REMOTE_ATOMIC needs whole, aligned words of 8 bytes, which part {index} splits");
    Err(pd.context().error(ErrorKind::InvalidInput, cause))
}
