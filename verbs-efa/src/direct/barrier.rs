//! The memory barriers between the CPU and the device, on x86-64. libefa has the same ones in the
//! same places. Each also stops the compiler from moving memory accesses across it.

use std::arch::asm;

/// Lets the device see earlier stores to ordinary memory, such as receive descriptors, before a write
/// to a doorbell. The CPU keeps that order by itself.
#[doc(alias = "udma_to_device_barrier")]
#[inline(always)]
pub(super) fn to_device() {
    // SAFETY: there is no instruction.
    unsafe { asm!("", options(nostack, preserves_flags)) }
}

/// Holds later loads back until earlier ones are done: a completion's fields, and the data that it
/// reports, until its phase bit has been read.
#[doc(alias = "udma_from_device_barrier")]
#[inline(always)]
pub(super) fn from_device() {
    // SAFETY: a fence changes no register and no memory.
    unsafe { asm!("lfence", options(nostack, preserves_flags)) }
}

/// Orders stores to the send ring, which is write-combining, against all other stores. Before the
/// entries it keeps them behind their payloads and the last doorbell. After them it sends them to the
/// device ahead of their own doorbell.
#[doc(alias = "mmio_wc_start", alias = "mmio_flush_writes")]
#[inline(always)]
pub(super) fn write_combining() {
    // SAFETY: a fence changes no register and no memory.
    unsafe { asm!("sfence", options(nostack, preserves_flags)) }
}
