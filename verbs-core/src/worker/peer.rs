//! Peers: the destinations of requests on UD, SRD and DC.

use super::Worker;
use super::addresses::{Address, Lookup, Origin};
use super::event::Sender;
use super::id::{PeerId, QpId, unknown};
use crate::device::{Gid, LinkLayer};
use crate::endpoint::Endpoint;
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::qp::PeerName;

impl Worker {
    /// Adds a peer that requests can name with [`Op::to`](crate::Op::to). The path to it follows
    /// the spec of `qp`; the worker's other queue pairs of that transport and port can use it too.
    ///
    /// A peer keeps its path, as a connection does. Add it again after its LID has changed, or the local
    /// address has left its slot. [`Ud`](crate::Ud) has an example.
    ///
    /// # Errors
    /// `InvalidInput` on RC and UC, and for an endpoint of another transport. `Unreachable` if there is
    /// no way to it, and `UnknownId`.
    #[doc(alias = "ibv_create_ah")]
    pub fn add_peer(&mut self, qp: QpId, endpoint: &Endpoint) -> Result<PeerId> {
        let (id, origin, _) = self.new_peer(qp, endpoint)?;
        self.peers.insert(id, origin);
        Ok(id)
    }

    /// The peer that a datagram came from, which is added if it is not known. An added peer is taken to
    /// have the Q_Key of the queue pair that received the datagram.
    ///
    /// A known peer is added anew, under another id, if it has a new LID or the local GID has moved.
    /// The earlier id stays until it is removed.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, b, .. } = pair_on("mlx5", Ud::new());
    /// # worker.recv(b, pd.alloc_buf(64)?, 1)?;
    /// # worker.post(a, Op::send_inline(b"ping"), 2)?;
    /// # let received = std::iter::repeat_with(|| next_done(&mut worker)).find(|done| done.tag() == 1).unwrap();
    /// if let Some(sender) = received.sender() {
    ///     let client = worker.reply_to(&sender)?;
    ///     worker.post(b, Op::send_inline(b"pong").to(client), 0)?;
    /// }
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `NoDestination` for a peer that is not known, if the queue pair has a
    /// [random Q_Key](crate::QpSpec::random_qkey), or on EFA if the CQ gives no source GIDs. Otherwise
    /// those of [`add_peer`](Self::add_peer).
    #[doc(alias = "ibv_create_ah_from_wc")]
    pub fn reply_to(&mut self, sender: &Sender) -> Result<PeerId> {
        let gid = match sender.gid {
            None if self.context().quirks().names_senders_by_ah => {
                Some(self.gid_of_ah(sender.lid)?)
            }
            gid => gid,
        };
        let address = Address::new(self.qp(sender.received_on)?, sender.qp_num, sender.lid, gid);
        match self.peers.look_up(self.engine.context(), address)? {
            Lookup::Current(known) => return Ok(known),
            Lookup::Outdated(endpoint) => return self.add_peer(sender.received_on, &endpoint),
            Lookup::Unknown => {}
        }
        let spec = &self.qp(sender.received_on)?.spec().0;
        if spec.random_qkey {
            let cause = format!("the Q_Key of the sender, QP {:#x}, is not known", sender.qp_num);
            let error = self.context().error(ErrorKind::NoDestination, cause);
            return Err(error.with_remedy("with `random_qkey`, give its endpoint to `add_peer`"));
        }
        let endpoint = Endpoint::new(spec.transport, sender.qp_num)
            .with_lid(sender.lid)
            .with_gid(gid.unwrap_or_default())
            .with_key(spec.qkey.into());
        self.add_peer(sender.received_on, &endpoint)
    }

    /// Removes a peer. Its outstanding requests go on, and its address handle lasts as long.
    ///
    /// # Errors
    /// `UnknownId` if it has been removed already, or is another worker's.
    #[doc(alias = "ibv_destroy_ah")]
    pub fn remove_peer(&mut self, peer: PeerId) -> Result<()> {
        if !self.peers.remove(peer) {
            return Err(unknown("peer"));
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
        let (peer, _, name) = self.new_peer(qp, endpoint)?;
        self.name_peer(qp, Some(name.to_string()));
        self.engine.set_own_peer(qp.0, peer.0);
        // It needs no id, and lives as long as the queue pair.
        self.engine.remove_peer(peer.0);
        Ok(())
    }

    fn new_peer(&mut self, qp: QpId, endpoint: &Endpoint) -> Result<(PeerId, Origin, PeerName)> {
        let transport = self.qp(qp)?.caps().transport;
        if transport.is_connected() {
            let cause = format!("{transport} has one peer; use `connect`");
            return Err(self.context().error(ErrorKind::InvalidInput, cause));
        }
        let (route, path) = self.qp(qp)?.route_to(endpoint)?;
        let (id, ah_number) = self.engine.add_peer(qp.0, &path, (endpoint.qp_num, endpoint.key))?;
        let gid = path.grh.map(|route| route.dgid);
        if let Some((number, gid)) = ah_number.zip(gid) {
            self.context().address_numbers().insert(number, gid);
        }
        let address = Address::new(self.qp(qp)?, endpoint.qp_num, path.dlid, gid);
        let source = route.gid.filter(|_| route.port.link_layer == LinkLayer::ETHERNET);
        Ok((
            PeerId(id),
            Origin { address, endpoint: *endpoint, source },
            PeerName::new(&path, endpoint.qp_num),
        ))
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
