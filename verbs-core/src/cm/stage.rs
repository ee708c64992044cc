//! What the kernel's events mean for a connection, and when its peer must be told of the end.

use super::{ConnectionEvent, sys};

/// How far a connection has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// This side has accepted on InfiniBand or RoCE, and has not seen the peer's confirmation (RTU).
    /// Until the kernel has that, `rdma_disconnect` succeeds and sends nothing.
    Unconfirmed,
    /// As `Unconfirmed`, and the user has disconnected.
    UnconfirmedEnding,
    Open,
    /// The user has disconnected, and the peer has not answered.
    Ending,
    /// The connection is over, and `Disconnected` is yet to be reported.
    EndUnreported,
    Ended,
}

/// What to do about an event.
#[derive(Debug, PartialEq)]
pub(super) struct Step {
    pub(super) report: ConnectionEvent,
    /// Whether to call `rdma_disconnect` first.
    pub(super) disconnect: bool,
}

impl Stage {
    /// The stage after the user's disconnect, unless there is nothing to do for one.
    pub(super) fn after_disconnect(self) -> Option<Self> {
        match self {
            Self::Unconfirmed => Some(Self::UnconfirmedEnding),
            Self::Open => Some(Self::Ending),
            Self::UnconfirmedEnding | Self::Ending | Self::EndUnreported | Self::Ended => None,
        }
    }

    /// Takes the event that is due without one from the kernel, if there is one.
    pub(super) fn take_unreported(&mut self) -> Option<ConnectionEvent> {
        (*self == Self::EndUnreported).then(|| {
            *self = Self::Ended;
            ConnectionEvent::Disconnected
        })
    }

    /// Takes account of an event from the kernel.
    pub(super) fn advance(&mut self, kind: sys::rdma_cm_event_type) -> Option<Step> {
        use ConnectionEvent::{Disconnected, Established};
        let (next, report, disconnect) = match (*self, kind) {
            (Self::EndUnreported | Self::Ended, _) => return None,
            (Self::Unconfirmed, sys::RDMA_CM_EVENT_ESTABLISHED) => (Self::Open, Established, false),
            (Self::UnconfirmedEnding, sys::RDMA_CM_EVENT_ESTABLISHED) => {
                (Self::Ending, Established, true)
            }
            (stage, sys::RDMA_CM_EVENT_ESTABLISHED) => (stage, Established, false),
            // Only a peer that has confirmed can disconnect. The kernel drops a confirmation that
            // the disconnect request (DREQ) has overtaken.
            (Self::Unconfirmed | Self::UnconfirmedEnding, sys::RDMA_CM_EVENT_DISCONNECTED) => {
                (Self::EndUnreported, Established, true)
            }
            // On InfiniBand the peer waits for an answer (DREP), even if this side has disconnected.
            (
                _,
                sys::RDMA_CM_EVENT_DISCONNECTED
                | sys::RDMA_CM_EVENT_REJECTED
                | sys::RDMA_CM_EVENT_UNREACHABLE
                | sys::RDMA_CM_EVENT_CONNECT_ERROR
                | sys::RDMA_CM_EVENT_DEVICE_REMOVAL,
            ) => (Self::Ended, Disconnected, true),
            _ => return None,
        };
        *self = next;
        Some(Step { report, disconnect })
    }
}

#[cfg(test)]
mod tests {
    use super::ConnectionEvent::{Disconnected, Established};
    use super::sys::*;
    use super::*;

    const LIVE: [Stage; 4] =
        [Stage::Unconfirmed, Stage::UnconfirmedEnding, Stage::Open, Stage::Ending];

    fn step(report: ConnectionEvent, disconnect: bool) -> Option<Step> {
        Some(Step { report, disconnect })
    }

    #[test]
    fn an_early_disconnect_is_sent_with_the_confirmation() {
        let mut stage = Stage::Unconfirmed.after_disconnect().unwrap();
        assert_eq!(stage.after_disconnect(), None);
        assert_eq!(stage.advance(RDMA_CM_EVENT_ESTABLISHED), step(Established, true));
        assert_eq!(stage.after_disconnect(), None);
        assert_eq!(stage.advance(RDMA_CM_EVENT_DISCONNECTED), step(Disconnected, true));
    }

    #[test]
    fn a_confirmation_alone_disconnects_nothing() {
        for mut stage in [Stage::Unconfirmed, Stage::Open] {
            assert_eq!(stage.advance(RDMA_CM_EVENT_ESTABLISHED), step(Established, false));
            assert_eq!((stage, stage.take_unreported()), (Stage::Open, None));
        }
    }

    #[test]
    fn a_disconnect_that_overtakes_the_confirmation_is_answered_and_reports_both() {
        for mut stage in [Stage::Unconfirmed, Stage::UnconfirmedEnding] {
            assert_eq!(stage.advance(RDMA_CM_EVENT_DISCONNECTED), step(Established, true));
            assert_eq!(stage.after_disconnect(), None);
            assert_eq!(stage.take_unreported(), Some(Disconnected));
            assert_eq!(stage.take_unreported(), None);
        }
    }

    #[test]
    fn a_failure_is_the_last_event_and_no_confirmation() {
        for mut stage in LIVE {
            assert_eq!(stage.advance(RDMA_CM_EVENT_ADDR_CHANGE), None);
            assert_eq!(stage.advance(RDMA_CM_EVENT_REJECTED), step(Disconnected, true));
            assert_eq!(stage.take_unreported(), None);
            assert_eq!(stage.advance(RDMA_CM_EVENT_ESTABLISHED), None);
            assert_eq!(stage.advance(RDMA_CM_EVENT_DISCONNECTED), None);
        }
    }
}
