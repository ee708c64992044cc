//! Connecting a queue pair in one call, with defaults that suit real fabrics.

use std::hash::{BuildHasher, RandomState};

use super::{Qp, QpAttr, QpState, Settings, Transport};
use crate::ah::{AhAttr, GlobalRoute};
use crate::device::{Gid, GidEntry, LinkLayer, Mtu, PortAttr, PortState, best_gid};
use crate::endpoint::{Endpoint, MASK_24};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::handle::lock;
use crate::memory::Access;

/// The local side of a queue pair's paths: what its endpoint announces.
#[derive(Clone, Debug)]
pub struct Route {
    /// The port.
    pub port: PortAttr,
    /// The GID, unless the port has none.
    pub gid: Option<GidEntry>,
    /// The port's MTU, or the spec's if that is lower.
    pub mtu: Mtu,
    /// The first packet sequence number to send.
    pub psn: u32,
    /// What peers may do.
    pub access: Access,
    /// How many reads and atomics it serves at once.
    pub max_reads_in: u8,
    /// How many reads and atomics it may have under way.
    pub max_reads_out: u8,
    /// Whether peers must address it by GID.
    pub needs_grh: bool,
}

impl Route {
    /// The path to the port with this LID and GID.
    pub fn path(&self, settings: &Settings, lid: u16, gid: Option<Gid>) -> AhAttr {
        let grh = gid.zip(self.gid.as_ref()).map(|(dgid, local)| GlobalRoute {
            hop_limit: settings.hop_limit,
            traffic_class: settings.traffic_class,
            flow_label: settings.flow_label,
            ..GlobalRoute::new(dgid, local.index as u8)
        });
        AhAttr { grh, service_level: settings.service_level, ..AhAttr::to_lid(self.port.port, lid) }
    }
}

