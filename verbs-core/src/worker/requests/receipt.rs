//! A receive that the device is done with, while what its completion said is written down.

use crate::device::Gid;
use crate::memory::Region;
use crate::worker::id::Id;
use crate::worker::limits::GRH_LEN;
use crate::worker::recv_marker::RecvMarker;

/// Either a request, which becomes a [`Done`](crate::Done), or a ring's receive, which becomes a
/// [`Message`](crate::Message). No call can make either reach past its buffers.
pub(in crate::worker) trait Receipt {
    /// Whether any of the next three holds, or it may start with a marker.
    fn has_origin(&self) -> bool;
    /// Whether it was posted to an SRQ, so that its completion must say which queue pair took it.
    fn is_of_srq(&self) -> bool;
    /// Whether it started with room for a GRH.
    fn has_grh(&self) -> bool;
    /// Whether a datagram's sender is to be read.
    fn wants_sender(&self) -> bool;

    fn set_owner(&mut self, owner: Id);
    fn set_len(&mut self, len: u32);
    fn set_imm(&mut self, imm: u32);
    /// Notes that a write with an immediate value used it up.
    fn set_written(&mut self);
    fn set_sender(&mut self, source: (u32, u16));
    fn set_sender_gid(&mut self, sgid: Gid);

    /// Notes that the device has put `len` bytes in its buffers. False if they have fewer.
    fn fill_to(&mut self, len: u32) -> bool;
    /// Copies a message that came in the CQE to its buffers. False if that does not fit.
    fn fill_with(&mut self, payload: &[u8]) -> bool;

    /// As [`RecvMarker::shows_write`].
    fn shows_write(&mut self, marker: RecvMarker, wr_id: u64, len: u32) -> bool;
    /// What the device put in its room for a GRH. `grhs` has that room for each slot.
    fn grh(&mut self, grhs: Option<&Region>) -> Option<[u8; GRH_LEN]>;
}
