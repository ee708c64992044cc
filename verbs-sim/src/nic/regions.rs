//! Registered memory, and the checks of keys, domains, rights and bounds.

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
    key_mask: u32,
    last_key: u32,
}

/// From one key to the next. It is odd, so the walk visits every key.
const KEY_STEP: u32 = 0x9e37_79b1;

/// Gives each node a stretch of that walk to start with, so that a key of one device names nothing
/// on another.
pub(crate) fn first_key(key_mask: u32, node: u16) -> u32 {
    (key_mask / u32::from(NODES) * u32::from(node)).wrapping_mul(KEY_STEP)
}

impl Regions {
    pub fn new(key_mask: u32, first_key: u32) -> Self {
        Self { by_key: Map::default(), key_mask, last_key: first_key }
    }

    /// Registers the region and returns its key. Keys lie far apart, and return only after all the
    /// others, so that a stale or slightly wrong one names nothing.
    pub fn add(&mut self, region: Region) -> u32 {
        loop {
            self.last_key = self.last_key.wrapping_add(KEY_STEP) & self.key_mask;
            // 0x100 ends an mlx5 scatter list.
            if self.last_key > 0x100 && !self.by_key.contains_key(&self.last_key) {
                self.by_key.insert(self.last_key, region);
                return self.last_key;
            }
        }
    }

    pub fn remove(&mut self, key: u32) {
        self.by_key.remove(&key);
    }

    pub fn get(&self, key: u32) -> Option<&Region> {
        self.by_key.get(&key)
    }

    /// The memory and offset of a range, if the key allows `access` to all of it from `pd`.
    pub fn reach(&self, pd: u32, range: Sge, access: u32) -> Option<(&Dma, usize)> {
        let region = self.get(range.key).filter(|r| r.pd == pd && r.access & access == access)?;
        let offset = range.address.checked_sub(region.iova)?;
        let inside = offset.checked_add(range.len.into())? <= region.memory.len() as u64;
        inside.then_some((&region.memory, offset as usize))
    }

    /// Visits the pieces of `len` bytes from `skip` bytes into a list. `None` if one is not allowed.
    pub fn walk(
        &self,
        pd: u32,
        list: &[Sge],
        access: u32,
        (mut skip, mut len): (u32, u32),
        mut visit: impl FnMut(&Dma, usize, usize),
    ) -> Option<()> {
        for entry in list {
            let passed = skip.min(entry.len);
            let taken = len.min(entry.len - passed);
            (skip, len) = (skip - passed, len - taken);
            if taken > 0 {
                let piece = Sge {
                    address: entry.address.checked_add(passed.into())?,
                    len: taken,
                    ..*entry
                };
                let (memory, offset) = self.reach(pd, piece, access)?;
                visit(memory, offset, taken as usize);
            }
        }
        (len == 0).then_some(())
    }

    /// Whether the first `len` bytes of the list allow `access`.
    pub fn allows(&self, pd: u32, list: &[Sge], access: u32, len: u32) -> bool {
        self.walk(pd, list, access, (0, len), |_, _, _| {}).is_some()
    }

    pub fn scatter(&self, pd: u32, list: &[Sge], skip: u32, mut bytes: &[u8]) -> Option<()> {
        self.walk(pd, list, LOCAL_WRITE, (skip, bytes.len() as u32), |memory, offset, len| {
            let (piece, rest) = bytes.split_at(len);
            memory.write(offset, piece);
            bytes = rest;
        })
    }
}
