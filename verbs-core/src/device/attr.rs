//! A device's limits and capabilities.

use std::fmt;

use crate::sys;

/// A 64-bit globally unique identifier, printed as `0002:c903:00a1:b2c3`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Guid(u64);

impl Guid {
    pub(crate) fn from_big_endian(value: u64) -> Self {
        Self(u64::from_be(value))
    }
}

impl From<Guid> for u64 {
    fn from(guid: Guid) -> Self {
        guid.0
    }
}

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d] = [48, 32, 16, 0].map(|shift| (self.0 >> shift) as u16);
        write!(f, "{a:04x}:{b:04x}:{c:04x}:{d:04x}")
    }
}

impl fmt::Debug for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

bitflags::bitflags! {
    /// Optional features of a device.
    #[doc(alias = "ibv_device_cap_flags")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct DeviceCaps: u64 {
        /// `IBV_DEVICE_RESIZE_MAX_WR`.
        const RESIZE_MAX_WR = sys::IBV_DEVICE_RESIZE_MAX_WR as u64;
        /// `IBV_DEVICE_BAD_PKEY_CNTR`.
        const BAD_PKEY_CNTR = sys::IBV_DEVICE_BAD_PKEY_CNTR as u64;
        /// `IBV_DEVICE_BAD_QKEY_CNTR`.
        const BAD_QKEY_CNTR = sys::IBV_DEVICE_BAD_QKEY_CNTR as u64;
        /// `IBV_DEVICE_RAW_MULTI`.
        const RAW_MULTI = sys::IBV_DEVICE_RAW_MULTI as u64;
        /// `IBV_DEVICE_AUTO_PATH_MIG`.
        const AUTO_PATH_MIG = sys::IBV_DEVICE_AUTO_PATH_MIG as u64;
        /// `IBV_DEVICE_CHANGE_PHY_PORT`.
        const CHANGE_PHY_PORT = sys::IBV_DEVICE_CHANGE_PHY_PORT as u64;
        /// `IBV_DEVICE_UD_AV_PORT_ENFORCE`.
        const UD_AV_PORT_ENFORCE = sys::IBV_DEVICE_UD_AV_PORT_ENFORCE as u64;
        /// `IBV_DEVICE_CURR_QP_STATE_MOD`.
        const CURR_QP_STATE_MOD = sys::IBV_DEVICE_CURR_QP_STATE_MOD as u64;
        /// `IBV_DEVICE_SHUTDOWN_PORT`.
        const SHUTDOWN_PORT = sys::IBV_DEVICE_SHUTDOWN_PORT as u64;
        /// `IBV_DEVICE_INIT_TYPE`.
        const INIT_TYPE = sys::IBV_DEVICE_INIT_TYPE as u64;
        /// `IBV_DEVICE_PORT_ACTIVE_EVENT`.
        const PORT_ACTIVE_EVENT = sys::IBV_DEVICE_PORT_ACTIVE_EVENT as u64;
        /// `IBV_DEVICE_SYS_IMAGE_GUID`.
        const SYS_IMAGE_GUID = sys::IBV_DEVICE_SYS_IMAGE_GUID as u64;
        /// `IBV_DEVICE_RC_RNR_NAK_GEN`.
        const RC_RNR_NAK_GEN = sys::IBV_DEVICE_RC_RNR_NAK_GEN as u64;
        /// `IBV_DEVICE_SRQ_RESIZE`.
        const SRQ_RESIZE = sys::IBV_DEVICE_SRQ_RESIZE as u64;
        /// `IBV_DEVICE_N_NOTIFY_CQ`.
        const N_NOTIFY_CQ = sys::IBV_DEVICE_N_NOTIFY_CQ as u64;
        /// `IBV_DEVICE_MEM_WINDOW`.
        const MEM_WINDOW = sys::IBV_DEVICE_MEM_WINDOW as u64;
        /// `IBV_DEVICE_UD_IP_CSUM`.
        const UD_IP_CSUM = sys::IBV_DEVICE_UD_IP_CSUM as u64;
        /// `IBV_DEVICE_XRC`.
        const XRC = sys::IBV_DEVICE_XRC as u64;
        /// `IBV_DEVICE_MEM_MGT_EXTENSIONS`.
        const MEM_MGT_EXTENSIONS = sys::IBV_DEVICE_MEM_MGT_EXTENSIONS as u64;
        /// `IBV_DEVICE_MEM_WINDOW_TYPE_2A`.
        const MEM_WINDOW_TYPE_2A = sys::IBV_DEVICE_MEM_WINDOW_TYPE_2A as u64;
        /// `IBV_DEVICE_MEM_WINDOW_TYPE_2B`.
        const MEM_WINDOW_TYPE_2B = sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B as u64;
        /// `IBV_DEVICE_RC_IP_CSUM`.
        const RC_IP_CSUM = sys::IBV_DEVICE_RC_IP_CSUM as u64;
        /// `IBV_DEVICE_RAW_IP_CSUM`.
        const RAW_IP_CSUM = sys::IBV_DEVICE_RAW_IP_CSUM as u64;
        /// `IBV_DEVICE_MANAGED_FLOW_STEERING`.
        const MANAGED_FLOW_STEERING = sys::IBV_DEVICE_MANAGED_FLOW_STEERING as u64;
        /// `IBV_DEVICE_RAW_SCATTER_FCS`.
        const RAW_SCATTER_FCS = sys::IBV_DEVICE_RAW_SCATTER_FCS;
        /// `IBV_DEVICE_PCI_WRITE_END_PADDING`.
        const PCI_WRITE_END_PADDING = sys::IBV_DEVICE_PCI_WRITE_END_PADDING;
    }

    /// The operations of one transport that work on memory registered for on-demand paging.
    #[doc(alias = "ibv_odp_transport_cap_bits")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct OdpOps: u32 {
        /// `IBV_ODP_SUPPORT_SEND`.
        const SEND = sys::IBV_ODP_SUPPORT_SEND;
        /// `IBV_ODP_SUPPORT_RECV`.
        const RECV = sys::IBV_ODP_SUPPORT_RECV;
        /// `IBV_ODP_SUPPORT_WRITE`.
        const WRITE = sys::IBV_ODP_SUPPORT_WRITE;
        /// `IBV_ODP_SUPPORT_READ`.
        const READ = sys::IBV_ODP_SUPPORT_READ;
        /// `IBV_ODP_SUPPORT_ATOMIC`.
        const ATOMIC = sys::IBV_ODP_SUPPORT_ATOMIC;
        /// `IBV_ODP_SUPPORT_SRQ_RECV`.
        const SRQ_RECV = sys::IBV_ODP_SUPPORT_SRQ_RECV;
    }
}

