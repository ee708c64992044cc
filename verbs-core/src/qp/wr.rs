//! Work requests of the raw tier. Building one is safe; posting it is not.

use std::fmt;
use std::marker::PhantomData;

use super::Destination;
use crate::ah::Ah;
use crate::memory::RemoteKey;
use crate::sys;

/// A scatter/gather entry (SGE): the address, length and lkey of a range of registered memory.
#[doc(alias = "ibv_sge")]
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Sge(sys::ibv_sge);

impl Sge {
    /// An SGE by its numbers. [`Buf::sge`](crate::Buf::sge) and
    /// [`RegionSlice::sge`](crate::RegionSlice::sge) fill them in for you.
    #[inline]
    pub const fn new(address: u64, len: u32, lkey: u32) -> Self {
        Self(sys::ibv_sge { addr: address, length: len, lkey })
    }

    /// Unregistered bytes, for a request with [`SendFlags::INLINE`]. Beyond 4 GiB the length
    /// saturates, so the request is refused, not cut.
    #[inline]
    pub fn inline(bytes: &[u8]) -> Self {
        let len = bytes.len().try_into().unwrap_or(u32::MAX);
        Self::new(bytes.as_ptr().expose_provenance() as u64, len, 0)
    }

    /// The address of the first byte.
    #[inline]
    pub const fn address(&self) -> u64 {
        self.0.addr
    }

    /// The size in bytes.
    #[inline]
    pub const fn len(&self) -> u32 {
        self.0.length
    }

    /// Whether the size is 0.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.0.length == 0
    }

    /// The local key.
    #[inline]
    pub const fn lkey(&self) -> u32 {
        self.0.lkey
    }
}

impl fmt::Debug for Sge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sge({} bytes at {:#x}, key {:#x})", self.len(), self.address(), self.lkey())
    }
}

bitflags::bitflags! {
    /// The operations of a send queue.
    #[doc(alias = "ibv_qp_create_send_ops_flags")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct SendOps: u64 {
        /// RDMA write.
        const WRITE = sys::IBV_QP_EX_WITH_RDMA_WRITE as u64;
        /// RDMA write with an immediate value.
        const WRITE_WITH_IMM = sys::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM as u64;
        /// Send.
        const SEND = sys::IBV_QP_EX_WITH_SEND as u64;
        /// Send with an immediate value.
        const SEND_WITH_IMM = sys::IBV_QP_EX_WITH_SEND_WITH_IMM as u64;
        /// RDMA read.
        const READ = sys::IBV_QP_EX_WITH_RDMA_READ as u64;
        /// Atomic compare-and-swap.
        const COMPARE_SWAP = sys::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP as u64;
        /// Atomic fetch-and-add.
        const FETCH_ADD = sys::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD as u64;
    }

    /// How a request is carried out.
    #[doc(alias = "ibv_send_flags")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct SendFlags: u32 {
        /// It starts only when earlier reads and atomics have finished.
        const FENCE = sys::IBV_SEND_FENCE;
        /// It gets a completion even if it succeeds. EFA requires this.
        const SIGNALED = sys::IBV_SEND_SIGNALED;
        /// It wakes a receiver that is armed for solicited events only.
        const SOLICITED = sys::IBV_SEND_SOLICITED;
        /// The CPU copies its data while posting, so the data needs no key and is free at once.
        const INLINE = sys::IBV_SEND_INLINE;
    }
}

crate::__display_flags!(SendOps, SendFlags);

/// A request for a send queue, for [`Qp::post_send`](crate::Qp::post_send) or
/// [`Batch::push`](super::Batch::push). It is signalled unless its flags are replaced.
#[doc(alias = "ibv_send_wr")]
#[derive(Clone, Copy)]
#[repr(C)]
#[must_use]
pub struct SendWr<'a> {
    pub(super) raw: sys::ibv_send_wr,
    /// The C struct has room for a destination or a remote address, and SRD and DC need both.
    pub(super) to: Destination,
    borrows: PhantomData<(&'a [Sge], &'a Ah)>,
}

// SAFETY: the pointers stand for the shared borrows of `borrows`, and `next` is set anew by a post.
unsafe impl Send for SendWr<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for SendWr<'_> {}

