//! The path of a connection, and the attributes with which the library brings up its QP.

use std::net::Ipv6Addr;

use super::address::{Local, encode, fabric_address, gid_of};
use super::wire::{self, Message};
use super::{Id, Stage};
use crate::GidKind;
use crate::abi::cm::*;
use crate::abi::verbs::{ib_uverbs_ah_attr, ib_uverbs_global_route, ib_uverbs_qp_attr};
use crate::nic::port::{Layer, Port};
use crate::nic::qp::State;
use crate::nic::regions::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
use crate::sys::{Reply, nonce};
use crate::uverbs::{mtu_code, transitions as mask};

/// Linux's life time of a packet on RoCE, as a power of two of 4.096 µs.
const PACKET_LIFE_TIME: u8 = 16;
pub(super) const ACK_TIMEOUT: u8 = PACKET_LIFE_TIME + 1;
const HOP_LIMIT: u8 = 64;

/// The slot of the port's RoCE v2 GID `gid`.
fn gid_index(port: &Port, gid: [u8; 16]) -> Option<usize> {
    let is_it = |own: crate::Gid| own.address.octets() == gid && own.kind == GidKind::RoceV2;
    port.gids.iter().position(|slot| slot.is_some_and(is_it))
}

impl Id {
    /// Fills in the path from the id's port and addresses. A peer at an address of the machine is
    /// taken to be the port itself, until it has answered.
    pub(super) fn sketch_path(&mut self) {
        let (Some(local), Some(source), Some(peer)) = (&self.local, self.source, self.destination)
        else {
            return;
        };
        let neighbour = local.neighbour_of(peer.ip());
        self.ours = local.with(|port, _| {
            let addresses = port.ip_addresses();
            let own = addresses.iter().copied().find(|&own| own == source.ip());
            let gid = match port.layer {
                Layer::Ethernet => own.or(neighbour).or(addresses.first().copied()).map(gid_of),
                _ => port.gid(0).map(|gid| gid.address),
            };
            Message {
                layer: port.layer as u8,
                mtu: mtu_code(port.mtu),
                address: port.address,
                // IPoIB's own interface is in the first partition.
                pkey: port.pkey(0),
                psn: nonce() as u32 & 0xff_ffff,
                gid: gid.unwrap_or(Ipv6Addr::UNSPECIFIED).octets(),
                ..Message::default()
            }
        });
        self.theirs = self.ours;
        if neighbour.is_some() {
            self.theirs.address = fabric_address(peer.ip());
            self.theirs.gid[14..].copy_from_slice(&self.theirs.address.to_be_bytes());
        }
    }

    fn is_on_ethernet(&self) -> bool {
        self.ours.layer == Layer::Ethernet as u8
    }

    pub(super) fn route(&self) -> rdma_ucm_query_route_resp {
        const EXACTLY: u8 = 2;
        let mut response = rdma_ucm_query_route_resp {
            src_addr: encode(self.source),
            dst_addr: encode(self.destination),
            // Without netlink the library finds a device by its GUID.
            ibdev_index: u32::MAX,
            ..Default::default()
        };
        let Some(local) = &self.local else { return response };
        response.node_guid = local.nic.device.lock().core.guid().to_be();
        response.port_num = local.port;
        if self.destination.is_none() {
            let (gid, pkey) = local.with(|port, _| match (port.layer, self.source) {
                (Layer::Ethernet, Some(source)) => (Some(gid_of(source.ip())), port.pkey(0)),
                _ => (port.gid(0).map(|gid| gid.address), port.pkey(0)),
            });
            response.ib_route[0].sgid = gid.map_or([0; 16], |gid| gid.octets());
            response.ib_route[0].pkey = pkey.into();
            return response;
        }
        let is_roce = self.is_on_ethernet();
        let lid = |end: &Message| if is_roce { 0 } else { end.address }.into();
        response.num_paths = (self.stage != Stage::AddressResolved).into();
        response.ib_route[0] = ib_user_path_rec {
            dgid: self.theirs.gid,
            sgid: self.ours.gid,
            dlid: lid(&self.theirs),
            slid: lid(&self.ours),
            reversible: 1,
            mtu: self.ours.mtu.into(),
            pkey: self.ours.pkey.into(),
            hop_limit: if is_roce { HOP_LIMIT } else { 0 },
            traffic_class: if is_roce { self.ours.traffic_class } else { 0 },
            numb_path: 1,
            mtu_selector: EXACTLY,
            packet_life_time_selector: EXACTLY,
            packet_life_time: PACKET_LIFE_TIME,
            ..Default::default()
        };
        response
    }

