//! What the device says of itself.

use crate::Link;
use crate::abi::mlx5::*;
use crate::abi::verbs::*;
use crate::devices::Spec;
use crate::nic::Core;
use crate::nic::port::Layer;

pub(super) const MAX_QUEUE: u32 = 1 << 15;
pub(super) const MAX_SEND_WQE: u16 = 1024;
pub(super) const MAX_RECV_WQE: u16 = 512;
const MAX_QP: u32 = 1 << 17;

/// A generation of the device.
#[derive(Clone, Copy)]
pub(super) struct Profile {
    part: u32,
    firmware: [u64; 3],
    /// The speed of a lane, as `ibv_port_attr` codes it.
    speed: u32,
    /// The formats of compressed CQEs, as a mask.
    pub compression: u8,
    /// Whether 128-byte CQEs can be padded and compressed.
    pub wide_entries: bool,
    /// False where the kernel's test of write combining has failed.
    pub blueflame: bool,
    /// Whether a connected QP can be given another UDP source port.
    pub path_control: bool,
}

const CONNECTX_7: Profile = Profile {
    part: 0x1021,
    firmware: [28, 39, 1002],
    speed: 128,
    compression: 7,
    wide_entries: true,
    blueflame: true,
    path_control: true,
};

const CONNECTX_8: Profile =
    Profile { part: 0x1023, firmware: [40, 44, 1036], speed: 256, ..CONNECTX_7 };

const CONNECTX_4: Profile = Profile {
    part: 0x1013,
    firmware: [12, 28, 2006],
    speed: 32,
    compression: 3,
    wide_entries: false,
    blueflame: true,
    path_control: false,
};

const CONNECT_IB: Profile =
    Profile { part: 0x1011, firmware: [10, 16, 1200], speed: 16, compression: 0, ..CONNECTX_4 };

pub(super) const PROFILES: &[(&str, Profile)] = &[
    ("connectx-7", CONNECTX_7),
    ("connectx-8", CONNECTX_8),
    ("connectx-4", CONNECTX_4),
    ("connect-ib", CONNECT_IB),
    ("no-blueflame", Profile { blueflame: false, ..CONNECTX_7 }),
];

/// Adds on-demand paging: for everything on RC, nothing on UC, and sends on UD.
pub(super) fn with_odp(spec: Spec) -> Spec {
    let messages = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    let rc = messages | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
    let odp = ib_uverbs_odp_caps {
        general_caps: IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
        per_transport_caps: [rc, 0, IBV_ODP_SUPPORT_SEND],
        ..Default::default()
    };
    Spec { odp, access_flags: spec.access_flags | IBV_ACCESS_ON_DEMAND, ..spec }
}

impl Profile {
    pub fn spec(self, link: Link) -> Spec {
        const PORT_ACTIVE_EVENT: u64 = 1 << 10;
        const SYS_IMAGE_GUID: u64 = 1 << 11;
        const RC_RNR_NAK_GEN: u64 = 1 << 12;
        let [major, minor, patch] = self.firmware;
        Spec {
            name_prefix: "mlx5_",
            kernel_driver: "mlx5_core",
            driver_id: 1,
            companion: None,
            node_type: 1,
            pci_vendor: 0x15b3,
            pci_device: self.part,
            vendor_id: 0x02c9,
            firmware: major << 32 | minor << 16 | patch,
            cap_flags: PORT_ACTIVE_EVENT | SYS_IMAGE_GUID | RC_RNR_NAK_GEN,
            layer: if link == Link::Roce { Layer::Ethernet } else { Layer::InfiniBand },
            // Four lanes.
            width_and_speed: (2, self.speed),
            comp_vectors: 8,
            clock_khz: 1_000_000,
            max_message: 1 << 30,
            max_mr_size: u64::MAX,
            max_pd: 1 << 23,
            max_mr: 1 << 24,
            max_ah: i32::MAX as u32,
            max_cq: 1 << 24,
            max_cqe: (1 << 22) - 1,
            max_qp: MAX_QP,
            max_qp_wr: MAX_QUEUE,
            max_sge: 30,
            max_sge_rd: 30,
            max_rd_atomic: 16,
            max_srq: 1 << 23,
            max_srq_wr: MAX_QUEUE - 1,
            max_srq_sge: 31,
            atomics: true,
            has_cm: true,
            key_mask: u32::MAX,
            // Everything up to huge pages, less on-demand paging.
            access_flags: 0b1011_1111,
            qp_numbers: 0x100..0xff_ffff,
            reuses_qp_numbers: false,
            ..Spec::default()
        }
    }

    /// The answer for a library with `room` for it.
    pub fn device(self, room: usize) -> mlx5_ib_query_device_resp {
        let wide = MLX5_IB_QUERY_DEV_RESP_FLAGS_CQE_128B_COMP
            | MLX5_IB_QUERY_DEV_RESP_FLAGS_CQE_128B_PAD
            | MLX5_IB_QUERY_DEV_RESP_FLAGS_SCAT2CQE_DCT;
        mlx5_ib_query_device_resp {
            response_length: room.min(size_of::<mlx5_ib_query_device_resp>()) as u32,
            cqe_comp_caps: mlx5_ib_cqe_comp_caps {
                max_num: if self.compression == 0 { 0 } else { 64 },
                supported_format: self.compression.into(),
            },
            flags: if self.wide_entries { wide } else { 0 },
            ..Default::default()
        }
    }

    /// Its zero count of static registers selects dynamic UARs.
    pub fn context(self, core: &Core, room: usize) -> mlx5_ib_alloc_ucontext_resp {
        mlx5_ib_alloc_ucontext_resp {
            qp_tab_size: MAX_QP,
            bf_reg_size: if self.blueflame { 512 } else { 0 },
            cache_line_size: 64,
            max_sq_desc_sz: MAX_SEND_WQE,
            max_rq_desc_sz: MAX_RECV_WQE,
            max_send_wqebb: MAX_QUEUE,
            max_recv_wr: MAX_QUEUE,
            max_srq_recv_wr: MAX_QUEUE,
            num_ports: core.ports.len() as u16,
            comp_mask: MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET
                | MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_MKEY_UPDATE_TAG,
            response_length: room.min(size_of::<mlx5_ib_alloc_ucontext_resp>()) as u32,
            // This version names a QP by its user index.
            cqe_version: 1,
            cmds_supp_uhw: MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
            clock_info_versions: 1,
            log_uar_size: 12,
            num_uars_per_page: 1,
            ..Default::default()
        }
    }
}
