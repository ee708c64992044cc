//! Connecting a queue pair in one call, with defaults that suit real fabrics.

use super::{Qp, QpAttr, QpState, Route, Transport};
use crate::ah::AhAttr;
use crate::device::{LinkLayer, PortAttr, PortState};
use crate::endpoint::Endpoint;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::handle::lock;
use crate::memory::Access;

impl Qp {
    /// What a peer needs to reach this queue pair.
    ///
    /// A connection then comes from the GID that this announces. So a side that has its peer's
    /// endpoint should [`connect`](Self::connect) first, which takes the GID that routes to the peer.
    ///
    /// # Errors
    /// `Unreachable` if the port is not active, or lacks the GID or the P_Key to use. `Unsupported` on
    /// iWARP, which connects only through the connection manager. `InvalidState` for a DC target that
    /// has not been [started](Self::start).
    pub fn endpoint(&self) -> Result<Endpoint> {
        if self.context().quirks().hides_qp_numbers {
            let cause = "peers know an hbl QP by a hardware number that only libhbl can tell";
            let error = self.context().error(ErrorKind::Unsupported, cause);
            return Err(error.with_remedy("use HblQp from the `hbl` feature"));
        }
        self.endpoint_as(self.qp_num())
    }

    pub(crate) fn endpoint_as(&self, qp_num: u32) -> Result<Endpoint> {
        self.require_endpoints()?;
        let mut held = lock(&self.route);
        if self.caps.transport == Transport::Dct && self.known_state() < QpState::RTR {
            let cause = "a DC target has no number before RTR";
            let error = self.context().error(ErrorKind::InvalidState, cause);
            return Err(error.with_remedy("call `start` first"));
        }
        let settled = self.caps.transport.is_connected() && self.known_state() >= QpState::RTR;
        let route = match &*held {
            Some(route) if settled => self.with_current_lid(route.clone()),
            _ => self.find_route(held.as_ref(), None, false)?,
        };
        self.require_active(&route.port)?;
        if !self.caps.transport.is_connected() {
            self.require_same_partition()?;
        }
        *held = Some(route.clone());
        let settings = &self.spec.0;
        let key = settings.vendor.as_ref().and_then(|vendor| vendor.key());
        Ok(Endpoint {
            transport: self.caps.transport,
            link_layer: route.port.link_layer,
            needs_grh: route.needs_grh,
            mtu: route.mtu,
            max_reads: route.max_reads_in,
            lid: route.port.lid,
            qp_num,
            psn: route.psn,
            key: key.unwrap_or(u64::from(settings.qkey) | settings.key_marks()),
            gid: route.gid.map(|entry| entry.gid).unwrap_or_default(),
            ece: self.ece_terms()?,
        })
    }

    /// Takes the queue pair out of RESET, if it is there, so that it takes receives. A connected
    /// transport stops in INIT; the others are then ready for use.
    ///
    /// # Errors
    /// `Unreachable` if the port lacks the GID or the P_Key to use, and those of
    /// [`modify`](Self::modify).
    pub fn start(&self) -> Result<()> {
        self.start_locked(&mut lock(&self.route))
    }