    fn address_vector(&self, local: &Local) -> Reply<ib_uverbs_ah_attr> {
        let plain = ib_uverbs_ah_attr { port_num: local.port, ..Default::default() };
        if !self.is_on_ethernet() {
            return Ok(ib_uverbs_ah_attr { dlid: self.theirs.address, ..plain });
        }
        let index = local.with(|port, _| gid_index(port, self.ours.gid)).ok_or(libc::ENODATA)?;
        let grh = ib_uverbs_global_route {
            dgid: self.theirs.gid,
            sgid_index: index as u8,
            hop_limit: HOP_LIMIT,
            traffic_class: self.ours.traffic_class,
            ..Default::default()
        };
        Ok(ib_uverbs_ah_attr { grh, is_global: 1, ..plain })
    }

    /// The attributes that take the QP to `qp_state`. Before there is a connection, they are those of
    /// INIT without any remote access, whatever was asked.
    pub(super) fn qp_attr(&self, qp_state: u32) -> Reply<ib_uverbs_qp_attr> {
        use Stage::*;
        let local = self.local.as_ref().ok_or(libc::EINVAL)?;
        let (ours, theirs) = (&self.ours.offer, &self.theirs.offer);
        let plain = ib_uverbs_qp_attr { qp_state, ..Default::default() };
        let init = |qp_access_flags| {
            let slot =
                local.with(|port, _| port.pkeys.iter().position(|&key| key == self.ours.pkey));
            Ok(ib_uverbs_qp_attr {
                qp_attr_mask: mask::STATE | mask::ACCESS | mask::PKEY_INDEX | mask::PORT,
                qp_access_flags,
                pkey_index: slot.unwrap_or(0) as u16,
                port_num: local.port,
                ..plain
            })
        };
        let knows_peer =
            matches!(self.stage, RequestReceived | ReplySent | ReplyReceived | Established);
        if matches!(self.stage, Bound | AddressResolved | RouteResolved) {
            init(0)
        } else if qp_state == State::Init as u32 && (knows_peer || self.stage == RequestSent) {
            let fetches =
                if ours.responder_resources > 0 { REMOTE_READ | REMOTE_ATOMIC } else { 0 };
            init(REMOTE_WRITE | fetches)
        } else if qp_state == State::Rtr as u32 && knows_peer {
            let reads = mask::MAX_DEST_RD_ATOMIC | mask::MIN_RNR_TIMER;
            Ok(ib_uverbs_qp_attr {
                qp_attr_mask: mask::STATE
                    | mask::PATH
                    | mask::MTU
                    | mask::DEST_QP
                    | mask::RQ_PSN
                    | reads,
                ah_attr: self.address_vector(local)?,
                path_mtu: self.ours.mtu.into(),
                dest_qp_num: theirs.qp_num,
                rq_psn: self.ours.psn,
                max_dest_rd_atomic: ours.responder_resources,
                ..plain
            })
        } else if qp_state == State::Rts as u32 && knows_peer {
            let request = if self.ours.kind == wire::REQUEST { ours } else { theirs };
            Ok(ib_uverbs_qp_attr {
                qp_attr_mask: mask::STATE | mask::SQ_PSN | mask::RETRIES,
                sq_psn: self.theirs.psn,
                timeout: self.options.ack_timeout.unwrap_or(ACK_TIMEOUT),
                retry_cnt: request.retry_count,
                rnr_retry: theirs.rnr_retry_count,
                max_rd_atomic: ours.initiator_depth,
                ..plain
            })
        } else {
            Err(libc::EINVAL)
        }
    }
}
