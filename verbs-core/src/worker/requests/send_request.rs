//! A send queue's work request, as a back end reads it.

use crate::qp::{Destination, Sge};
use crate::worker::opcode::Opcode;
use crate::worker::page_list::SidePart;

/// What a direct path keeps with a peer, in a format of its own.
pub type PeerWords = [u64; 8];

/// Where a request on an unconnected transport goes.
#[derive(Debug)]
#[repr(C)]
pub struct PeerAddress {
    /// The address handle, QP number and key.
    pub destination: Destination,
    /// What [`DataPath::address`](crate::worker::DataPath::address) made of the destination.
    pub words: PeerWords,
}

impl PeerAddress {
    /// That of a request on a connected transport.
    pub(super) const NONE: Self = Self { words: [0; 8], destination: Destination::NONE };
}

/// The local side of a request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// One SGE that is not empty.
    One(Sge),
    /// One SGE of no bytes, with a real lkey.
    Empty(Sge),
    /// Bytes for the WQE itself to carry. There is at least one.
    Inline(&'a [u8]),
    /// Any number of SGEs, none of them empty.
    List(&'a [Sge]),
}

/// One send, write, read or atomic. It has been checked against its queue pair's operations and
/// limits, and its place in the queue is counted. A field that its opcode lacks holds leftovers.
///
/// For all common requests the opcode, the variant of the payload and the fence are constants of the
/// type, so a back end's one function that matches on them is compiled once for each case.
pub trait SendRequest {
    /// What its completion must carry.
    fn wr_id(&self) -> u64;
    /// What it does.
    fn opcode(&self) -> Opcode;
    /// Its local side.
    fn payload(&self) -> Payload<'_>;
    /// The remote address and rkey.
    fn remote(&self) -> (u64, u32);
    /// The immediate value, in host byte order.
    fn imm(&self) -> u32;
    /// What an atomic compares with or adds, and what it swaps in.
    fn operands(&self) -> [u64; 2];
    /// Whether it waits for earlier reads and atomics.
    fn is_fenced(&self) -> bool;
    /// Whether it must have a completion. On a queue that does not complete in order, all must.
    fn is_signalled(&self) -> bool;
    /// The peer that it names, or else its queue pair's. A connected transport has no such thing.
    fn peer(&self) -> &PeerAddress;
}

/// A cursor over one or more requests that are alike in their opcode, payload variant, fence and signal.
pub trait SendRun: SendRequest {
    /// Moves to the next request, and returns whether there is one.
    ///
    /// # Safety
    /// Once this has returned false, the cursor is not used again.
    unsafe fn advance(&mut self) -> bool;

    /// For pages, the local and the remote side of those that are left, this one included. They differ
    /// only in these two addresses.
    fn pages_left(&self) -> Option<[SidePart<'_>; 2]> {
        None
    }
}
