//! The locked-memory limit, and the pages that each object holds against it.

use std::collections::HashMap;

use crate::sys::{Map, Reply, page_size, require};

/// What one object has pinned.
#[derive(Default)]
struct Charge {
    bytes: u64,
    /// The context and the page of its doorbell record.
    record: Option<(u32, u64)>,
}

pub(crate) struct Locked {
    limit: Option<u64>,
    counts_rings: bool,
    bytes: u64,
    by_handle: Map<Charge>,
    /// A context pins a page of doorbell records once, however many queues share it.
    records: HashMap<(u32, u64), u32>,
}

impl Locked {
    pub fn new(limit: Option<u64>, counts_rings: bool) -> Self {
        Self { limit, counts_rings, bytes: 0, by_handle: Map::default(), records: HashMap::new() }
    }

    /// The bytes that pinning this range would lock, if the limit allows them.
    pub fn cost(&self, address: u64, len: u64) -> Reply<u64> {
        let page = page_size() as u64;
        let end = address.checked_add(len).and_then(|end| end.checked_next_multiple_of(page));
        let cost = end.ok_or(libc::EINVAL)? - address / page * page;
        require(self.limit != Some(0), libc::EPERM)?;
        require(self.limit.is_none_or(|limit| cost <= limit - self.bytes), libc::ENOMEM)?;
        Ok(cost)
    }

    /// Makes a [cost](Self::cost) the object's, in place of its last.
    pub fn charge(&mut self, handle: u32, bytes: u64) {
        if self.limit.is_some() {
            let before =
                std::mem::replace(&mut self.by_handle.entry(handle).or_default().bytes, bytes);
            self.bytes = self.bytes + bytes - before;
        }
    }

    /// Charges a queue for its ring. A ring that replaces another must fit beside it.
    pub fn charge_ring(&mut self, handle: u32, address: u64, len: u64) -> Reply {
        if self.counts_rings && len > 0 {
            self.charge(handle, self.cost(address, len)?);
        }
        Ok(())
    }

    pub fn charge_record(&mut self, context: u32, handle: u32, address: u64) -> Reply {
        if self.counts_rings && self.limit.is_some() {
            let page = (context, address / page_size() as u64);
            if !self.records.contains_key(&page) {
                self.bytes += self.cost(address, 1)?;
            }
            *self.records.entry(page).or_default() += 1;
            self.by_handle.entry(handle).or_default().record = Some(page);
        }
        Ok(())
    }

    pub fn release(&mut self, handle: u32) {
        let Some(Charge { bytes, record }) = self.by_handle.remove(&handle) else { return };
        self.bytes -= bytes;
        if let Some(page) = record
            && let Some(users) = self.records.get_mut(&page)
        {
            *users -= 1;
            if *users == 0 {
                self.records.remove(&page);
                self.bytes -= page_size() as u64;
            }
        }
    }
}
