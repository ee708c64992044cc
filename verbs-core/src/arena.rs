//! Values that never move, and lie side by side.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

/// Memory for what a worker keeps for each queue. Boxes would lie among the provider's allocations, each
/// on a page of its own, and with thousands of queue pairs every request would miss the TLB.
///
/// Dropping it frees the memory, and drops no value.
#[derive(Debug)]
pub struct Arena<T> {
    chunks: Vec<Vec<MaybeUninit<T>>>,
    vacant: Vec<NonNull<T>>,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self { chunks: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Arena<T> {
    /// Gives `value` a place, until it is removed or the arena is dropped.
    pub fn insert(&mut self, value: T) -> NonNull<T> {
        let place = self.vacant.pop().unwrap_or_else(|| self.grow());
        // SAFETY: the place is a vacant one of a chunk.
        unsafe { place.write(value) };
        place
    }

    /// Takes a value back.
    ///
    /// # Safety
    /// `insert` gave the place, which has not been removed, and is not used again.
    pub unsafe fn remove(&mut self, place: NonNull<T>) -> T {
        self.vacant.push(place);
        // SAFETY: the caller's promise.
        unsafe { place.read() }
    }

    /// Adds a chunk, and returns its first place. The others are vacant.
    fn grow(&mut self) -> NonNull<T> {
        let count = 4 << self.chunks.len().min(8);
        let mut chunk = Vec::<MaybeUninit<T>>::with_capacity(count);
        let first =
            NonNull::new(chunk.as_mut_ptr().cast()).expect("a vector's pointer is not null");
        self.chunks.push(chunk);
        // SAFETY: the chunk has room for `count` values.
        self.vacant.extend((1..count).rev().map(|index| unsafe { first.add(index) }));
        first
    }
}

#[cfg(test)]
mod tests {
    use super::Arena;

    #[test]
    fn values_stay_in_their_places_and_places_are_used_again() {
        let mut arena = Arena::default();
        let places: Vec<_> = (0..5000).map(|n| arena.insert(n)).collect();
        // SAFETY: the places are the arena's, and the one that is removed is not read again.
        unsafe {
            assert!(places.iter().map(|place| place.read()).eq(0..5000));
            assert_eq!(arena.remove(places[77]), 77);
        }
        assert_eq!(arena.insert(0), places[77]);
    }
}
