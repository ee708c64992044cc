//! The memory barriers between the CPU and a device. Each also stops the compiler from moving memory
//! accesses across it.
//!
//! Rust's fences order only among CPUs. On aarch64 those are the inner shareable domain, and a device
//! is in the outer one.
//!
//! [`acquire`] and [`release`] are for ordinary memory that a device reads or writes. The others are
//! for the direct paths, and so only for x86-64: libmlx5 and libefa have the same in the same places.

#[cfg(not(target_arch = "aarch64"))]
use std::sync::atomic::{Ordering, fence};

#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
macro_rules! barrier {
    ($instruction:literal) => {
        // SAFETY: a barrier changes no register and no memory.
        unsafe { std::arch::asm!($instruction, options(nostack, preserves_flags)) }
    };
}

/// Keeps later loads and stores behind earlier loads. So whoever has loaded a flag or a count sees the
/// data that the device wrote before it.
#[inline(always)]
pub fn acquire() {
    #[cfg(target_arch = "aarch64")]
    barrier!("dmb oshld");
    // x86-64 keeps that order by itself, so this only restrains the compiler.
    #[cfg(target_arch = "x86_64")]
    fence(Ordering::Acquire);
    #[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
    fence(Ordering::SeqCst);
}

/// Keeps earlier loads and stores ahead of later stores. So a device that sees a flag also sees the
/// data that was stored before it, and cannot overwrite what was loaded before it.
#[inline(always)]
pub fn release() {
    // `dmb oshst` would leave the loads out.
    #[cfg(target_arch = "aarch64")]
    barrier!("dmb osh");
    // x86-64 keeps that order by itself, so this only restrains the compiler.
    #[cfg(target_arch = "x86_64")]
    fence(Ordering::Release);
    #[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
    fence(Ordering::SeqCst);
}

/// Lets the device see earlier stores to ordinary memory before later ones: a WQE, and the data that
/// it points to, before the doorbell that announces it. The CPU keeps that order by itself.
#[cfg(target_arch = "x86_64")]
#[doc(alias = "udma_to_device_barrier")]
#[inline(always)]
pub fn to_device() {
    barrier!("");
}

/// Holds later loads back until earlier ones are done: a CQE's fields, and the data that it reports,
/// until its owner or phase bit has been read.
#[cfg(target_arch = "x86_64")]
#[doc(alias = "udma_from_device_barrier")]
#[inline(always)]
pub fn from_device() {
    barrier!("lfence");
}

/// Orders stores to write-combining memory, such as EFA's send ring, against all other stores. Before
/// the entries it keeps them behind their payloads and the last doorbell. After them it sends them to
/// the device ahead of their own doorbell.
#[cfg(target_arch = "x86_64")]
#[doc(alias = "mmio_wc_start", alias = "mmio_flush_writes")]
#[inline(always)]
pub fn write_combining() {
    barrier!("sfence");
}

/// Runs `write`, which stores to a write-combining register.
///
/// The first fence puts the doorbell record ahead of the write, since the device may read the record
/// as soon as it sees that. The second sends the write now. Otherwise it could wait in the CPU's
/// buffer, merge with the next doorbell, or be overtaken by one after the worker has changed CPUs.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn around_register_write(write: impl FnOnce()) {
    write_combining();
    write();
    write_combining();
}
