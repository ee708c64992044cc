//! What a work queue accepts: its operations, its sizes, and whether it takes requests now.

use super::opcode::Opcode;
use super::refusal::Why;
use crate::memory::Buf;
use crate::qp::{QpCaps, SendOps, Sge, Transport};
use crate::quirks::Quirks;
use crate::srq::SrqOptions;

/// The most SGEs in one request.
pub(super) const MAX_SGES: usize = 64;
/// The most inline bytes in one request, which is far more than any device takes.
pub(super) const MAX_INLINE: usize = 16 << 10;
/// The bytes of the global route header, for which every UD receive starts with room.
pub(super) const GRH_LEN: usize = 40;
/// The longest message that an mlx5 puts in a CQE.
pub(super) const LONGEST_IN_CQE: u32 = 64;
/// See [`Limits::signal_interval`].
pub(super) const LEAST_SIGNAL_INTERVAL: u32 = 32;

bitflags::bitflags! {
    /// What a request needs of its queue. One test covers state, operation and destination.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Needs: u32 {
        /// The bits of [`SendOps`].
        const OPS = 0xffff;
        const RECV = 1 << 16;
        const NAMED_PEER = 1 << 17;
        const OWN_PEER = 1 << 18;
        const FENCE = 1 << 19;
        const INLINE_WRITE = 1 << 20;
        /// An immediate value on a read or an atomic. No queue allows it.
        const STRAY_IMM = 1 << 21;
        /// A fence on a write, a read or an atomic.
        const RDMA_FENCE = 1 << 22;
    }
}

const _: () = assert!(SendOps::all().bits() <= Needs::OPS.bits() as u64);

impl Needs {
    #[inline]
    pub(super) fn of(ops: SendOps) -> Self {
        Self::from_bits_retain(ops.bits() as u32) & Self::OPS
    }

    pub(super) fn ops(self) -> SendOps {
        SendOps::from_bits_retain((self & Self::OPS).bits().into())
    }
}

/// The limits of one queue pair or SRQ. The default is a queue that takes nothing.
///
/// What every request reads comes first, so that it shares a cache line with its queue's receives.
#[derive(Clone, Debug)]
#[repr(C)]
pub(super) struct Limits {
    /// What it does not offer now.
    denied: Needs,
    /// By opcode, the length of the longest request that it takes now for its own peer, or 0. So one
    /// test covers the length too.
    longest: [u32; Opcode::ALL.len()],
    /// The least capacity of a buffer that is a whole receive as it is, and how many capacities from
    /// there on are. There are none while it takes no receives.
    simple_recv: (u32, u32),
    /// What it offers once it knows where to send.
    sends: Needs,
    is_stopped: bool,
    /// A read's sink [needs remote write](Quirks::reads_need_remote_write). Reads are then among what is
    /// denied, which keeps the check off the fast path, and [`Self::reconsider`] lets them through.
    checks_sinks: bool,

    /// `None` for an SRQ. The depths are those that were asked for, not the provider's rounding, so
    /// that they are predictable.
    pub(super) caps: Option<QpCaps>,
    pub(super) max_send_len: u32,
    pub(super) max_rdma_len: u32,
    pub(super) max_inline: u32,
    pub(super) recv_depth: u32,
    pub(super) recv_sge: u32,
    /// The shortest and the longest SGE of a receive.
    recv_sge_lengths: (u32, u32),
    /// Each receive starts with room for a GRH.
    pub(super) has_grh: bool,
    /// Its receives say who sent them, or which queue pair took them.
    pub(super) has_origin: bool,
    /// Its receives are those of a ring.
    pub(super) has_ring: bool,
    /// The provider may copy its messages with the CPU. For an SRQ: that is so for one of the queue pairs
    /// that it has ever had.
    pub(super) copies_messages: bool,
    /// It has had a receive into memory that the CPU cannot access.
    pub(super) has_device_memory: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            denied: Needs::all(),
            longest: Default::default(),
            simple_recv: (0, 0),
            sends: Needs::empty(),
            is_stopped: false,
            checks_sinks: false,
            caps: None,
            max_send_len: 0,
            max_rdma_len: 0,
            max_inline: 0,
            recv_depth: 0,
            recv_sge: 0,
            recv_sge_lengths: (0, 0),
            has_grh: false,
            has_origin: false,
            has_ring: false,
            copies_messages: false,
            has_device_memory: false,
        }
    }
}

