//! Registered memory, and the checks of keys, domains, rights and bounds.

use super::indirect::{IndirectKey, IndirectKeys, Span, TAG_BITS};
use crate::dma::Dma;
use crate::fabric::NODES;
use crate::sys::Map;
use crate::transport::Sge;

pub(crate) use crate::abi::verbs::{
    IBV_ACCESS_LOCAL_WRITE as LOCAL_WRITE, IBV_ACCESS_REMOTE_ATOMIC as REMOTE_ATOMIC,
    IBV_ACCESS_REMOTE_READ as REMOTE_READ, IBV_ACCESS_REMOTE_WRITE as REMOTE_WRITE,
};

pub(crate) const LOCAL_READ: u32 = 0;

pub(crate) struct Region {
    pub memory: Dma,
    /// The address by which requests name the first byte.
    pub iova: u64,
    pub pd: u32,
    pub access: u32,
}

pub(crate) struct Regions {
    by_key: Map<Region>,
    pub indirect: IndirectKeys,
    key_mask: u32,
    last_key: u32,
}

/// How many indirect keys may lie on top of each other.
pub(crate) const MAX_INDIRECTION: u8 = 4;

/// From one key to the next. It is odd, so the walk visits every key.
const KEY_STEP: u32 = 0x9e37_79b1;

/// Gives each node a stretch of that walk to start with, so that a key of one device names nothing
/// on another.
pub(crate) fn first_key(key_mask: u32, node: u16) -> u32 {
    (key_mask / u32::from(NODES) * u32::from(node)).wrapping_mul(KEY_STEP)
}

/// On mlx5, 0x100 ends a scatter list, and 0x400 marks an interleaved table.
fn is_reserved(key: u32) -> bool {
    key <= 0x400
}

/// What the keys below an indirect one must allow. Its own rights decide, except that memory which was
/// pinned for reading cannot be written.
fn access_below(access: u32) -> u32 {
    if access & (LOCAL_WRITE | REMOTE_WRITE | REMOTE_ATOMIC) == 0 {
        LOCAL_READ
    } else {
        LOCAL_WRITE
    }
}

impl From<Sge> for Span {
    fn from(Sge { key, address, len }: Sge) -> Self {
        Self { key, address, len: len.into() }
    }
}

impl Regions {
    pub fn new(key_mask: u32, first_key: u32) -> Self {
        Self {
            by_key: Map::default(),
            indirect: IndirectKeys::default(),
            key_mask,
            last_key: first_key,
        }
    }

    /// Registers the region and returns its key. Keys lie far apart, and return only after all the
    /// others, so that a stale or slightly wrong one names nothing.
    pub fn add(&mut self, region: Region) -> u32 {
        let key = self.unused_key();
        self.by_key.insert(key, region);
        key
    }

    /// Returns the key's index. That of a destroyed key is used again at once, which is the hard case.
    pub fn add_indirect(&mut self, key: IndirectKey) -> u32 {
        loop {
            let index = self.indirect.recycle().unwrap_or_else(|| self.unused_key() >> TAG_BITS);
            let mut tagged = index << TAG_BITS..=index << TAG_BITS | 0xff;
            if !tagged.any(|key| is_reserved(key) || self.by_key.contains_key(&key)) {
                self.indirect.insert(index, key);
                return index;
            }
        }
    }

    fn unused_key(&mut self) -> u32 {
        loop {
            let key = self.last_key.wrapping_add(KEY_STEP) & self.key_mask;
            self.last_key = key;
            let is_used =
                self.by_key.contains_key(&key) || self.indirect.has_index(key >> TAG_BITS);
            if !is_used && !is_reserved(key) {
                return key;
            }
        }
    }

    pub fn remove(&mut self, key: u32) {
        self.by_key.remove(&key);
    }

    pub fn get(&self, key: u32) -> Option<&Region> {
        self.by_key.get(&key)
    }

