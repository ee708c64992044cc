//! The structures and numbers of the kernel and of the devices, under their names in the C headers.
//!
//! `tests/abi.rs` compiles this module too, and holds each declaration against its header. Items
//! marked `#[newer]` came after Linux 6.1 and rdma-core 44. A field whose name starts with an
//! underscore is space that the simulator passes over.

#![allow(non_camel_case_types, reason = "the names are those of the headers")]
#![allow(dead_code, reason = "a structure needs all its fields, and the test reads none")]

/// A structure of integers without padding, so that any bytes are one and all of its bytes are set.
///
/// # Safety
/// The type is as described.
pub(crate) unsafe trait Plain: Copy {
    /// What lies beyond the end of `bytes` reads as zero, which is how the kernel treats the shorter
    /// structures of older libraries.
    fn read(bytes: &[u8]) -> Self {
        let mut value = std::mem::MaybeUninit::<Self>::zeroed();
        // SAFETY: no more than the value's size is copied, and any bytes are a value.
        unsafe {
            let len = bytes.len().min(size_of::<Self>());
            bytes.as_ptr().copy_to_nonoverlapping(value.as_mut_ptr().cast(), len);
            value.assume_init()
        }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: there is no padding, so every byte is initialised.
        unsafe { std::slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>()) }
    }
}

// SAFETY: an array has no padding between its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// A big-endian number.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Be<T>(T);

// SAFETY: it is its number.
unsafe impl<T: Plain> Plain for Be<T> {}

macro_rules! integers {
    ($($type:ty)*) => {$(
        // SAFETY: it is an integer.
        unsafe impl Plain for $type {}

        impl Be<$type> {
            pub fn get(self) -> $type {
                <$type>::from_be(self.0)
            }
        }

        impl From<$type> for Be<$type> {
            fn from(number: $type) -> Self {
                Self(number.to_be())
            }
        }
    )*};
}

integers!(u8 u16 u32 u64 i32);

/// Something that a C compiler can confirm, given the header.
#[cfg(test)]
pub(crate) struct Claim {
    pub header: &'static str,
    pub is_newer: bool,
    pub fact: Fact,
}

#[cfg(test)]
pub(crate) enum Fact {
    /// A structure's name, and a field's name, offset and size.
    Field(&'static str, &'static str, usize, usize),
    Constant(&'static str, u64),
}

#[cfg(test)]
inventory::collect!(Claim);

macro_rules! claim {
    ($header:literal, [$($newer:ident)*], $fact:expr) => {
        #[cfg(test)]
        inventory::submit!($crate::abi::Claim {
            header: $header,
            is_newer: !stringify!($($newer)*).is_empty(),
            fact: { use $crate::abi::Fact::*; $fact },
        });
    };
}

/// Declares a [`Plain`] structure, whose default is all zeroes.
macro_rules! plain {
    ($(#[$doc:meta])* struct $name:ident { $($(#[$about:meta])* $field:ident: $type:ty),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub(crate) struct $name { $($(#[$about])* pub $field: $type),* }

        const _: () = assert!(size_of::<$name>() == 0 $(+ size_of::<$type>())*, "it has padding");
        // SAFETY: its fields are plain, and the assertion rules out padding.
        unsafe impl $crate::abi::Plain for $name where $($type: $crate::abi::Plain),* {}

        impl Default for $name {
            fn default() -> Self {
                $crate::abi::Plain::read(&[])
            }
        }
    };
}

/// Declares the structures of a header. A field that is in a union gives its path in C after `as`.
macro_rules! structs {
    (in $header:literal; $($(#[$newer:ident])? struct $name:ident $fields:tt)*) => {
        $(structs!(@one $header, [$($newer)?], $name $fields);)*
    };
    (@one $header:literal, $whole:tt, $name:ident {
        $($(#[$newer:ident])? $field:ident $(as $path:literal)?: $type:ty),* $(,)?
    }) => {
        plain!(struct $name { $($field: $type),* });
        $(structs!(@field $header, $whole, [$($newer)?], $name, $field, $type, [$($path)?]);)*
    };
    (@field $header:literal, [$($whole:ident)?], [$($newer:ident)?], $name:ident, $field:ident,
        $type:ty, [$($path:literal)?]) => {
        claim!($header, [$($whole)? $($newer)?], Field(
            stringify!($name),
            [$($path,)? stringify!($field)][0],
            std::mem::offset_of!($name, $field),
            size_of::<$type>(),
        ));
    };
}

/// Declares the numbers of a header, in groups of one type.
macro_rules! constants {
    (in $header:literal; $($type:ty { $($(#[$newer:ident])? $name:ident = $value:expr),* $(,)? })*) => {
        $($(
            pub(crate) const $name: $type = $value;
            claim!($header, [$($newer)?], Constant(stringify!($name), $name as u64));
        )*)*
    };
}

#[allow(unused_imports, reason = "the test has no use for it")]
pub(crate) use plain;

pub(crate) mod cm;
pub(crate) mod efa;
pub(crate) mod hbl;
pub(crate) mod ioctl;
pub(crate) mod mlx5;
pub(crate) mod mlx5_ifc;
pub(crate) mod verbs;