impl Limits {
    /// Those of a queue pair that has `granted`, and sends nothing yet if it must be connected.
    pub(super) fn of_qp(granted: QpCaps, quirks: &Quirks) -> Self {
        let sges = |granted: u32| granted.min(MAX_SGES as u32);
        let caps = QpCaps {
            send_sge: sges(granted.send_sge),
            write_sge: sges(granted.write_sge),
            read_sge: sges(granted.read_sge),
            recv_sge: sges(granted.recv_sge),
            max_inline: granted.max_inline.min(MAX_INLINE as u32),
            ..granted
        };
        let mut sends = Needs::of(caps.ops) | Needs::OWN_PEER;
        sends.set(Needs::NAMED_PEER, !caps.transport.is_connected());
        sends.set(Needs::INLINE_WRITE, caps.inline_write);
        let has_reads = matches!(caps.transport, Transport::Rc | Transport::Dci);
        sends.set(Needs::FENCE, has_reads && quirks.has_fence);
        sends.set(Needs::RDMA_FENCE, !quirks.fences_only_sends);
        let has_grh = caps.transport == Transport::Ud;
        let mut limits = Self {
            caps: Some(caps),
            checks_sinks: quirks.reads_need_remote_write,
            sends: if caps.send_depth > 0 { sends } else { Needs::empty() },
            max_send_len: caps.max_send_len,
            max_rdma_len: caps.max_rdma_len,
            max_inline: caps.max_inline,
            has_origin: has_grh || caps.transport == Transport::Srd,
            ..Self::of_receives(caps.recv_depth, caps.recv_sge, has_grh, quirks)
        };
        if !caps.transport.is_connected() {
            limits.set_denied(limits.denied - (limits.sends - Needs::OWN_PEER));
        }
        limits
    }

    pub(super) fn of_srq(options: &SrqOptions, quirks: &Quirks) -> Self {
        let sge = options.sge.min(MAX_SGES as u32);
        Self { has_origin: true, ..Self::of_receives(options.depth, sge, options.for_ud, quirks) }
    }

    fn of_receives(recv_depth: u32, recv_sge: u32, has_grh: bool, quirks: &Quirks) -> Self {
        let takes_any = recv_depth > 0 && recv_sge > 0;
        let longest =
            if quirks.narrow_recv_descriptors { u16::MAX.into() } else { i32::MAX as u32 };
        Self {
            denied: if recv_depth > 0 { !Needs::RECV } else { Needs::all() },
            simple_recv: (1, if takes_any && !has_grh { longest } else { 0 }),
            recv_depth,
            recv_sge,
            recv_sge_lengths: quirks.recv_sge_lengths.clone().into_inner(),
            has_grh,
            ..Self::default()
        }
    }

    /// Makes receives of fewer than `least` bytes take the general path.
    pub(super) fn simple_recvs_from(&mut self, least: u32) {
        let (old_least, count) = self.simple_recv;
        self.simple_recv = (least, count.saturating_sub(least.saturating_sub(old_least)));
    }

    /// Lets it send to its own peer, with all of its operations but `lacking`.
    pub(super) fn connect(&mut self, lacking: SendOps) {
        self.caps.iter_mut().for_each(|caps| caps.ops -= lacking);
        self.sends -= Needs::of(lacking);
        let checked = if self.checks_sinks { SendOps::READ } else { SendOps::empty() };
        self.set_denied((self.denied - self.sends) | Needs::of(lacking | checked));
    }

    /// Makes it refuse the receives that are not its ring's.
    pub(super) fn give_to_ring(&mut self) {
        (self.has_ring, self.simple_recv) = (true, (0, 0));
        self.denied |= Needs::RECV;
    }

