//! The values that go into a device's controls, and come out of them.

use std::net::Ipv6Addr;

/// How a request fails. Each is the `ibv_wc_status` of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// `IBV_WC_LOC_LEN_ERR`.
    LocalLength,
    /// `IBV_WC_LOC_QP_OP_ERR`.
    LocalQpOperation,
    /// `IBV_WC_LOC_PROT_ERR`.
    LocalProtection,
    /// `IBV_WC_WR_FLUSH_ERR`.
    Flushed,
    /// `IBV_WC_BAD_RESP_ERR`.
    BadResponse,
    /// `IBV_WC_REM_INV_REQ_ERR`.
    RemoteInvalidRequest,
    /// `IBV_WC_REM_ACCESS_ERR`.
    RemoteAccess,
    /// `IBV_WC_REM_OP_ERR`.
    RemoteOperation,
    /// `IBV_WC_RETRY_EXC_ERR`.
    RetryExceeded,
    /// `IBV_WC_RNR_RETRY_EXC_ERR`.
    RnrRetryExceeded,
    /// `IBV_WC_REM_ABORT_ERR`.
    RemoteAborted,
    /// The peer has no such QP: `IBV_WC_REM_INV_RD_REQ_ERR` on EFA, `IBV_WC_RETRY_EXC_ERR` on mlx5.
    BadDestination,
    /// The peer has never answered, as behind a wrong security group: vendor code 15 on EFA,
    /// `IBV_WC_RETRY_EXC_ERR` on mlx5.
    Unreachable,
}

impl Status {
    pub(crate) fn is_local(self) -> bool {
        matches!(
            self,
            Self::LocalLength | Self::LocalQpOperation | Self::LocalProtection | Self::Flushed
        )
    }
}

/// The protocol that a GID speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_gid_type")]
pub enum GidKind {
    /// InfiniBand's, and EFA's.
    InfiniBand = 0,
    /// RoCE v1.
    RoceV1 = 1,
    /// RoCE v2.
    RoceV2 = 2,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Gid {
    /// The GID. Other devices find its port by the last two bytes.
    pub address: Ipv6Addr,
    /// The protocol that it speaks.
    pub kind: GidKind,
}

impl Gid {
    /// An entry with this address and protocol.
    pub fn new(address: Ipv6Addr, kind: GidKind) -> Self {
        Self { address, kind }
    }
}

/// The command that a fault struck.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedCommand {
    /// The verb without its prefix:
    ///
    /// | For | Names |
    /// |---|---|
    /// | opening | `get_context`, `alloc_async_fd` |
    /// | queries | `query_device`, `query_port`, `query_port_speed`, `query_gid`, `query_gid_table` |
    /// | domains and addresses | `alloc_pd`, `dealloc_pd`, `create_ah`, `destroy_ah` |
    /// | memory | `reg_mr`, `reg_dmabuf_mr`, `advise_mr`, `dereg_mr` |
    /// | CQs | `create_comp_channel`, `create_cq`, `resize_cq`, `destroy_cq` |
    /// | QPs | `create_qp`, `modify_qp`, `query_qp`, `destroy_qp` |
    /// | SRQs | `create_srq`, `modify_srq`, `query_srq`, `destroy_srq` |
    /// | the connection manager's ids | `cm_create_id`, `cm_set_option`, `cm_migrate_id`, `cm_destroy_id` |
    /// | its addresses | `cm_bind_addr`, `cm_resolve_addr`, `cm_resolve_route`, `cm_query_route` |
    /// | its connections | `cm_listen`, `cm_connect`, `cm_accept`, `cm_reject`, `cm_establish`, `cm_notify`, `cm_init_qp_attr`, `cm_disconnect` |
    /// | its events | `cm_get_event`, which counts only when there is one |
    /// | any other, such as a vendor's own | `other` |
    ///
    /// A vendor's command has its [own name](Self::own_name) here if the fault was aimed at that.
    pub name: &'static str,
    /// As `name`, but it tells the vendors' commands apart:
    ///
    /// | Model | Names |
    /// |---|---|
    /// | mlx5 | `alloc_uar`, `destroy_uar` |
    /// | mlx5 with DEVX | `devx_general_cmd`, `query_eqn`, `create_devx_obj`, `modify_devx_obj`, `query_devx_obj`, `destroy_devx_obj`, `reg_umem`, `dereg_umem` |
    /// | EFA | `query_mr`, `query_comp_cntr_caps`, `create_comp_cntr`, `modify_comp_cntr`, `attach_comp_cntr`, `destroy_comp_cntr` |
    /// | hbl | `query_port_ex`, `set_port_ex`, `create_usr_fifo`, `destroy_usr_fifo`, `create_encap`, `destroy_encap` |
    ///
    /// A command that the device does not know is `other` here too.
    pub own_name: &'static str,
    /// What it failed with.
    pub errno: i32,
}

