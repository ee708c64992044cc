//! The local side of a queue pair's paths, read from the port each time that it is needed.

use std::hash::{BuildHasher, RandomState};

use super::{Qp, Settings};
use crate::ah::{AhAttr, GlobalRoute};
use crate::defaults::{GidTable, Wanted};
use crate::device::{Gid, GidEntry, LinkLayer, Mtu, PortAttr};
use crate::endpoint::MASK_24;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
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
        let grh = gid.zip(self.gid.as_ref()).map(|(dgid, local)| {
            let usual = GlobalRoute::new(dgid, local.index as u8);
            GlobalRoute {
                hop_limit: settings.hop_limit.unwrap_or(usual.hop_limit),
                traffic_class: settings.traffic_class(),
                flow_label: settings.flow_label.unwrap_or(usual.flow_label),
                ..usual
            }
        });
        AhAttr {
            grh,
            service_level: settings.service_level(),
            ..AhAttr::to_lid(self.port.port, lid)
        }
    }
}

impl Qp {
    /// Reads the port as it is now. What was `announced` stays where it can: its sequence number,
    /// and its GID wherever in the table that has moved. With `keep_gid`, losing that is an error.
    pub(super) fn find_route(
        &self,
        announced: Option<&Route>,
        peer: Option<Gid>,
        keep_gid: bool,
    ) -> Result<Route> {
        let (context, settings) = (self.context(), &self.spec.0);
        let port = context.query_port(self.port)?;
        let old = announced.and_then(|route| route.gid.as_ref());
        let gid = match settings.gid_index {
            Some(index) => Some(self.gid_in_slot(&port, index)?),
            None => self.choose_gid(&port, old, peer, keep_gid)?,
        };
        let by_lid = port.link_layer == LinkLayer::INFINIBAND && !port.grh_required;
        let needs_grh = !by_lid || settings.gid_index.is_some() || settings.gid.is_some();
        if needs_grh && gid.is_none() {
            self.require_active(&port)?;
            return Err(context.no_gid(self.port));
        }
        let (max_reads_in, max_reads_out) = self.max_reads();
        let fresh_psn = || RandomState::new().hash_one(self.id) as u32 & MASK_24;
        Ok(Route {
            gid,
            mtu: settings.mtu.map_or(port.active_mtu, |mtu| mtu.min(port.active_mtu)),
            psn: announced.map_or_else(fresh_psn, |route| route.psn),
            access: self.access(),
            max_reads_in,
            max_reads_out,
            needs_grh,
            port,
        })
    }

    /// The route of a connection that stands. Only the LID is not part of it: that is the port's,
    /// and the subnet manager may have changed it.
    pub(super) fn with_current_lid(&self, mut route: Route) -> Route {
        // A port that is down or gone has no new LID, and the connection's endpoint stays valid.
        if self.link_layer == LinkLayer::INFINIBAND
            && let Ok(now) = self.context().query_port(self.port)
            && now.lid != 0
        {
            route.port.lid = now.lid;
        }
        route
    }

    /// Adds to the error of a connection that was not made, if its GID was announced before the peer
    /// was known and another suits that peer better.
    pub(super) fn suggest_gid(&self, error: Error, tried: &Route, peer: Gid) -> Error {
        if error.kind() != ErrorKind::Unreachable {
            return error;
        }
        let better = self.find_route(None, Some(peer), false).ok().and_then(|route| route.gid);
        match tried.gid.as_ref().zip(better) {
            Some((tried, better)) if tried.gid != better.gid => error.because(format_args!(
                "the endpoint announced {}, but {} suits this peer: choose it with `gid`, \
                 `gid_hint` or VERBS_GID_SUBNET",
                tried.gid.to_ip(),
                better.gid.to_ip()
            )),
            _ => error,
        }
    }

    fn gid_in_slot(&self, port: &PortAttr, index: u8) -> Result<GidEntry> {
        let table = self.context().gids_of(port)?;
        table.iter().find(|entry| entry.index == index.into()).cloned().ok_or_else(|| {
            let used: Vec<_> = table.iter().map(|entry| entry.index).collect();
            let cause = format!("port {} has no GID in slot {index}, only in {used:?}", self.port);
            self.context().error(ErrorKind::InvalidInput, cause)
        })
    }

    fn choose_gid(
        &self,
        port: &PortAttr,
        announced: Option<&GidEntry>,
        peer: Option<Gid>,
        keep_gid: bool,
    ) -> Result<Option<GidEntry>> {
        let (context, settings) = (self.context(), &self.spec.0);
        let table = GidTable::read(context, port)?;
        match announced.map(|old| (old, table.follow(old))) {
            Some((_, Some(same))) if keep_gid || table.is_among_the_best(same) => {
                return Ok(Some(same.clone()));
            }
            Some((old, None)) if keep_gid => {
                let cause = format!("the announced GID {} has left the table", old.gid);
                let error = context.error(ErrorKind::Unreachable, cause);
                return Err(error.with_remedy("exchange endpoints again"));
            }
            _ => {}
        }
        let mut wanted = Wanted::new(settings.gid.as_ref(), &settings.inherited);
        (wanted.hint, wanted.peer) = (settings.gid_hint, peer);
        // A port that is down may have lost the address, and that is then the better reason.
        let chosen =
            table.choose(wanted).or_else(|error| self.require_active(port).and(Err(error)));
        Ok(chosen?.cloned())
    }
}