    /// Connects an RC or UC queue pair to `peer`, and takes it to RTS. The peer does the same with
    /// this side's [`endpoint`](Self::endpoint). What is sent before it has, RC retries.
    ///
    /// # Errors
    /// `InvalidState` if it has been connected before, `InvalidInput` if its transport has no
    /// connections, and `Unsupported` on iWARP. Otherwise those of [`path_to`](Self::path_to) and
    /// [`modify`](Self::modify).
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        self.connect_with(peer, |attr| self.modify(attr))
    }

    pub(crate) fn connect_with(
        &self,
        peer: &Endpoint,
        mut modify: impl FnMut(&QpAttr) -> Result<()>,
    ) -> Result<()> {
        let (context, settings, transport) = (self.context(), &self.spec.0, self.caps.transport);
        self.require_endpoints()?;
        if !transport.is_connected() {
            let cause =
                format!("{transport} has no connection; each request names its destination");
            return Err(context.error(ErrorKind::InvalidInput, cause));
        }
        let mut held = lock(&self.route);
        self.require_new()?;
        let (route, path) = self.resolve(held.as_ref(), peer)?;
        let moved_pkey = self.moved_pkey()?;
        self.start_locked(&mut held)?;

        let mut rtr = QpAttr::to(QpState::RTR)
            .path(path)
            .mtu(route.mtu.min(peer.mtu))
            .dest_qp_num(peer.qp_num)
            .rq_psn(peer.psn);
        rtr.pkey_index = moved_pkey;
        let mut rts = QpAttr::to(QpState::RTS).sq_psn(route.psn);
        if transport == Transport::Rc {
            let rnr_timer = settings.rnr_timer_code(peer.waits_for_receives());
            rtr = rtr.max_dest_rd_atomic(route.max_reads_in).min_rnr_timer(rnr_timer);
            rts = rts
                .timeout(settings.timeout_code())
                .retry_cnt(settings.retries)
                .rnr_retry(settings.rnr_retries)
                .max_rd_atomic(route.max_reads_out.min(peer.max_reads));
        }
        self.with_ece(peer.ece, || modify(&rtr))
            .map_err(|error| self.suggest_gid(error, &route, peer.gid))?;
        // Only now, so that a peer which cannot be reached does not decide the GID for the next.
        *held = Some(route);
        modify(&rts)
    }

    /// The path from this queue pair to `peer`, as its spec would have it: for an address handle,
    /// or for connecting by hand.
    ///
    /// # Errors
    /// `InvalidInput` if the endpoint is malformed, or of another transport. `Unreachable` if the port
    /// is not active, or the two sides' link layers or addresses do not go together.
    pub fn path_to(&self, peer: &Endpoint) -> Result<AhAttr> {
        Ok(self.route_to(peer)?.1)
    }

    /// As [`path_to`](Self::path_to), with the local side that the path was made from.
    pub(crate) fn route_to(&self, peer: &Endpoint) -> Result<(Route, AhAttr)> {
        let mut held = lock(&self.route);
        let (route, path) = self.resolve(held.as_ref(), peer)?;
        if self.caps.transport.is_connected() {
            *held = Some(route.clone());
        }
        Ok((route, path))
    }

    fn start_locked(&self, held: &mut Option<Route>) -> Result<()> {
        if self.known_state() != QpState::RESET {
            return Ok(());
        }
        let init = self.entering_partition()?;
        if !self.start_by_vendor(held, init)? {
            self.modify(&self.init_attr(init))?;
            if !self.caps.transport.is_connected() {
                self.modify(&QpAttr::to(QpState::RTR))?;
                self.modify(&QpAttr::to(QpState::RTS).sq_psn(0))?;
            }
        }
        self.entered_partition(&init);
        Ok(())
    }

    /// Whether the spec's vendor has started the queue pair.
    fn start_by_vendor(&self, held: &mut Option<Route>, init: QpAttr) -> Result<bool> {
        let settings = &self.spec.0;
        let Some(vendor) = &settings.vendor else { return Ok(false) };
        let route = self.find_route(held.as_ref(), None, false)?;
        let Some(started) = vendor.start(self, settings, &route, init) else { return Ok(false) };
        // A DC target answers from the GID that it was started with, so it must announce that one.
        *held = Some(route);
        started.map(|()| true)
    }

    /// Completes the move from RESET to INIT, as the spec would have it.
    pub(crate) fn init_attr(&self, init: QpAttr) -> QpAttr {
        match self.caps.transport.is_connected() {
            true => init.access(self.access()),
            false => init.qkey(self.spec.0.qkey),
        }
    }

    /// Checks that `peer` can be reached, and finds the way.
    fn resolve(&self, announced: Option<&Route>, peer: &Endpoint) -> Result<(Route, AhAttr)> {
        let refuse = |kind, cause: String| {
            Err(self.context().error(kind, format!("cannot reach {peer}: {cause}")))
        };
        let transport = self.caps.transport;
        let counterpart = if transport == Transport::Dci { Transport::Dct } else { transport };
        if let Err(cause) = peer.check() {
            return refuse(ErrorKind::InvalidInput, cause);
        }
        if peer.transport != counterpart || transport == Transport::Dct {
            return refuse(ErrorKind::InvalidInput, format!("this QP is {transport}"));
        }
        if matches!(transport, Transport::Ud | Transport::Srd) && peer.key > u32::MAX.into() {
            return refuse(ErrorKind::InvalidInput, "its Q_Key must fit 32 bits".into());
        }
        let peer_gid = Some(peer.gid).filter(|gid| !gid.is_zero());
        // A connection must come from the GID that the peer was told. Datagrams need not.
        let route = match transport.is_connected() {
            true => self.find_route(announced, peer_gid, true)?,
            false => self
                .require_same_partition()
                .and_then(|()| self.find_route(None, peer_gid, false))?,
        };
        self.require_active(&route.port)?;
        let link = route.port.link_layer;
        if peer.link_layer != LinkLayer::UNSPECIFIED && peer.link_layer != link {
            let cause = format!("it is on {}, and this port is on {link}", peer.link_layer);
            return refuse(ErrorKind::Unreachable, cause);
        }
        // An initiator's MTU is fixed before it meets any target, so the two cannot agree on one.
        let any_mtu = Endpoint::new(counterpart, peer.qp_num).mtu;
        if transport == Transport::Dci && peer.mtu != route.mtu && peer.mtu != any_mtu {
            let cause = format!("its MTU is {}, and this initiator's is {}", peer.mtu, route.mtu);
            return refuse(ErrorKind::InvalidInput, cause)
                .map_err(|error: Error| error.with_remedy("give both specs the smaller `mtu`"));
        }
        let local = route.gid.as_ref().map(|entry| entry.gid);
        let other_subnet =
            local.zip(peer_gid).is_some_and(|(a, b)| a.octets()[..8] != b.octets()[..8]);
        let global = route.needs_grh || peer.needs_grh || other_subnet;
        match (global, local, peer_gid) {
            (false, ..) if peer.lid == 0 => refuse(ErrorKind::Unreachable, "it has no LID".into()),
            (true, _, None) => refuse(ErrorKind::Unreachable, "this port needs its GID".into()),
            (true, None, _) => Err(self.context().no_gid(self.port)),
            (true, Some(local), Some(remote)) if local.is_ipv4() != remote.is_ipv4() => {
                let cause = format!("the local GID is {local}, and IPv4 and IPv6 do not mix");
                refuse(ErrorKind::Unreachable, cause).map_err(|error: Error| {
                    error.with_remedy("choose alike GIDs with gid, gid_index or VERBS_GID_SUBNET")
                })
            }
            _ => {
                let path = route.path(&self.spec.0, peer.lid, peer_gid.filter(|_| global));
                Ok((route, path))
            }
        }
    }

    fn require_endpoints(&self) -> Result<()> {
        if !self.context().device().is_iwarp() {
            return Ok(());
        }
        let cause = "iWARP connects only through the connection manager";
        Err(self.context().error(ErrorKind::Unsupported, cause).with_remedy("use the `cm` feature"))
    }

    fn require_new(&self) -> Result<()> {
        let state = self.known_state();
        let found = if state > QpState::INIT {
            format!("is in {state}")
        } else if lock(&self.control).managed {
            "has been given to the connection manager".into()
        } else {
            return Ok(());
        };
        let cause = format!("only a new QP can be connected, and this one {found}");
        Err(self.context().error(ErrorKind::InvalidState, cause))
    }

    /// Starts a new queue pair, and keeps it for one connection of the manager's.
    #[cfg(feature = "cm")]
    pub(crate) fn reserve_for_manager(&self) -> Result<()> {
        let mut held = lock(&self.route);
        self.require_new()?;
        self.start_locked(&mut held)?;
        lock(&self.control).managed = true;
        Ok(())
    }

    /// How many reads and atomics it can serve at once, and have under way.
    pub(crate) fn max_reads(&self) -> (u8, u8) {
        let (limits, wanted) = (self.context().attr(), self.spec.0.max_reads.unwrap_or(16));
        let within = |limit: u32| limit.min(wanted.into()) as u8;
        (within(limits.max_qp_rd_atom), within(limits.max_qp_init_rd_atom))
    }

    pub(crate) fn access(&self) -> Access {
        let mut all = Access::REMOTE_WRITE;
        if self.caps.transport != Transport::Uc {
            all |= Access::REMOTE_READ;
            all.set(
                Access::REMOTE_ATOMIC,
                self.context().attr().atomic_cap != crate::AtomicCap::NONE,
            );
        }
        self.spec.0.access.map_or(all, |access| access & all)
    }

    pub(super) fn require_active(&self, port: &PortAttr) -> Result<()> {
        if port.state == PortState::ACTIVE {
            return Ok(());
        }
        let cause = format!("port {} is {}", port.port, port.state);
        Err(self
            .context()
            .error(ErrorKind::Unreachable, cause)
            .with_remedy(crate::device::PORT_REMEDY))
    }
}
