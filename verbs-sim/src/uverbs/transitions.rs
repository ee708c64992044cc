//! Which changes of state a QP may make, and which attributes each one needs and allows.

use crate::nic::qp::Service::{self, Dci, Dct, Rc, Srd, Uc, Ud};
use crate::nic::qp::State::{self, Draining, Error, Init, Reset, Rtr, Rts, SendError};

pub(crate) use crate::abi::verbs::{
    IBV_QP_ACCESS_FLAGS as ACCESS, IBV_QP_AV as PATH, IBV_QP_CAP as CAPACITY,
    IBV_QP_CUR_STATE as CURRENT_STATE, IBV_QP_DEST_QPN as DEST_QP,
    IBV_QP_EN_SQD_ASYNC_NOTIFY as NOTIFY_DRAINED, IBV_QP_MAX_DEST_RD_ATOMIC as MAX_DEST_RD_ATOMIC,
    IBV_QP_MAX_QP_RD_ATOMIC as MAX_RD_ATOMIC, IBV_QP_MIN_RNR_TIMER as MIN_RNR_TIMER,
    IBV_QP_PATH_MTU as MTU, IBV_QP_PKEY_INDEX as PKEY_INDEX, IBV_QP_PORT as PORT,
    IBV_QP_QKEY as QKEY, IBV_QP_RETRY_CNT as RETRY_COUNT, IBV_QP_RNR_RETRY as RNR_RETRY,
    IBV_QP_RQ_PSN as RQ_PSN, IBV_QP_SQ_PSN as SQ_PSN, IBV_QP_STATE as STATE,
    IBV_QP_TIMEOUT as TIMEOUT,
};

pub(crate) const RETRIES: u32 = TIMEOUT | RETRY_COUNT | RNR_RETRY | MAX_RD_ATOMIC;

/// The required and the optional attributes, or `None` if there is no such transition.
fn attributes(service: Service, from: State, to: State) -> Option<(u32, u32)> {
    let key = match service {
        Rc | Uc | Dct => ACCESS,
        Ud | Srd => QKEY,
        Dci => 0,
    };
    let rnr_timer = if matches!(service, Rc | Dci) { MIN_RNR_TIMER } else { 0 };
    let while_running = CURRENT_STATE | key | rnr_timer;
    Some(match (service, from, to) {
        (_, Reset, Init) => (PKEY_INDEX | PORT | key, 0),
        // The mlx5 driver lets a target make these two moves and no other.
        (Dct, Init, Rtr) => (MIN_RNR_TIMER | PATH | MTU, 0),
        (Dct, ..) | (_, Reset, Error) => return None,
        (_, _, Reset | Error) => (0, 0),
        (_, Init, Init) => (0, PKEY_INDEX | PORT | key),
        (Rc, Init, Rtr) => {
            (PATH | MTU | DEST_QP | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER, PKEY_INDEX | key)
        }
        (Uc, Init, Rtr) => (PATH | MTU | DEST_QP | RQ_PSN, PKEY_INDEX | key),
        (Dci, Init, Rtr) => (MTU, PKEY_INDEX | PATH),
        (Ud | Srd, Init, Rtr) => (0, PKEY_INDEX | key),
        (Rc | Dci, Rtr, Rts) => (SQ_PSN | RETRIES, while_running),
        (Srd, Rtr, Rts) => (SQ_PSN, while_running | RNR_RETRY),
        (Uc | Ud, Rtr, Rts) => (SQ_PSN, while_running),
        (_, Rts | Draining | SendError, Rts) => (0, while_running),
        (Rc | Uc | Ud | Srd, Rts, Draining) => (0, NOTIFY_DRAINED),
        (Rc, Draining, Draining) => {
            (0, PKEY_INDEX | PATH | RETRIES | MAX_DEST_RD_ATOMIC | key | rnr_timer)
        }
        (_, Draining, Draining) => (0, PKEY_INDEX | key),
        _ => return None,
    })
}

pub(super) fn is_allowed(service: Service, from: State, to: State, mask: u32) -> bool {
    attributes(service, from, to).is_some_and(|(required, optional)| {
        mask & required == required && mask & !(required | optional | STATE) == 0
    })
}
