//! The generations of EFA, and their limits.

use crate::abi::efa::*;
use crate::devices::Spec;
use crate::nic::port::Layer;
use crate::nic::regions::{LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};
use crate::uverbs::transitions::{
    CAPACITY, CURRENT_STATE, NOTIFY_DRAINED, PKEY_INDEX, PORT, QKEY, RNR_RETRY, SQ_PSN, STATE,
};

pub(super) use crate::abi::efa::{
    EFA_QUERY_DEVICE_CAPS_COMP_CNTR as COUNTERS,
    EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS as CQ_NOTIFICATIONS,
    EFA_QUERY_DEVICE_CAPS_CQ_WITH_EXT_MEM as EXTERNAL_CQ_MEMORY,
    EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID as SOURCE_GID,
    EFA_QUERY_DEVICE_CAPS_DATA_POLLING_128 as ORDERED_128_BYTES,
    EFA_QUERY_DEVICE_CAPS_RDMA_READ as READ, EFA_QUERY_DEVICE_CAPS_RDMA_WRITE as WRITE,
    EFA_QUERY_DEVICE_CAPS_RNR_RETRY as RNR_RETRIES,
    EFA_QUERY_DEVICE_CAPS_SQ_64_BIT_REQ_ID as WIDE_IDS,
    EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV as UNSOLICITED_WRITE,
};

const BASIC: u32 = RNR_RETRIES | CQ_NOTIFICATIONS | SOURCE_GID;
const RDMA: u32 = BASIC | READ | WRITE | ORDERED_128_BYTES | UNSOLICITED_WRITE | EXTERNAL_CQ_MEMORY;

/// The longest send: one packet.
pub(super) const MAX_SEND: u32 = 8928;
pub(super) const MAX_SEND_SGE: u32 = 2;
pub(super) const MAX_RECV_SGE: u32 = 3;
pub(super) const MAX_RECV_DESCRIPTORS: u32 = 32768;
/// How much of the send ring one doorbell may announce.
pub(super) const MAX_BATCH_BYTES: u32 = 16 * 64;
const MAX_QPS: u32 = 256;

#[derive(Clone, Copy)]
pub(super) struct Profile {
    part: u32,
    capabilities: u32,
    pub max_send_wr: u32,
    pub max_inline: u32,
    pub max_rdma: u32,
    /// Whether a CQ without a completion channel has a doorbell.
    pub all_cqs_ring: bool,
    /// How many rings a CQ has. A QP's number chooses the one for its completions.
    pub sub_cqs: u32,
}

const NEWEST: Profile = Profile {
    // Later parts exist, but rdma-core 44 does not recognise them in sysfs.
    part: 0xefa2,
    capabilities: RDMA | COUNTERS | WIDE_IDS,
    max_send_wr: 4096,
    max_inline: 80,
    max_rdma: 1 << 30,
    all_cqs_ring: true,
    sub_cqs: 1,
};
const NO_COUNTERS: Profile = Profile { capabilities: RDMA, max_inline: 32, ..NEWEST };
const NO_WRITE: Profile =
    Profile { part: 0xefa1, capabilities: BASIC | READ, all_cqs_ring: false, ..NO_COUNTERS };
const NO_RDMA: Profile =
    Profile { part: 0xefa0, capabilities: BASIC, max_rdma: 0, sub_cqs: 2, ..NO_WRITE };

pub(super) const PROFILES: &[(&str, Profile)] = &[
    ("newest", NEWEST),
    ("no-counters", NO_COUNTERS),
    ("no-write", NO_WRITE),
    ("no-rdma", NO_RDMA),
];

impl Profile {
    pub fn has(&self, capability: u32) -> bool {
        self.capabilities & capability != 0
    }

    /// The size of the largest send ring.
    pub fn send_ring_bytes(&self) -> u32 {
        self.max_send_wr * 64
    }

    pub fn spec(&self) -> Spec {
        let access = |capability, flag| if self.has(capability) { flag } else { 0 };
        let common = STATE | PKEY_INDEX | PORT | QKEY | SQ_PSN | RNR_RETRY;
        Spec {
            name_prefix: "efa_",
            kernel_driver: "efa",
            driver_id: 17,
            // `IBV_NODE_UNSPECIFIED`.
            node_type: 7,
            pci_vendor: 0x1d0f,
            pci_device: self.part,
            vendor_id: 0x1d0f,
            layer: Layer::Unspecified,
            ports: Some(1),
            // 4X EDR, which is how the driver spells 100 Gb/s.
            width_and_speed: (2, 32),
            comp_vectors: 4,
            max_message: MAX_SEND,
            max_mr_size: 192 << 30,
            max_pd: 256,
            max_mr: 1 << 18,
            // The last number stands for an unknown sender.
            max_ah: u16::MAX.into(),
            max_cq: 2 * MAX_QPS,
            max_cqe: 1 << 20,
            max_qp: MAX_QPS,
            max_qp_wr: self.max_send_wr,
            max_sge: MAX_SEND_SGE,
            max_sge_rd: self.has(READ).into(),
            key_mask: 0xff_ffff,
            access_flags: LOCAL_WRITE | access(READ, REMOTE_READ) | access(WRITE, REMOTE_WRITE),
            qp_numbers: 0..MAX_QPS,
            reuses_qp_numbers: true,
            flushes_at_destroy: true,
            unmodifiable: !(common | CURRENT_STATE | NOTIFY_DRAINED),
            unqueryable: !(common | CAPACITY),
            ..Spec::default()
        }
    }

    pub fn context(&self) -> efa_ibv_alloc_ucontext_resp {
        efa_ibv_alloc_ucontext_resp {
            cmds_supp_udata_mask: EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE
                | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH,
            sub_cqs_per_cq: self.sub_cqs as u16,
            inline_buf_size: EFA_IO_TX_DESC_INLINE_MAX_SIZE as u16,
            max_llq_size: self.send_ring_bytes(),
            max_tx_batch: (MAX_BATCH_BYTES / 64) as u16,
            min_sq_wr: 32,
            inline_buf_size_ex: self.max_inline as u16,
            ..Default::default()
        }
    }

    pub fn device(&self) -> efa_ibv_ex_query_device_resp {
        efa_ibv_ex_query_device_resp {
            comp_mask: 0,
            max_sq_wr: self.max_send_wr,
            max_rq_wr: MAX_RECV_DESCRIPTORS,
            max_sq_sge: MAX_SEND_SGE as u16,
            max_rq_sge: MAX_RECV_SGE as u16,
            max_rdma_size: self.max_rdma,
            device_caps: self.capabilities,
        }
    }
}
