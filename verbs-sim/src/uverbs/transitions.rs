//! Which changes of state a QP may make, and which attributes each one needs and allows.

use crate::nic::qp::Service::{self, Dci, Dct, Rc, Srd, Uc, Ud};
use crate::nic::qp::State::{self, Draining, Error, Init, Reset, Rtr, Rts, SendError};

// `ibv_qp_attr_mask`.
pub(crate) const STATE: u32 = 1;
pub(crate) const CURRENT_STATE: u32 = 1 << 1;
pub(crate) const NOTIFY_DRAINED: u32 = 1 << 2;
pub(crate) const ACCESS: u32 = 1 << 3;
pub(crate) const PKEY_INDEX: u32 = 1 << 4;
pub(crate) const PORT: u32 = 1 << 5;
pub(crate) const QKEY: u32 = 1 << 6;
pub(crate) const PATH: u32 = 1 << 7;
pub(crate) const MTU: u32 = 1 << 8;
pub(crate) const TIMEOUT: u32 = 1 << 9;
pub(crate) const RETRY_COUNT: u32 = 1 << 10;
pub(crate) const RNR_RETRY: u32 = 1 << 11;
pub(crate) const RQ_PSN: u32 = 1 << 12;
pub(crate) const MAX_RD_ATOMIC: u32 = 1 << 13;
pub(crate) const MIN_RNR_TIMER: u32 = 1 << 15;
pub(crate) const SQ_PSN: u32 = 1 << 16;
pub(crate) const MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
pub(crate) const CAPACITY: u32 = 1 << 19;
pub(crate) const DEST_QP: u32 = 1 << 20;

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