    /// Makes it refuse every request, for good.
    pub(super) fn stop(&mut self) {
        (self.sends, self.simple_recv) = (Needs::empty(), (0, 0));
        self.is_stopped = true;
        self.set_denied(Needs::all());
    }

    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    fn set_denied(&mut self, denied: Needs) {
        self.denied = denied;
        self.longest = Opcode::ALL.map(|opcode| {
            let is_denied = denied.intersects(Needs::of(opcode.send_op()) | Needs::OWN_PEER);
            if is_denied { 0 } else { self.max_len(opcode) }
        });
    }

    /// What it does not offer now.
    #[inline]
    pub(super) fn denied(&self) -> Needs {
        self.denied
    }

    /// Judges a request some of whose `needs` are denied. `is_remote_writable` says that of its local memory.
    #[cold]
    pub(super) fn reconsider(&self, needs: Needs, is_remote_writable: bool) -> Result<(), Why> {
        let read = Needs::of(SendOps::READ);
        if !self.checks_sinks || !(needs & self.sends).contains(read) {
            return Err(Why::Denied(needs));
        }
        match needs - read {
            _ if !is_remote_writable => Err(Why::SinkLacksRemoteWrite),
            others if others.intersects(self.denied) => Err(Why::Denied(others)),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn send_depth(&self) -> u32 {
        self.caps.map_or(0, |caps| caps.send_depth)
    }

    /// The most requests that one completion may stand for. A full queue then has several signalled
    /// ones, and is refilled before the device has run out of work.
    #[inline]
    pub(super) fn signal_interval(&self) -> u32 {
        (self.send_depth() / 4).max(LEAST_SIGNAL_INTERVAL)
    }

    #[inline]
    pub(super) fn max_len(&self, opcode: Opcode) -> u32 {
        match opcode {
            Opcode::Send | Opcode::SendImm => self.max_send_len,
            Opcode::Write | Opcode::WriteImm | Opcode::Read => self.max_rdma_len,
            Opcode::CompareSwap | Opcode::FetchAdd => self.max_rdma_len,
        }
    }

    #[inline]
    pub(super) fn max_sges(&self, opcode: Opcode) -> u32 {
        self.caps.map_or(0, |caps| match opcode {
            Opcode::Send | Opcode::SendImm => caps.send_sge,
            Opcode::Write | Opcode::WriteImm => caps.write_sge,
            Opcode::Read => caps.read_sge,
            Opcode::CompareSwap | Opcode::FetchAdd => 1,
        })
    }

    /// Whether it takes a request of that opcode and length for its own peer, and the length is not 0.
    #[inline]
    pub(super) fn takes(&self, opcode: Opcode, len: usize) -> bool {
        u32::try_from(len).is_ok_and(|len| len.wrapping_sub(1) < self.longest[opcode as usize])
    }

    /// Whether it takes a receive now whose only SGE is the whole of `buf`.
    #[inline]
    pub(super) fn takes_simple_recv(&self, buf: &Buf) -> bool {
        buf.whole().len().wrapping_sub(self.simple_recv.0) < self.simple_recv.1
    }

    /// The SGE that a receive's buffer becomes, if any.
    #[inline]
    pub(super) fn recv_sge_for(&self, buf: &Buf) -> Option<Sge> {
        let whole = buf.whole();
        (whole.len() >= self.recv_sge_lengths.0)
            .then(|| Sge::new(whole.address(), self.cut_recv_sge(buf.capacity()), whole.lkey()))
    }

    /// As much of `len` bytes as one SGE of a receive can have.
    #[inline]
    fn cut_recv_sge(&self, len: usize) -> u32 {
        len.min(self.recv_sge_lengths.1 as usize) as u32
    }

    /// Whether a receive must have an SGE, even an empty one.
    pub(super) fn needs_recv_sge(&self) -> bool {
        self.recv_sge_lengths.0 == 0
    }
}
