//! The memory barriers between the CPU and the device, on x86-64. libmlx5 has the same ones in the
//! same places. Each also stops the compiler from moving memory accesses across it.

use std::arch::asm;

/// Lets the device see earlier stores to ordinary memory before later ones: a WQE, and the data that
/// it points to, before the doorbell record that announces it. The CPU keeps that order by itself.
#[doc(alias = "udma_to_device_barrier")]
#[inline(always)]
pub(super) fn to_device() {
    // SAFETY: there is no instruction.
    unsafe { asm!("", options(nostack, preserves_flags)) }
}

/// Holds later loads back until earlier ones are done: a CQE's fields, and the data that it reports,
/// until its owner bit has been read.
#[doc(alias = "udma_from_device_barrier")]
#[inline(always)]
pub(super) fn from_device() {
    // SAFETY: a fence changes no register and no memory.
    unsafe { asm!("lfence", options(nostack, preserves_flags)) }
}

/// Runs `write`, which stores to a device register. Those are write-combining, and so keep no order.
///
/// The first fence puts the doorbell record ahead of the write, since the device may read the record
/// as soon as it sees that. The second sends the write now. Otherwise it could wait in the CPU's
/// buffer, merge with the next doorbell, or be overtaken by one after the worker has changed CPUs.
#[doc(alias = "mmio_wc_start", alias = "mmio_flush_writes")]
#[inline(always)]
pub(super) fn around_register_write(write: impl FnOnce()) {
    // SAFETY: a fence changes no register and no memory.
    let fence = || unsafe { asm!("sfence", options(nostack, preserves_flags)) };
    fence();
    write();
    fence();
}
