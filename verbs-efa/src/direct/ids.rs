//! The 16-bit `req_id` of receives, and of sends on a device without 64-bit ids.
//!
//! Requests complete in any order, so an id is a place in a table of `wr_id`s. Its spare high bits
//! hold a generation: a destroyed queue pair's completions stay in the CQ, and its number is reused.

/// Marks a place that no request has.
const FREE: u32 = 1 << 16;

#[derive(Clone, Copy)]
struct Place {
    wr_id: u64,
    /// Its own `req_id` while it is in use. Otherwise [`FREE`], and the next free `req_id`.
    link: u32,
}

/// The ids of one work queue. The one that was freed last is used first, as in libefa.
pub(super) struct Ids {
    /// There are `mask + 1`.
    places: Box<[Place]>,
    mask: u16,
    free: u16,
}

impl Ids {
    /// Ids for `depth` requests at a time, which is at most 65,536.
    pub(super) fn new(depth: u32, generation: u16) -> Self {
        let count = depth.next_power_of_two();
        let (mask, first) = ((count - 1) as u16, (u32::from(generation) << count.ilog2()) as u16);
        let place = |index: u32| Place {
            wr_id: 0,
            link: FREE | u32::from(first | (index + 1) as u16 & mask),
        };
        Self { places: (0..count).map(place).collect(), mask, free: first }
    }

    #[inline(always)]
    fn place(&mut self, req_id: u16) -> &mut Place {
        // SAFETY: there are `mask + 1` places.
        unsafe { self.places.get_unchecked_mut(usize::from(req_id & self.mask)) }
    }

    /// An id for `wr_id`. Fewer than the depth are in use.
    #[inline(always)]
    pub(super) fn take(&mut self, wr_id: u64) -> u16 {
        let req_id = self.free;
        let place = self.place(req_id);
        debug_assert!(place.link >= FREE, "more requests than the queue's depth");
        let next = place.link as u16;
        *place = Place { wr_id, link: req_id.into() };
        self.free = next;
        req_id
    }

    /// Frees an id, and returns its `wr_id`, unless no request of this queue has it.
    #[inline(always)]
    pub(super) fn give_back(&mut self, req_id: u16) -> Option<u64> {
        let next = self.free;
        let place = self.place(req_id);
        if place.link != u32::from(req_id) {
            return None;
        }
        place.link = FREE | u32::from(next);
        let wr_id = place.wr_id;
        self.free = req_id;
        Some(wr_id)
    }
}

#[cfg(test)]
mod tests {
    use super::Ids;

    #[test]
    fn ids_come_back_in_any_order() {
        for depth in [1, 5, 64, 1 << 16] {
            let mut ids = Ids::new(depth, 3);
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
        let (stale, own) = (old.take(10), new.take(20));
        assert_eq!((new.give_back(stale), new.give_back(own + 1)), (None, None));
        assert_eq!((new.give_back(own), new.give_back(own)), (Some(20), None));
        assert_ne!(new.take(21), new.take(22));
    }
}
