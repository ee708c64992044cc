//! The fields of a command.

use std::ops::Range;

/// A big-endian field of a command or of its answer, in the terms of `mlx5_ifc.h`: by its first bit,
/// and its number of bits.
///
/// ```
/// use rdma_verbs::mlx5::devx::Field;
///
/// const QPC: usize = 0xc0;
/// const PD: Field = Field::new(QPC + 0x28, 24);
///
/// let mut command = [0; 272];
/// PD.set(&mut command, 0x12_3456);
/// assert_eq!((PD.get(&command), &command[29..32]), (0x12_3456, &[0x12, 0x34, 0x56][..]));
/// ```
#[doc(alias = "DEVX_GET", alias = "DEVX_SET")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    offset: usize,
    width: u32,
}

impl Field {
    /// The opcode of every command.
    pub const OPCODE: Self = Self::new(0, 16);
    /// The modifier of every command.
    pub const OP_MOD: Self = Self::new(0x30, 16);

    /// The `width` bits from bit `offset`, where bit 0 is the top one of the first byte.
    ///
    /// # Panics
    /// Unless `width` is 1 to 64.
    pub const fn new(offset: usize, width: u32) -> Self {
        assert!(width >= 1 && width <= 64, "a field has 1 to 64 bits");
        Self { offset, width }
    }

    /// The field's value in `bytes`.
    ///
    /// # Panics
    /// If `bytes` ends before the field does.
    #[track_caller]
    pub fn get(self, bytes: &[u8]) -> u64 {
        let (range, shift) = self.place();
        (number(&bytes[range]) >> shift & self.mask()) as u64
    }

    /// Gives the field a value, and leaves the other bits as they are.
    ///
    /// # Panics
    /// If `bytes` ends before the field does, or the value has more bits than the field.
    #[track_caller]
    pub fn set(self, bytes: &mut [u8], value: u64) {
        assert!(u128::from(value) <= self.mask(), "{value:#x} does not fit {} bits", self.width);
        let (range, shift) = self.place();
        let bytes = &mut bytes[range];
        let changed = number(bytes) & !(self.mask() << shift) | u128::from(value) << shift;
        bytes.copy_from_slice(&changed.to_be_bytes()[16 - bytes.len()..]);
    }

    /// The bytes that it touches, and how many bits of the last one follow it.
    fn place(self) -> (Range<usize>, usize) {
        let end = self.offset.saturating_add(self.width as usize);
        (self.offset / 8..end.div_ceil(8), end.wrapping_neg() % 8)
    }

    fn mask(self) -> u128 {
        (1 << self.width) - 1
    }
}

fn number(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_has_exactly_its_own_bits() {
        for (offset, width) in (0..16).flat_map(|at| [1, 3, 8, 24, 64].map(|width| (at, width))) {
            let (field, mut bytes) = (Field::new(offset, width), [0xff; 16]);
            field.set(&mut bytes, 0);
            let ones = u128::MAX << (128 - width) >> offset;
            assert_eq!(u128::from_be_bytes(bytes), !ones);
            field.set(&mut bytes, 1);
            assert_eq!(field.get(&bytes), 1);
        }
    }

    #[test]
    #[should_panic(expected = "0x11 does not fit 4 bits")]
    fn a_value_is_never_cut() {
        Field::new(4, 4).set(&mut [0], 17);
    }
}