crate::__display_flags!(DeviceCaps, OdpOps);

crate::__open_enum! {
    /// What a device's atomic operations are atomic against.
    #[doc(alias = "ibv_atomic_cap")]
    pub struct AtomicCap(u32) {
        /// The device has no atomics.
        NONE = sys::IBV_ATOMIC_NONE => "none",
        /// Against this device's other atomics only.
        DEVICE = sys::IBV_ATOMIC_HCA => "device",
        /// Against the CPU and other devices too.
        GLOBAL = sys::IBV_ATOMIC_GLOB => "global",
    }
}

/// A device's identity, limits and capabilities. The `max_` fields count the things named.
#[doc(alias = "ibv_device_attr", alias = "ibv_device_attr_ex")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceAttr {
    /// The firmware's version.
    pub fw_ver: String,
    /// The device's GUID.
    pub node_guid: Guid,
    /// The GUID that the devices of one adapter share.
    pub sys_image_guid: Guid,
    /// The vendor's IEEE or PCI identifier.
    pub vendor_id: u32,
    /// The vendor's part number.
    pub vendor_part_id: u32,
    /// The hardware revision.
    pub hw_ver: u32,
    /// How many ports there are. They count from 1.
    pub ports: u8,
    /// Optional features.
    pub caps: DeviceCaps,
    /// Whether there are atomics, and how strong.
    pub atomic_cap: AtomicCap,
    /// Bytes in one memory region.
    pub max_mr_size: u64,
    /// A mask of the page sizes that the device can map.
    pub page_size_cap: u64,
    /// Queue pairs.
    pub max_qp: u32,
    /// Requests in one work queue.
    pub max_qp_wr: u32,
    /// SGEs in one request.
    pub max_sge: u32,
    /// SGEs in one RDMA read.
    pub max_sge_rd: u32,
    /// Completion queues.
    pub max_cq: u32,
    /// Entries in one completion queue.
    pub max_cqe: u32,
    /// Memory regions.
    pub max_mr: u32,
    /// Protection domains.
    pub max_pd: u32,
    /// Reads and atomics that one QP serves at once.
    pub max_qp_rd_atom: u32,
    /// Reads and atomics that one QP has under way at once.
    pub max_qp_init_rd_atom: u32,
    /// Address handles.
    pub max_ah: u32,
    /// Shared receive queues; 0 if the device has none.
    pub max_srq: u32,
    /// Receives in one shared receive queue.
    pub max_srq_wr: u32,
    /// SGEs in one shared receive.
    pub max_srq_sge: u32,
    /// Memory windows.
    pub max_mw: u32,
    /// Multicast groups.
    pub max_mcast_grp: u32,
    /// Partitions.
    pub max_pkeys: u16,
    /// Whether regions can be registered for on-demand paging.
    pub on_demand_paging: bool,
    /// Whether it has [implicit regions](crate::Region::implicit).
    pub implicit_odp: bool,
    /// What on-demand paging covers on RC.
    pub odp_rc: OdpOps,
    /// What on-demand paging covers on UC.
    pub odp_uc: OdpOps,
    /// What on-demand paging covers on UD.
    pub odp_ud: OdpOps,
    /// The valid bits of a completion timestamp; 0 if the device gives none.
    pub timestamp_mask: u64,
    /// Timestamp ticks in a millisecond; 0 if unknown.
    pub clock_khz: u64,
}

