//! Peers: the destinations of requests on UD, SRD and DC.

use std::collections::HashMap;

use super::Worker;
use super::event::Sender;
use super::id::{IdMap, PeerId, QpId, unknown};
use crate::device::Gid;
use crate::endpoint::Endpoint;
use crate::error::{ErrorExt, ErrorKind, Result};

/// A QP number, at a GID or else at a LID.
type Address = (u32, Result<Gid, u16>);

/// Where a worker's peers are, so that a reply finds the one that it has.
#[derive(Default)]
pub(super) struct Addresses {
    by_address: HashMap<Address, PeerId>,
    by_id: IdMap<PeerId, Address>,
}

impl Worker {
    /// Adds a peer that requests can name with [`Op::to`](crate::Op::to). The path to it follows
    /// the spec of `qp`; the worker's other queue pairs of that transport and port can use it too.
    pub fn add_peer(&mut self, qp: QpId, endpoint: &Endpoint) -> Result<PeerId> {
        let (id, address) = self.new_peer(qp, endpoint)?;
        self.peers.by_address.insert(address, id);
        self.peers.by_id.insert(id, address);
        Ok(id)
    }

    /// The peer that a datagram came from, which is added if it is not known. An added peer is
    /// taken to have the Q_Key of the queue pair that received the datagram.
    pub fn reply_to(&mut self, sender: &Sender) -> Result<PeerId> {
        let gid = match sender.gid {
            None if self.context().quirks().names_senders_by_ah => {
                Some(self.gid_of_ah(sender.lid)?)
            }
            gid => gid,
        };
        if let Some(&known) = self.peers.by_address.get(&(sender.qp_num, gid.ok_or(sender.lid))) {
            return Ok(known);
        }
        let spec = &self.qp(sender.received_on)?.spec().0;
        let endpoint = Endpoint::new(spec.transport, sender.qp_num)
            .with_lid(sender.lid)
            .with_gid(gid.unwrap_or_default())
            .with_key(spec.qkey.into());
        self.add_peer(sender.received_on, &endpoint)
    }

    /// Removes a peer. Its outstanding requests go on, and its address handle lasts as long.
    pub fn remove_peer(&mut self, peer: PeerId) -> Result<()> {
        let address = self.peers.by_id.remove(&peer).ok_or_else(|| unknown("peer"))?;
        if self.peers.by_address.get(&address) == Some(&peer) {
            self.peers.by_address.remove(&address);
        }
        self.engine.remove_peer(peer.0);
        Ok(())
    }

    /// Sets where the requests of `qp` go that name no peer.
    pub(super) fn set_own_peer(&mut self, qp: QpId, endpoint: &Endpoint) -> Result<()> {
        if self.queue(qp.0, "QP")?.has_own_peer() {
            let cause = "the QP is connected already";
            return Err(self.context().error(ErrorKind::InvalidState, cause));
        }
        let (peer, _) = self.new_peer(qp, endpoint)?;
        self.engine.set_own_peer(qp.0, peer.0);
        // It needs no id, and lives as long as the queue pair.
        self.engine.remove_peer(peer.0);
        Ok(())
    }

    fn new_peer(&mut self, qp: QpId, endpoint: &Endpoint) -> Result<(PeerId, Address)> {
        let transport = self.qp(qp)?.caps().transport;
        if transport.is_connected() {
            let cause = format!("{transport} has one peer; use `connect`");
            return Err(self.context().error(ErrorKind::InvalidInput, cause));
        }
        let path = self.qp(qp)?.path_to(endpoint)?;
        let (id, ah_number) = self.engine.add_peer(qp.0, &path, (endpoint.qp_num, endpoint.key))?;
        let gid = path.grh.map(|route| route.dgid);
        if let Some((number, gid)) = ah_number.zip(gid) {
            self.context().address_numbers().insert(number, gid);
        }
        Ok((PeerId(id), (endpoint.qp_num, gid.ok_or(path.dlid))))
    }

    /// EFA names a sender by the number of the address handle that this side has for it.
    fn gid_of_ah(&self, number: u16) -> Result<Gid> {
        self.context().address_numbers().get(&number).copied().ok_or_else(|| {
            self.context()
                .error(ErrorKind::NoDestination, "the completion does not give the sender's GID")
                .with_remedy("use an EfaCq with source GIDs")
        })
    }
}