impl<'a> SendWr<'a> {
    #[inline(always)]
    pub(crate) fn new(opcode: u32, wr_id: u64, local: &'a [Sge]) -> Self {
        let raw = sys::ibv_send_wr {
            wr_id,
            sg_list: local.as_ptr().cast_mut().cast(),
            num_sge: count(local),
            opcode,
            send_flags: sys::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        Self { raw, to: Destination::NONE, borrows: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn rdma(mut self, address: u64, key: RemoteKey) -> Self {
        self.raw.wr.rdma.remote_addr = address;
        self.raw.wr.rdma.rkey = key.raw();
        self
    }

    #[inline(always)]
    pub(crate) fn atomic(mut self, address: u64, key: RemoteKey, first: u64, swap: u64) -> Self {
        self.raw.wr.atomic.remote_addr = address;
        self.raw.wr.atomic.rkey = key.raw();
        self.raw.wr.atomic.compare_add = first;
        self.raw.wr.atomic.swap = swap;
        self
    }

    /// Sends `local` to the peer's next receive.
    #[inline(always)]
    pub fn send(wr_id: u64, local: &'a [Sge]) -> Self {
        Self::new(sys::IBV_WR_SEND, wr_id, local)
    }

    /// Writes `local` to the peer's memory at `address`.
    #[inline(always)]
    pub fn write(wr_id: u64, local: &'a [Sge], address: u64, key: RemoteKey) -> Self {
        Self::new(sys::IBV_WR_RDMA_WRITE, wr_id, local).rdma(address, key)
    }

    /// Fills `local` from the peer's memory at `address`.
    #[inline(always)]
    pub fn read(wr_id: u64, local: &'a [Sge], address: u64, key: RemoteKey) -> Self {
        Self::new(sys::IBV_WR_RDMA_READ, wr_id, local).rdma(address, key)
    }

    /// Stores `swap` in the peer's word at `address` if it holds `compare`. The 8 bytes of `old`
    /// get what it held.
    #[inline(always)]
    pub fn compare_swap(
        wr_id: u64,
        old: &'a Sge,
        address: u64,
        key: RemoteKey,
        compare: u64,
        swap: u64,
    ) -> Self {
        Self::new(sys::IBV_WR_ATOMIC_CMP_AND_SWP, wr_id, std::slice::from_ref(old))
            .atomic(address, key, compare, swap)
    }

    /// Adds `amount` to the peer's word at `address`. The 8 bytes of `old` get what it held.
    #[inline(always)]
    pub fn fetch_add(wr_id: u64, old: &'a Sge, address: u64, key: RemoteKey, amount: u64) -> Self {
        Self::new(sys::IBV_WR_ATOMIC_FETCH_AND_ADD, wr_id, std::slice::from_ref(old))
            .atomic(address, key, amount, 0)
    }

    /// Adds an immediate value, in host byte order, to a send or a write. Reads and atomics have
    /// none, and ignore it.
    #[inline(always)]
    pub fn with_imm(mut self, imm: u32) -> Self {
        self.raw.opcode = match self.raw.opcode {
            sys::IBV_WR_SEND => sys::IBV_WR_SEND_WITH_IMM,
            sys::IBV_WR_RDMA_WRITE => sys::IBV_WR_RDMA_WRITE_WITH_IMM,
            other => other,
        };
        self.raw.__bindgen_anon_1.imm_data = imm.to_be();
        self
    }

    /// Replaces the flags, `SIGNALED` included.
    #[inline(always)]
    pub fn flags(mut self, flags: SendFlags) -> Self {
        self.raw.send_flags = flags.bits();
        self
    }

    /// Addresses a request on UD, SRD or DC. `key` is the Q_Key, or the DC target's access key.
    #[inline(always)]
    pub fn to(self, ah: &'a Ah, qp_num: u32, key: u64) -> Self {
        self.to_destination(Destination { ah: ah.as_raw().cast(), qp_num, key })
    }

    #[inline(always)]
    pub(crate) fn to_destination(mut self, to: Destination) -> Self {
        if self.is_send() {
            self.raw.wr.ud.ah = to.ah;
            self.raw.wr.ud.remote_qpn = to.qp_num;
            self.raw.wr.ud.remote_qkey = to.key as u32;
        }
        self.to = to;
        self
    }

    #[inline(always)]
    pub(super) fn is_send(&self) -> bool {
        matches!(self.raw.opcode, sys::IBV_WR_SEND | sys::IBV_WR_SEND_WITH_IMM)
    }

    #[inline(always)]
    pub(super) fn local(&self) -> &'a [Sge] {
        // SAFETY: these are the parts of a slice that is borrowed for `'a`.
        unsafe { std::slice::from_raw_parts(self.raw.sg_list.cast(), self.raw.num_sge as usize) }
    }
}

impl fmt::Debug for SendWr<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendWr")
            .field("wr_id", &self.raw.wr_id)
            .field("opcode", &self.raw.opcode)
            .field("local", &self.local())
            .finish_non_exhaustive()
    }
}

/// A request for a receive queue.
#[doc(alias = "ibv_recv_wr")]
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
#[must_use]
pub struct RecvWr<'a> {
    pub(super) raw: sys::ibv_recv_wr,
    borrows: PhantomData<&'a [Sge]>,
}

// SAFETY: the list stands for a shared borrow, and `next` is set anew by a post.
unsafe impl Send for RecvWr<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for RecvWr<'_> {}

impl<'a> RecvWr<'a> {
    /// Receives one message into `local`.
    #[inline(always)]
    pub fn new(wr_id: u64, local: &'a [Sge]) -> Self {
        let (sg_list, next) = (local.as_ptr().cast_mut().cast(), std::ptr::null_mut());
        let raw = sys::ibv_recv_wr { wr_id, next, sg_list, num_sge: count(local) };
        Self { raw, borrows: PhantomData }
    }

    #[inline]
    pub(super) fn local(&self) -> &'a [Sge] {
        // SAFETY: these are the parts of a slice that is borrowed for `'a`.
        unsafe { std::slice::from_raw_parts(self.raw.sg_list.cast(), self.sges()) }
    }

    pub(crate) fn sges(&self) -> usize {
        self.raw.num_sge as usize
    }
}

/// Saturates, so that an absurd list is refused by the provider, not cut.
#[inline(always)]
fn count(local: &[Sge]) -> i32 {
    local.len().min(i32::MAX as usize) as i32
}