impl DeviceAttr {
    pub(super) fn from_c(attr: &sys::ibv_device_attr_ex) -> Self {
        let (base, odp) = (&attr.orig_attr, &attr.odp_caps.per_transport_caps);
        let limit = |value: i32| value.max(0) as u32;
        let caps = attr.device_cap_flags_ex | u64::from(base.device_cap_flags);
        Self {
            fw_ver: String::from_utf8_lossy(super::c_bytes(&base.fw_ver)).into_owned(),
            node_guid: Guid::from_big_endian(base.node_guid),
            sys_image_guid: Guid::from_big_endian(base.sys_image_guid),
            vendor_id: base.vendor_id,
            vendor_part_id: base.vendor_part_id,
            hw_ver: base.hw_ver,
            ports: base.phys_port_cnt,
            caps: DeviceCaps::from_bits_retain(caps),
            atomic_cap: AtomicCap::from_raw(base.atomic_cap),
            max_mr_size: base.max_mr_size,
            page_size_cap: base.page_size_cap,
            max_qp: limit(base.max_qp),
            max_qp_wr: limit(base.max_qp_wr),
            max_sge: limit(base.max_sge),
            max_sge_rd: limit(base.max_sge_rd),
            max_cq: limit(base.max_cq),
            max_cqe: limit(base.max_cqe),
            max_mr: limit(base.max_mr),
            max_pd: limit(base.max_pd),
            max_qp_rd_atom: limit(base.max_qp_rd_atom),
            max_qp_init_rd_atom: limit(base.max_qp_init_rd_atom),
            max_ah: limit(base.max_ah),
            max_srq: limit(base.max_srq),
            max_srq_wr: limit(base.max_srq_wr),
            max_srq_sge: limit(base.max_srq_sge),
            max_mw: limit(base.max_mw),
            max_mcast_grp: limit(base.max_mcast_grp),
            max_pkeys: base.max_pkeys,
            on_demand_paging: attr.odp_caps.general_caps & u64::from(sys::IBV_ODP_SUPPORT) != 0,
            implicit_odp: attr.odp_caps.general_caps & u64::from(sys::IBV_ODP_SUPPORT_IMPLICIT)
                != 0,
            odp_rc: OdpOps::from_bits_retain(odp.rc_odp_caps),
            odp_uc: OdpOps::from_bits_retain(odp.uc_odp_caps),
            odp_ud: OdpOps::from_bits_retain(odp.ud_odp_caps),
            timestamp_mask: attr.completion_timestamp_mask,
            clock_khz: attr.hca_core_clock,
        }
    }
}
