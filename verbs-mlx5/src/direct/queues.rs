//! The queues of one CQ, by the QP number that a CQE carries.

use std::ptr::NonNull;

use verbs_core::provider::Arena;

use super::address::Addressing;
use super::recv::RecvRing;
use super::send::SendRing;

/// A queue's number, in the device's byte order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key(u32);

impl Key {
    fn of(number: u32) -> Self {
        Self(number.to_be())
    }

    /// From the word of a CQE that ends in the 24 bits of a QP number.
    #[inline(always)]
    pub(super) fn in_cqe(word: [u8; 4]) -> Self {
        Self(u32::from_ne_bytes(word) & 0xff_ffff_u32.to_be())
    }

    #[inline(always)]
    fn hash(self) -> usize {
        u32::from_be(self.0) as usize
    }
}

/// A queue pair, or an SRQ, which has only `recv`.
/// All that a send and its completion read of it is in its first cache line. What a receive reads besides is
/// in the second, which CPUs fetch with the first.
#[repr(C, align(128))]
pub(super) struct Queue {
    pub(super) send: SendRing,
    key: Key,
    pub(super) addressing: Addressing,
    /// The next queue of its bucket.
    next: Option<NonNull<Queue>>,
    pub(super) recv: RecvRing,
    /// The SRQ that it takes its receives from, which outlives it in the same [`Queues`].
    srq: Option<NonNull<Queue>>,
}

const _: () = assert!(std::mem::offset_of!(Queue, recv) == 64 && size_of::<Queue>() == 128);

impl Queue {
    /// No CQE has this number, or any that [`Queues::srq_number`] gives: a queue pair's has 24 bits.
    const NO_NUMBER: u32 = u32::MAX;

    /// A queue with no rings yet.
    pub(super) fn new(number: u32, srq: Option<NonNull<Queue>>) -> Self {
        Self {
            send: SendRing::default(),
            key: Key::of(number),
            addressing: Addressing::default(),
            next: None,
            recv: RecvRing::default(),
            srq,
        }
    }
}

/// A hash table that owns its queues, which never move. Devices count their QP numbers up, so the
/// low bits are a good hash.
///
/// A destroyed queue pair stays until it is closed, and meanwhile its number may be given to another.
/// So each bucket has its newest queue first.
pub(super) struct Queues {
    /// A power of two of them.
    buckets: Vec<Option<NonNull<Queue>>>,
    arena: Arena<Queue>,
    mask: usize,
    len: usize,
    srqs_made: u32,
    /// The queue of the latest CQE or doorbell, which often has the next CQE, or else `nobody`.
    recent: NonNull<Queue>,
    nobody: NonNull<Queue>,
}

impl Default for Queues {
    fn default() -> Self {
        let mut arena = Arena::default();
        let nobody = arena.insert(Queue::new(Queue::NO_NUMBER, None));
        Self {
            buckets: vec![None; 64],
            arena,
            mask: 63,
            len: 0,
            srqs_made: 0,
            recent: nobody,
            nobody,
        }
    }
}

impl Queues {
    /// A number for a new SRQ, which only spreads SRQs over the buckets.
    pub(super) fn srq_number(&mut self) -> u32 {
        self.srqs_made = self.srqs_made.wrapping_add(1);
        self.srqs_made | 1 << 31
    }

    pub(super) fn insert(&mut self, queue: Queue) -> NonNull<Queue> {
        if self.len * 2 >= self.buckets.len() {
            let all = self.all();
            self.buckets = vec![None; self.buckets.len() * 2];
            self.mask = self.buckets.len() - 1;
            all.into_iter().rev().for_each(|queue| self.link(queue));
        }
        let queue = self.arena.insert(queue);
        self.link(queue);
        (self.len, self.recent) = (self.len + 1, self.nobody);
        queue
    }

    fn link(&mut self, mut queue: NonNull<Queue>) {
        // SAFETY: the table owns the queue, and is borrowed exclusively.
        let entry = unsafe { queue.as_mut() };
        entry.next = self.buckets[entry.key.hash() & self.mask].replace(queue);
    }

    /// Frees `queue`, which is in the table, and which no other is on.
    pub(super) fn remove(&mut self, queue: NonNull<Queue>) {
        // SAFETY: the table owns these queues, in its arena, and is borrowed exclusively.
        unsafe {
            let mut link = &raw mut self.buckets[queue.as_ref().key.hash() & self.mask];
            while let Some(other) = *link {
                if other == queue {
                    *link = self.arena.remove(queue).next;
                    (self.len, self.recent) = (self.len - 1, self.nobody);
                    return;
                }
                link = &raw mut (*other.as_ptr()).next;
            }
        }
    }

    fn all(&self) -> Vec<NonNull<Queue>> {
        // SAFETY: the table owns its queues.
        let chain =
            |first| std::iter::successors(first, |at: &NonNull<Queue>| unsafe { at.as_ref().next });
        self.buckets.iter().copied().flat_map(chain).collect()
    }

    /// Notes that a live queue pair of the table is being posted to.
    #[inline(always)]
    pub(super) fn expect(&mut self, queue: NonNull<Queue>) {
        self.recent = queue;
    }

    #[inline(always)]
    fn find(&mut self, key: Key) -> Option<NonNull<Queue>> {
        // SAFETY: the mask is the number of buckets less one, and the table owns its queues.
        unsafe {
            if self.recent.as_ref().key == key {
                return Some(self.recent);
            }
            let mut queue = (*self.buckets.get_unchecked(key.hash() & self.mask))?;
            while queue.as_ref().key != key {
                queue = queue.as_ref().next?;
            }
            self.recent = queue;
            Some(queue)
        }
    }

    #[inline(always)]
    pub(super) fn send_ring(&mut self, key: Key) -> Option<&SendRing> {
        // SAFETY: the table owns its queues.
        self.find(key).map(|queue| unsafe { &queue.as_ref().send })
    }

    /// Where the queue pair of that number takes its receives from.
    #[inline(always)]
    pub(super) fn recv_ring(&mut self, key: Key) -> Option<&mut RecvRing> {
        // SAFETY: the table owns its queues and their SRQs, and is borrowed exclusively.
        self.find(key)
            .map(|queue| unsafe { &mut queue.as_ref().srq.unwrap_or(queue).as_mut().recv })
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        for queue in self.all().into_iter().chain([self.nobody]) {
            // SAFETY: the queue is in the arena, and the table has it once.
            drop(unsafe { self.arena.remove(queue) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_queue_of_a_number_is_found_however_the_table_grows() {
        let mut queues = Queues::default();
        let old = queues.insert(Queue::new(7, None));
        let new = queues.insert(Queue::new(7, None));
        let numbers = || (1..500).map(|index| 7 + index * 64);
        let others: Vec<_> = numbers().map(|n| queues.insert(Queue::new(n, None))).collect();
        assert_eq!(queues.find(Key::of(7)), Some(new));

        queues.remove(old);
        assert_eq!(queues.find(Key::of(7)), Some(new));
        queues.remove(new);
        assert_eq!(queues.find(Key::of(7)), None);
        assert!(
            numbers()
                .zip(others)
                .all(|(number, queue)| queues.find(Key::of(number)) == Some(queue))
        );
    }
}