    /// The memory and offset of a range of a region, if that allows `access` to all of it from `pd`.
    pub fn reach(&self, pd: u32, range: impl Into<Span>, access: u32) -> Option<(&Dma, usize)> {
        let range = range.into();
        let region = self.get(range.key).filter(|r| r.pd == pd && r.access & access == access)?;
        let offset = range.address.checked_sub(region.iova)?;
        let inside = offset.checked_add(range.len)? <= region.memory.len() as u64;
        inside.then_some((&region.memory, offset as usize))
    }

    /// Whether a key of either kind allows `access` to all of a range from `pd`.
    pub fn admits(&self, pd: u32, range: Sge, access: u32) -> bool {
        self.admits_within(pd, range.into(), access, MAX_INDIRECTION)
    }

    fn admits_within(&self, pd: u32, span: Span, access: u32, levels: u8) -> bool {
        let Some(key) = self.indirect.get(span.key).filter(|_| levels > 0) else {
            return self.reach(pd, span, access).is_some();
        };
        key.admit(pd, span, access).is_some_and(|(start, end)| {
            let admits = |hull| self.admits_within(pd, hull, access_below(access), levels - 1);
            key.layout.hulls(start, end).all(admits)
        })
    }

    /// Visits the memory behind a range, through at most `levels` indirect keys.
    fn translate<'a>(
        &'a self,
        pd: u32,
        span: Span,
        access: u32,
        levels: u8,
        visit: &mut dyn FnMut(&'a Dma, usize, usize) -> Option<()>,
    ) -> Option<()> {
        let Some(key) = self.indirect.get(span.key).filter(|_| levels > 0) else {
            let (memory, offset) = self.reach(pd, span, access)?;
            return visit(memory, offset, span.len as usize);
        };
        let (start, end) = key.admit(pd, span, access)?;
        let translate = |piece| self.translate(pd, piece, access_below(access), levels - 1, visit);
        key.layout.pieces(start, end).try_for_each(translate)
    }

    /// The memory and offset of an atomic's word, if that is aligned and in one piece.
    pub fn word(&self, pd: u32, range: Sge, access: u32) -> Option<(&Dma, usize)> {
        let mut word = None;
        self.translate(pd, range.into(), access, MAX_INDIRECTION, &mut |memory, at, len| {
            word = (len == 8 && memory.is_aligned(at, 8)).then_some((memory, at));
            Some(())
        })?;
        word
    }

    /// Visits the pieces of `len` bytes from `skip` bytes into a list. `None` if one is not allowed,
    /// or its visit fails.
    pub fn walk(
        &self,
        pd: u32,
        list: &[Sge],
        access: u32,
        part: (u32, u32),
        mut visit: impl FnMut(&Dma, usize, usize) -> Option<()>,
    ) -> Option<()> {
        each_range(list, part, |range| {
            self.translate(pd, range.into(), access, MAX_INDIRECTION, &mut visit)
        })
    }

    /// Whether the first `len` bytes of the list allow `access`.
    pub fn allows(&self, pd: u32, list: &[Sge], access: u32, len: u32) -> bool {
        each_range(list, (0, len), |range| self.admits(pd, range, access).then_some(())).is_some()
    }

    pub fn scatter(&self, pd: u32, list: &[Sge], skip: u32, mut bytes: &[u8]) -> Option<()> {
        self.walk(pd, list, LOCAL_WRITE, (skip, bytes.len() as u32), |memory, offset, len| {
            let (piece, rest) = bytes.split_at(len);
            bytes = rest;
            memory.try_write(offset, piece)
        })
    }
}

/// Visits what each SGE has of `len` bytes from `skip` bytes into a list. `None` if the list is too short.
fn each_range(
    list: &[Sge],
    (mut skip, mut len): (u32, u32),
    mut visit: impl FnMut(Sge) -> Option<()>,
) -> Option<()> {
    for entry in list {
        let passed = skip.min(entry.len);
        let taken = len.min(entry.len - passed);
        (skip, len) = (skip - passed, len - taken);
        if taken > 0 {
            visit(Sge {
                address: entry.address.checked_add(passed.into())?,
                len: taken,
                ..*entry
            })?;
        }
    }
    (len == 0).then_some(())
}