/// A kind of object that the kernel keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ObjectKind {
    /// An open of the device.
    Context,
    /// A protection domain.
    ProtectionDomain,
    /// A memory region.
    MemoryRegion,
    /// An address handle. On InfiniBand libmlx5 makes these without the kernel.
    AddressHandle,
    /// A completion channel.
    CompletionChannel,
    /// A completion queue.
    CompletionQueue,
    /// A queue pair.
    QueuePair,
    /// A shared receive queue.
    SharedReceiveQueue,
    /// A vendor's own, such as mlx5's `uar`, which libmlx5 keeps until the context closes.
    Vendor(&'static str),
}

/// An object that has not been destroyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveObject {
    /// What it is.
    pub kind: ObjectKind,
    /// The `handle` of its C structure.
    pub handle: u32,
    /// A QP's number, a region's key, or an indirect key with a tag of 0; otherwise 0.
    pub number: u32,
}

/// Something that a device saw, in the bytes that it saw.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trace {
    /// The latest write to a send doorbell register of mlx5.
    #[non_exhaustive]
    Doorbell {
        /// The QP that the write names.
        qp: u32,
        /// The register's place in its UAR page.
        offset: usize,
        /// 8 bytes, or a BlueFlame copy in multiples of 64.
        bytes: Vec<u8>,
    },
    /// The send counter of a doorbell record, found changed after a doorbell.
    #[non_exhaustive]
    DoorbellRecord {
        /// The record's QP.
        qp: u32,
        /// The whole word, in the host's byte order.
        value: u32,
    },
    /// A send WQE, as it was fetched.
    #[non_exhaustive]
    Wqe {
        /// Its QP.
        qp: u32,
        /// The send counter at its first block.
        index: u16,
        /// Its segments, joined up if they wrapped round the ring.
        bytes: Vec<u8>,
    },
    /// The latest write to the register that arms the CQs of mlx5.
    #[non_exhaustive]
    Arm {
        /// The CQ that the write names, by the number that `mlx5dv_init_obj` gives.
        cq: u32,
        /// The write.
        bytes: [u8; 8],
        /// The arming word of that CQ's doorbell record, in the host's byte order.
        record: u32,
    },
    /// A write to the send doorbell of an EFA QP.
    #[non_exhaustive]
    SendDoorbell {
        /// The QP.
        qp: u32,
        /// The write: a count of entries.
        value: u32,
    },
    /// A descriptor in the receive ring of an EFA QP, when the device found it announced.
    #[non_exhaustive]
    RecvDescriptor {
        /// The QP.
        qp: u32,
        /// The count of descriptors before it.
        index: u16,
        /// Its 16 bytes.
        bytes: Vec<u8>,
    },
    /// A write to the receive doorbell of an EFA QP.
    #[non_exhaustive]
    RecvDoorbell {
        /// The QP.
        qp: u32,
        /// The write: a count of descriptors.
        value: u32,
    },
    /// A write to the doorbell of an EFA CQ.
    #[non_exhaustive]
    CqDoorbell {
        /// The `handle` of the CQ.
        cq: u32,
        /// The write: the consumer's count, the count of events, and the bit that arms.
        value: u32,
    },
}
