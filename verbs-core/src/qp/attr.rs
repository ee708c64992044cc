//! The attributes of a queue pair, for modifying and querying it.

use std::ffi::c_int;
use std::fmt;

use super::Transport;
use crate::ah::AhAttr;
use crate::device::Mtu;
use crate::memory::Access;
use crate::sys;

crate::__open_enum! {
    /// The state of a queue pair.
    #[doc(alias = "ibv_qp_state")]
    pub struct QpState(u32) {
        /// New; it takes no requests.
        RESET = sys::IBV_QPS_RESET => "RESET",
        /// It takes receives.
        INIT = sys::IBV_QPS_INIT => "INIT",
        /// Ready to receive.
        RTR = sys::IBV_QPS_RTR => "RTR",
        /// Ready to send.
        RTS = sys::IBV_QPS_RTS => "RTS",
        /// The send queue is draining or drained.
        SQD = sys::IBV_QPS_SQD => "SQD",
        /// The send queue of an unreliable transport has failed.
        SQE = sys::IBV_QPS_SQE => "SQE",
        /// It has failed, and flushes its requests.
        ERROR = sys::IBV_QPS_ERR => "ERR",
        UNKNOWN = sys::IBV_QPS_UNKNOWN => "unknown",
    }
}

/// A line is `field: Type = C mask bit, C field, to C, from C`.
macro_rules! attributes {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $bit:ident, $c:ident, $to:expr, $from:expr;)*) => {
        /// Attributes of a queue pair. Those that are set make up the mask of a modify.
        ///
        /// Timers and retry counts are in the specification's codes, as in C.
        #[doc(alias = "ibv_qp_attr")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct QpAttr {
            $($(#[$doc])* pub $name: Option<$type>,)*
        }

        impl QpAttr {
            $(
                $(#[$doc])*
                #[must_use]
                pub fn $name(self, value: $type) -> Self {
                    Self { $name: Some(value), ..self }
                }
            )*

            pub(crate) fn to_c(self) -> (sys::ibv_qp_attr, c_int) {
                let (mut attr, mut mask) = (sys::ibv_qp_attr::default(), 0);
                $(if let Some(value) = self.$name {
                    attr.$c = $to(value);
                    mask |= sys::$bit;
                })*
                (attr, mask as c_int)
            }

            pub(crate) fn from_c(attr: &sys::ibv_qp_attr, mask: u32) -> Self {
                Self { $($name: (mask & sys::$bit != 0).then(|| $from(attr.$c)),)* }
            }
        }

        /// Lists the attributes that are set.
        impl fmt::Display for QpAttr {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut set = f.debug_map();
                $(if let Some(value) = &self.$name {
                    set.entry(&format_args!(stringify!($name)), value);
                })*
                set.finish()
            }
        }
    };
}

use std::convert::identity as same;

attributes! {
    /// The state.
    state: QpState = IBV_QP_STATE, qp_state, QpState::raw, QpState::from_raw;
    /// The local port.
    port: u8 = IBV_QP_PORT, port_num, same, same;
    /// The slot of the partition key.
    pkey_index: u16 = IBV_QP_PKEY_INDEX, pkey_index, same, same;
    /// What peers may do through this queue pair.
    access: Access = IBV_QP_ACCESS_FLAGS, qp_access_flags, |a: Access| a.bits(), Access::from_bits_retain;
    /// The key that incoming datagrams must carry.
    qkey: u32 = IBV_QP_QKEY, qkey, same, same;
    /// The path to the peer.
    path: AhAttr = IBV_QP_AV, ah_attr, AhAttr::to_c, |path| AhAttr::from_c(&path);
    /// The path's MTU.
    mtu: Mtu = IBV_QP_PATH_MTU, path_mtu, Mtu::raw, Mtu::from_raw;
    /// The peer's QP number.
    dest_qp_num: u32 = IBV_QP_DEST_QPN, dest_qp_num, same, same;
    /// The next packet sequence number to receive.
    rq_psn: u32 = IBV_QP_RQ_PSN, rq_psn, same, same;
    /// The next packet sequence number to send.
    sq_psn: u32 = IBV_QP_SQ_PSN, sq_psn, same, same;
    /// How many reads and atomics it has under way at once.
    max_rd_atomic: u8 = IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, same, same;
    /// How many of the peer's reads and atomics it serves at once.
    max_dest_rd_atomic: u8 = IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, same, same;
    /// How long the peer waits when no receive is posted, 0 to 31.
    min_rnr_timer: u8 = IBV_QP_MIN_RNR_TIMER, min_rnr_timer, same, same;
    /// How long it waits for an acknowledgement: 4.096 µs times two to this power. 0 is for ever.
    timeout: u8 = IBV_QP_TIMEOUT, timeout, same, same;
    /// Retries after a timeout, 0 to 7.
    retry_cnt: u8 = IBV_QP_RETRY_CNT, retry_cnt, same, same;
    /// Retries when the peer has no receive, 0 to 6. 7 is for ever.
    rnr_retry: u8 = IBV_QP_RNR_RETRY, rnr_retry, same, same;
    /// Whether a move to `SQD` raises an event once the queue has drained.
    notify_drained: bool = IBV_QP_EN_SQD_ASYNC_NOTIFY, en_sqd_async_notify, u8::from, |on| on != 0;
}

impl QpAttr {
    /// No attributes.
    pub fn new() -> Self {
        Self::default()
    }

    /// A move to `state`.
    pub fn to(state: QpState) -> Self {
        Self::new().state(state)
    }
}

/// The attributes that a transport has. The EFA and DC drivers refuse a query for any other.
pub(super) fn query_mask(transport: Transport) -> u32 {
    use sys::*;
    let all = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX;
    let datagram = all | IBV_QP_QKEY | IBV_QP_SQ_PSN;
    let responder = all | IBV_QP_ACCESS_FLAGS | IBV_QP_AV | IBV_QP_PATH_MTU;
    let connected = responder | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_SQ_PSN;
    let retrying = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    match transport {
        Transport::Rc => connected | retrying | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        Transport::Uc => connected,
        Transport::Ud => datagram,
        Transport::Srd => datagram | IBV_QP_RNR_RETRY,
        Transport::Dci => all | retrying | IBV_QP_PATH_MTU | IBV_QP_SQ_PSN,
        Transport::Dct => responder | IBV_QP_MIN_RNR_TIMER,
    }
}
