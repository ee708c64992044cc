//! The 16-bit `req_id` of receives, and of sends on a device without 64-bit ids.
//!
//! Requests complete in any order, so an id is a place in a table of `wr_id`s. Its spare high bits
//! hold a generation: a destroyed queue pair's completions stay in the CQ, and its number is reused.

/// Ends the list of free ids.
const NONE: u32 = 1 << 16;

/// The ids of one work queue. The one that was freed last is used first, as in libefa.
pub(super) struct Ids {
    /// Both have `mask + 1` places. A link is the place's own `req_id` while that is in use, and
    /// otherwise the next free one, or [`NONE`].
    wr_ids: Box<[u64]>,
    links: Box<[u32]>,
    mask: u32,
    free: u32,
}

impl Ids {
    /// Ids for `depth` requests at a time, which is at most 65,536.
    pub(super) fn new(depth: u32, generation: u16) -> Self {
        let count = depth.next_power_of_two();
        let first = (u32::from(generation) << count.ilog2()) % NONE;
        let links = (1..count).map(|next| first | next).chain([NONE]).collect();
        Self { wr_ids: vec![0; count as usize].into(), links, mask: count - 1, free: first }
    }

    #[inline(always)]
    pub(super) fn open(&mut self) -> OpenIds<'_> {
        let Self { wr_ids, links, mask, free } = self;
        OpenIds { wr_ids, links, mask: *mask, free: *free, home: free }
    }
}

/// [`Ids`] while they are taken or given back: a copy that a loop can keep in registers.
pub(super) struct OpenIds<'a> {
    wr_ids: &'a mut [u64],
    links: &'a mut [u32],
    mask: u32,
    free: u32,
    home: &'a mut u32,
}

impl OpenIds<'_> {
    #[inline(always)]
    fn place(&mut self, req_id: u32) -> (&mut u64, &mut u32) {
        let index = (req_id & self.mask) as usize;
        // SAFETY: both have `mask + 1` places.
        unsafe { (self.wr_ids.get_unchecked_mut(index), self.links.get_unchecked_mut(index)) }
    }

    /// An id for `wr_id`. Fewer than the depth are in use.
    #[inline(always)]
    pub(super) fn take(&mut self, wr_id: u64) -> u16 {
        let req_id = self.free;
        debug_assert_ne!(req_id, NONE, "more requests than the queue's depth");
        let (kept, link) = self.place(req_id);
        *kept = wr_id;
        self.free = std::mem::replace(link, req_id);
        req_id as u16
    }

    /// Frees an id, and returns its `wr_id`, unless no request of this queue has it.
    #[inline(always)]
    pub(super) fn give_back(&mut self, req_id: u16) -> Option<u64> {
        let (req_id, next) = (u32::from(req_id), self.free);
        let (&mut wr_id, link) = self.place(req_id);
        if *link != req_id {
            return None;
        }
        *link = next;
        self.free = req_id;
        Some(wr_id)
    }
}

impl Drop for OpenIds<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.home = self.free;
    }
}

#[cfg(test)]
mod tests {
    use super::Ids;

    #[test]
    fn ids_come_back_in_any_order() {
        for depth in [1, 5, 64, 1 << 16] {
            let mut ids = Ids::new(depth, 3);
            let mut ids = ids.open();
            for round in 0..3 {
                let mut taken = Vec::from_iter((0..depth.into()).map(|n| (ids.take(n + round), n)));
                taken.sort_by_key(|&(req_id, _)| req_id.reverse_bits());
                for (req_id, n) in taken {
                    assert_eq!(ids.give_back(req_id), Some(n + round));
                }
            }
        }
    }

    #[test]
    fn an_id_of_another_generation_or_of_no_request_frees_nothing() {
        let (mut old, mut new) = (Ids::new(8, 1), Ids::new(8, 2));
        let (mut old, mut new) = (old.open(), new.open());
        let (stale, own) = (old.take(10), new.take(20));
        assert_eq!((new.give_back(stale), new.give_back(own + 1)), (None, None));
        assert_eq!((new.give_back(own), new.give_back(own)), (Some(20), None));
        assert_ne!(new.take(21), new.take(22));
    }
}