impl Qp {
    /// What a peer needs to reach this queue pair.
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
            Some(route) if settled => route.clone(),
            _ => self.refresh_route(&mut held, None, false)?,
        };
        self.require_active(&route.port)?;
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
            key: key.unwrap_or(settings.qkey.into()),
            gid: route.gid.map(|entry| entry.gid).unwrap_or_default(),
        })
    }

    /// Takes the queue pair out of RESET, if it is there, so that it takes receives. A connected
    /// transport stops in INIT; the others are then ready for use.
    pub fn start(&self) -> Result<()> {
        let _held = lock(&self.route);
        self.start_locked()
    }

    /// Connects an RC or UC queue pair to `peer`, and takes it to RTS. The peer does the same with
    /// this side's [`endpoint`](Self::endpoint). What is sent before it has, RC retries.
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
        let (route, path) = self.resolve(&mut held, peer)?;
        self.start_locked()?;

        let mut rtr = QpAttr::to(QpState::RTR)
            .path(path)
            .mtu(route.mtu.min(peer.mtu))
            .dest_qp_num(peer.qp_num)
            .rq_psn(peer.psn);
        let mut rts = QpAttr::to(QpState::RTS).sq_psn(route.psn);
        if transport == Transport::Rc {
            rtr =
                rtr.max_dest_rd_atomic(route.max_reads_in).min_rnr_timer(settings.rnr_timer_code());
            rts = rts
                .timeout(settings.timeout_code())
                .retry_cnt(settings.retries)
                .rnr_retry(settings.rnr_retries)
                .max_rd_atomic(route.max_reads_out.min(peer.max_reads));
        }
        modify(&rtr)?;
        modify(&rts)
    }

    /// The path from this queue pair to `peer`, as its spec would have it: for an address handle,
    /// or for connecting by hand.
    pub fn path_to(&self, peer: &Endpoint) -> Result<AhAttr> {
        Ok(self.resolve(&mut lock(&self.route), peer)?.1)
    }

    fn start_locked(&self) -> Result<()> {
        if self.known_state() != QpState::RESET {
            return Ok(());
        }
        let (settings, transport) = (&self.spec.0, self.caps.transport);
        if let Some(vendor) = &settings.vendor
            && let Some(started) =
                vendor.start(self, settings, &self.find_route(None, None, false)?)
        {
            return started;
        }
        self.modify(&self.init_attr())?;
        if transport.is_connected() {
            return Ok(());
        }
        self.modify(&QpAttr::to(QpState::RTR))?;
        self.modify(&QpAttr::to(QpState::RTS).sq_psn(0))
    }

    /// The move from RESET to INIT, as the spec would have it.
    pub(crate) fn init_attr(&self) -> QpAttr {
        let settings = &self.spec.0;
        let init = QpAttr::to(QpState::INIT).port(self.port).pkey_index(settings.pkey_index);
        match self.caps.transport.is_connected() {
            true => init.access(self.access()),
            false => init.qkey(settings.qkey),
        }
    }

    /// Checks that `peer` can be reached, and finds the way.
    fn resolve(&self, held: &mut Option<Route>, peer: &Endpoint) -> Result<(Route, AhAttr)> {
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
            true => self.refresh_route(held, peer_gid, true)?,
            false => self.find_route(None, peer_gid, false)?,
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
                refuse(ErrorKind::Unreachable, cause)
                    .map_err(|error: Error| error.with_remedy("choose alike GIDs with gid_index"))
            }
            _ => {
                let path = route.path(&self.spec.0, peer.lid, peer_gid.filter(|_| global));
                Ok((route, path))
            }
        }
    }

    fn refresh_route(
        &self,
        held: &mut Option<Route>,
        peer: Option<Gid>,
        keep_gid: bool,
    ) -> Result<Route> {
        let route = self.find_route(held.as_ref(), peer, keep_gid)?;
        Ok(held.insert(route).clone())
    }

    /// Reads the port as it is now. What was `announced` stays where it can: its sequence number,
    /// and its GID wherever in the table that has moved. With `keep_gid`, losing that is an error.
    fn find_route(
        &self,
        announced: Option<&Route>,
        peer: Option<Gid>,
        keep_gid: bool,
    ) -> Result<Route> {
        let (context, settings) = (self.context(), &self.spec.0);
        let port = context.query_port(self.port)?;
        let table = context.gids_of(&port)?;
        let gid = match (settings.gid_index, announced.and_then(|route| route.gid.as_ref())) {
            (Some(index), _) => {
                let entry = table.iter().find(|entry| entry.index == index.into());
                Some(entry.ok_or_else(|| {
                    let used: Vec<_> = table.iter().map(|entry| entry.index).collect();
                    let cause =
                        format!("port {} has no GID in slot {index}, only in {used:?}", self.port);
                    context.error(ErrorKind::InvalidInput, cause)
                })?)
            }
            (None, Some(old)) => {
                let same = |new: &&GidEntry| (new.gid, new.gid_type) == (old.gid, old.gid_type);
                match table.iter().filter(|entry| entry.index <= u8::MAX.into()).find(same) {
                    None if keep_gid => {
                        let cause = format!("the announced GID {} has left the table", old.gid);
                        let error = context.error(ErrorKind::Unreachable, cause);
                        return Err(error.with_remedy("exchange endpoints again"));
                    }
                    None => best_gid(&table, peer),
                    found => found,
                }
            }
            (None, None) => best_gid(&table, peer),
        };
        let by_lid = port.link_layer == LinkLayer::INFINIBAND && !port.grh_required;
        let needs_grh = !by_lid || settings.gid_index.is_some();
        if needs_grh && gid.is_none() {
            self.require_active(&port)?;
            return Err(context.no_gid(self.port));
        }
        let (max_reads_in, max_reads_out) = self.max_reads();
        let fresh_psn = || RandomState::new().hash_one(self.id) as u32 & MASK_24;
        Ok(Route {
            gid: gid.cloned(),
            mtu: settings.mtu.map_or(port.active_mtu, |mtu| mtu.min(port.active_mtu)),
            psn: announced.map_or_else(fresh_psn, |route| route.psn),
            access: self.access(),
            max_reads_in,
            max_reads_out,
            needs_grh,
            port,
        })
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
        let _held = lock(&self.route);
        self.require_new()?;
        self.start_locked()?;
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

    fn require_active(&self, port: &PortAttr) -> Result<()> {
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
