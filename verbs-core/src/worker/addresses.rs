//! Where a worker's peers are, so that a reply finds the one that it has.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::id::{IdMap, PeerId};
use crate::device::{Context, Gid, GidEntry, LinkLayer};
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::qp::Qp;

/// How long a look at a slot of the GID table stands. Each is a system call, too dear for every
/// reply, and the events that announce a change are the user's to read or to leave.
const TRUSTED_FOR: Duration = Duration::from_micros(100);

/// A peer as the completions of its datagrams name it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Address {
    local_port: u8,
    qp_num: u32,
    lid: Option<u16>,
    gid: Option<Gid>,
}

impl Address {
    /// Only InfiniBand has LIDs. They count even beside a GID, since a port's can change.
    pub(super) fn new(local: &Qp, qp_num: u32, lid: u16, gid: Option<Gid>) -> Self {
        let lid = (local.link_layer == LinkLayer::INFINIBAND).then_some(lid);
        Self { local_port: local.port, qp_num, lid, gid }
    }
}

/// What a peer's address handle was made from.
pub(super) struct Origin {
    pub(super) address: Address,
    pub(super) endpoint: Endpoint,
    /// The local GID, on RoCE, where slots move.
    pub(super) source: Option<GidEntry>,
}

/// What a worker has for an address.
pub(super) enum Lookup {
    Current(PeerId),
    /// The local GID of the peer with this endpoint has left its slot.
    Outdated(Endpoint),
    Unknown,
}

#[derive(Default)]
pub(super) struct Addresses {
    by_address: HashMap<Address, (PeerId, Origin)>,
    by_id: IdMap<PeerId, Address>,
    /// For each port and slot that was looked at: what it held, and when.
    slots: HashMap<(u8, u32), (Option<GidEntry>, Instant)>,
}

impl Addresses {
    pub(super) fn insert(&mut self, id: PeerId, origin: Origin) {
        if let Some(source) = &origin.source {
            // The peer was made from a later look.
            self.slots.remove(&(source.port, source.index));
        }
        self.by_id.insert(id, origin.address);
        self.by_address.insert(origin.address, (id, origin));
    }

    /// Whether there was such a peer.
    pub(super) fn remove(&mut self, id: PeerId) -> bool {
        let Some(address) = self.by_id.remove(&id) else { return false };
        if self.by_address.get(&address).is_some_and(|&(latest, _)| latest == id) {
            self.by_address.remove(&address);
        }
        true
    }

    pub(super) fn look_up(&mut self, context: &Context, address: Address) -> Result<Lookup> {
        let Some((id, origin)) = self.by_address.get(&address) else { return Ok(Lookup::Unknown) };
        let Some(source) = &origin.source else { return Ok(Lookup::Current(*id)) };
        let (slot, now) = ((source.port, source.index), Instant::now());
        let is_in_place = match self.slots.get(&slot) {
            Some((held, seen)) if now - *seen < TRUSTED_FOR => held.as_ref() == Some(source),
            _ => {
                let held = context.query_gid(source.port, source.index)?;
                self.slots.insert(slot, (held.clone(), now));
                held.as_ref() == Some(source)
            }
        };
        Ok(if is_in_place { Lookup::Current(*id) } else { Lookup::Outdated(origin.endpoint) })
    }
}
