//! Peers: the destinations of requests on UD, SRD and DC.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::Worker;
use super::event::Sender;
use super::id::{PeerId, QpId, Table, unknown};
use super::lane::needs;
use crate::ah::Ah;
use crate::device::Gid;
use crate::domain::ProtectionDomain;
use crate::endpoint::Endpoint;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::memory::tally::Tally;
use crate::qp::Destination;
use crate::quirks::Family;

/// A QP number, at a GID or else at a LID.
type Address = (u32, Result<Gid, u16>);

struct Peer {
    tally: Tally,
    destination: Destination,
    address: Address,
    /// `None` only while it is dropped.
    ah: Option<Ah>,
    failure: FirstFailure,
}

/// The first address handle that could not be destroyed. A peer goes with its last request, when
/// there is nobody to tell.
type FirstFailure = Arc<OnceLock<Error>>;

impl Drop for Peer {
    fn drop(&mut self) {
        // Requests that outlive their worker's hold are on a queue that could not be destroyed.
        if !self.tally.is_zero() {
            std::mem::forget(self.ah.take());
        } else if let Some(Err(error)) = self.ah.take().map(Ah::close) {
            self.failure.get_or_init(|| error);
        }
    }
}

#[derive(Default)]
pub(super) struct Peers {
    table: Table<Option<Arc<Peer>>>,
    by_address: HashMap<Address, PeerId>,
    failure: FirstFailure,
}

impl Peers {
    /// Destroys the address handles, and reports the first that ever failed.
    pub(super) fn close(self) -> Result<()> {
        drop(self.table);
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    #[inline]
    pub(super) fn get(&self, id: PeerId) -> Option<(Destination, &Tally)> {
        self.table.get(id.0)?.as_deref().map(|peer| (peer.destination, &peer.tally))
    }
}

impl Worker {
    /// Adds a peer that requests can name with [`Op::to`](crate::Op::to). The path to it follows
    /// the spec of `qp`; the worker's other queue pairs of that transport and port can use it too.
    pub fn add_peer(&mut self, qp: QpId, endpoint: &Endpoint) -> Result<PeerId> {
        let peer = self.new_peer(qp, endpoint)?;
        let address = peer.address;
        let id = PeerId(self.peers.table.insert(Some(peer))?);
        self.peers.by_address.insert(address, id);
        Ok(id)
    }

    /// The peer that a datagram came from, which is added if it is not known. An added peer is
    /// taken to have the Q_Key of the queue pair that received the datagram.
    pub fn reply_to(&mut self, sender: &Sender) -> Result<PeerId> {
        let gid = match sender.gid {
            None if self.context().family() == Family::Efa => Some(self.efa_gid(sender.lid)?),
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
        let removed = self.peers.table.remove(peer.0).flatten().ok_or_else(|| unknown("peer"))?;
        if self.peers.by_address.get(&removed.address) == Some(&peer) {
            self.peers.by_address.remove(&removed.address);
        }
        self.ledger.keeper.adopt(&removed.tally, Arc::clone(&removed) as _);
        Ok(())
    }

    /// Sets where the requests of `qp` go that name no peer.
    pub(super) fn set_own_peer(&mut self, qp: QpId, endpoint: &Endpoint) -> Result<()> {
        if !self.lane(qp.0, "QP")?.own_peer.ah.is_null() {
            return Err(self
                .context()
                .error(ErrorKind::InvalidState, "the QP is connected already"));
        }
        let peer = self.new_peer(qp, endpoint)?;
        if let Some(lane) = self.ledger.lanes.get_mut(qp.0) {
            // One pin for the queue pair's whole life stands for all those requests.
            lane.details.own_peer_pin = Some(peer.tally.pin());
            lane.own_peer = peer.destination;
            lane.allow_sends(needs::OWN_PEER);
            self.ledger.keeper.adopt(&peer.tally, Arc::clone(&peer) as _);
        }
        Ok(())
    }

    fn new_peer(&self, qp: QpId, endpoint: &Endpoint) -> Result<Arc<Peer>> {
        let qp = self.qp(qp)?;
        let transport = qp.caps().transport;
        if transport.is_connected() {
            let cause = format!("{transport} has one peer; use `connect`");
            return Err(self.context().error(ErrorKind::InvalidInput, cause));
        }
        let path = qp.path_to(endpoint)?;
        let ah = self.pd.create_ah(&path)?;
        let gid = path.grh.map(|route| route.dgid);
        let number = qp.spec().0.vendor.as_ref().and_then(|vendor| vendor.address_number(&ah));
        let number = number.or_else(|| self.cq.vendor.address_number?(&ah));
        if let Some((number, gid)) = number.zip(gid) {
            self.context().address_numbers().insert(number, gid);
        }
        let (qp_num, key) = (endpoint.qp_num, endpoint.key);
        Ok(Arc::new(Peer {
            tally: Tally::default(),
            destination: Destination { ah: ah.as_raw().cast(), qp_num, key },
            address: (qp_num, gid.ok_or(path.dlid)),
            ah: Some(ah),
            failure: Arc::clone(&self.peers.failure),
        }))
    }

    /// EFA names a sender by the number of the address handle that this side has for it.
    fn efa_gid(&self, number: u16) -> Result<Gid> {
        self.context().address_numbers().get(&number).copied().ok_or_else(|| {
            self.context()
                .error(ErrorKind::NoDestination, "the completion does not give the sender's GID")
                .with_remedy("use an EfaCq with source GIDs")
        })
    }
}
