//! A doorbell's 16-bit count of entries, found from a place in the ring when it is needed, so that no
//! loop has to keep it.

use std::marker::PhantomData;

/// Counts the entries of type `T` that lie before a place, on this lap and all earlier ones.
pub(super) struct Counter<T> {
    /// The count at the ring's start, less the number of entries that would fit below that address.
    bias: u16,
    entry: PhantomData<T>,
}

impl<T> Counter<T> {
    pub(super) fn new(start: *const T) -> Self {
        Self { bias: Self::position(start).wrapping_neg(), entry: PhantomData }
    }

    #[inline(always)]
    fn position(place: *const T) -> u16 {
        (place.addr() / size_of::<T>()) as u16
    }

    #[inline(always)]
    pub(super) fn at(&self, place: *const T) -> u16 {
        self.bias.wrapping_add(Self::position(place))
    }

    /// Notes that the place has gone from the ring's end to its start.
    #[inline(always)]
    pub(super) fn wrap(&mut self, start: *const T, end: *const T) {
        self.bias = self.at(end).wrapping_sub(Self::position(start));
    }
}
