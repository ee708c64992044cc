//! The 16-bit `req_id` of receives, and of sends on a device without 64-bit ids.
//!
//! Requests complete in any order, so an id is a place in a table of `wr_id`s. Its spare high bits
//! hold a generation: a destroyed queue pair's completions stay in the CQ, and its number is reused.

/// Ends the list of free ids.
const NONE: u32 = 1 << 16;

#[derive(Clone, Copy)]
struct Place {
    wr_id: u64,
    /// Its own `req_id` while it is in use. Otherwise the next free one, or [`NONE`].
    link: u32,
}

/// The ids of one work queue. The one that was freed last is used first, as in libefa.
pub(super) struct Ids {
    /// There are `mask + 1`.
    places: Box<[Place]>,
    mask: u32,
    free: u32,
}

impl Ids {
    /// Ids for `depth` requests at a time, which is at most 65,536.
    pub(super) fn new(depth: u32, generation: u16) -> Self {
        let count = depth.next_power_of_two();
        let first = (u32::from(generation) << count.ilog2()) % NONE;
        let place = |next| Place { wr_id: 0, link: if next < count { first | next } else { NONE } };
        Self { places: (1..=count).map(place).collect(), mask: count - 1, free: first }
    }

    /// Starts to hand out ids.
    #[inline(always)]
    pub(super) fn taker(&mut self) -> Taker<'_> {
        Taker { places: &mut self.places, mask: self.mask, free: self.free, home: &mut self.free }
    }

    /// Frees an id, and returns its `wr_id`, unless no request of this queue has it.
    #[inline(always)]
    pub(super) fn give_back(&mut self, req_id: u16) -> Option<u64> {
        let (req_id, next) = (u32::from(req_id), self.free);
        // SAFETY: there are `mask + 1` places.
        let place = unsafe { self.places.get_unchecked_mut((req_id & self.mask) as usize) };
        if place.link != req_id {
            return None;
        }
        place.link = next;
        let wr_id = place.wr_id;
        self.free = req_id;
        Some(wr_id)
    }
}

/// A copy of what taking an id needs, which a loop can keep in registers.
pub(super) struct Taker<'a> {
    places: &'a mut [Place],
    mask: u32,
    free: u32,
    home: &'a mut u32,
}

impl Taker<'_> {
    /// An id for `wr_id`. Fewer than the depth are in use.
    #[inline(always)]
    pub(super) fn take(&mut self, wr_id: u64) -> u16 {
        let req_id = self.free;
        debug_assert_ne!(req_id, NONE, "more requests than the queue's depth");
        // SAFETY: there are `mask + 1` places.
        let place = unsafe { self.places.get_unchecked_mut((req_id & self.mask) as usize) };
        self.free = std::mem::replace(place, Place { wr_id, link: req_id }).link;
        req_id as u16
    }
}

impl Drop for Taker<'_> {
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
            for round in 0..3 {
                let mut taken =
                    Vec::from_iter((0..depth.into()).map(|n| (ids.taker().take(n + round), n)));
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
        let (stale, own) = (old.taker().take(10), new.taker().take(20));
        assert_eq!((new.give_back(stale), new.give_back(own + 1)), (None, None));
        assert_eq!((new.give_back(own), new.give_back(own)), (Some(20), None));
        let mut taker = new.taker();
        assert_ne!(taker.take(21), taker.take(22));
    }
}
