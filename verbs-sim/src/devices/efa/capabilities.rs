//! The generations of EFA, and their limits.

use crate::devices::Spec;
use crate::nic::port::Layer;
use crate::nic::regions::{LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};
use crate::sys::Record;
use crate::uverbs::transitions::{
    CAPACITY, CURRENT_STATE, NOTIFY_DRAINED, PKEY_INDEX, PORT, QKEY, RNR_RETRY, SQ_PSN, STATE,
};

// The capability bits of `efa_ibv_ex_query_device_resp`.
pub(super) const READ: u32 = 1;
const RNR_RETRIES: u32 = 1 << 1;
const CQ_NOTIFICATIONS: u32 = 1 << 2;
const SOURCE_GID: u32 = 1 << 3;
const ORDERED_128_BYTES: u32 = 1 << 4;
pub(super) const WRITE: u32 = 1 << 5;
pub(super) const UNSOLICITED_WRITE: u32 = 1 << 6;
pub(super) const EXTERNAL_CQ_MEMORY: u32 = 1 << 7;
pub(super) const COUNTERS: u32 = 1 << 8;
pub(super) const WIDE_IDS: u32 = 1 << 9;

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

    /// An `efa_ibv_alloc_ucontext_resp`.
    pub fn context(&self) -> [u8; 24] {
        let mut response = Record::new();
        // Driver data for device queries and address handles; the sub-CQs; the narrow inline size.
        response.u32(4, 3).u16(8, self.sub_cqs as u16).u16(10, 32).u32(12, self.send_ring_bytes());
        // The most 64-byte entries for one doorbell, and the shortest send queue.
        response.u16(16, (MAX_BATCH_BYTES / 64) as u16);
        response.u16(18, 32).u16(20, self.max_inline as u16).0
    }

    /// An `efa_ibv_ex_query_device_resp`.
    pub fn device(&self) -> [u8; 24] {
        let mut response = Record::new();
        response.u32(4, self.max_send_wr).u32(8, MAX_RECV_DESCRIPTORS);
        response.u16(12, MAX_SEND_SGE as u16).u16(14, MAX_RECV_SGE as u16);
        response.u32(16, self.max_rdma).u32(20, self.capabilities).0
    }
}
