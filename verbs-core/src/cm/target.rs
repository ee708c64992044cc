//! The queue pair that a connection is for.

use super::id::{Id, Offer};
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::qp::{Qp, QpState, Transport};
use crate::worker::{QpId, Worker};
use sealed::Key;

/// An RC queue pair for the manager to connect: `(&mut Worker, QpId)`, or a raw `&Qp`.
///
/// Of its spec, the depths, the access rights, the retries, their timers and `max_reads` apply. The
/// port, the GID, the MTU and the rest of the path are the manager's choice.
///
/// A target lends its queue pair to the manager alone:
///
/// ```compile_fail,E0061
/// fn reset(target: impl verbs_core::cm::Target) {
///     let _ = target.qp().map(|qp| qp.modify(&verbs_core::QpAttr::to(verbs_core::QpState::RESET)));
/// }
/// ```
pub trait Target: sealed::Queue {}

pub(super) mod sealed {
    use super::{Qp, Result};

    /// Generic code can call the methods of a trait that it cannot name, and must not get at a
    /// worker's queue pair. It cannot make one of these.
    #[derive(Debug)]
    pub struct Key(pub(in crate::cm) ());

    pub trait Queue {
        fn qp(&self, _: Key) -> Result<&Qp>;

        /// Runs `connect`, after which the queue pair may send.
        fn connect_with(&mut self, _: Key, connect: impl FnOnce(&Qp) -> Result<()>) -> Result<()>;
    }
}

pub(super) const KEY: Key = Key(());

impl Target for &Qp {}

impl sealed::Queue for &Qp {
    fn qp(&self, _: Key) -> Result<&Qp> {
        Ok(self)
    }

    fn connect_with(&mut self, _: Key, connect: impl FnOnce(&Qp) -> Result<()>) -> Result<()> {
        connect(self)
    }
}

impl Target for (&mut Worker, QpId) {}

impl sealed::Queue for (&mut Worker, QpId) {
    fn qp(&self, _: Key) -> Result<&Qp> {
        self.0.qp(self.1)
    }

    fn connect_with(&mut self, _: Key, connect: impl FnOnce(&Qp) -> Result<()>) -> Result<()> {
        self.0.connect_with(self.1, connect)
    }
}

/// Checks that `id` can connect `qp`, and describes it to the peer.
pub(super) fn offer<'a>(id: &Id, qp: &Qp, private_data: &'a [u8]) -> Result<Offer<'a>> {
    let (context, settings) = (qp.context(), &qp.spec().0);
    if context.name() != id.device_name() {
        let cause = format!("the QP is on this device, and the connection on {}", id.device_name());
        let error = context.error(ErrorKind::WrongDomain, cause);
        return Err(error.with_remedy("open the device that `device_name` gives"));
    }
    if settings.transport != Transport::Rc {
        let cause = format!("the connection manager connects RC, not {}", settings.transport);
        return Err(context.error(ErrorKind::InvalidInput, cause));
    }
    qp.reserve_for_manager()?;
    Ok(Offer {
        qp_num: qp.qp_num(),
        srq: qp.has_srq(),
        reads: qp.max_reads(),
        retries: settings.retries,
        rnr_retries: settings.rnr_retries,
        private_data,
    })
}

/// Takes `qp` to RTS along the path that `id` has agreed on, with these limits on reads.
pub(super) fn bring_up(id: &mut Id, qp: &Qp, (reads_in, reads_out): (u8, u8)) -> Result<()> {
    let settings = &qp.spec().0;
    // The manager suggests the retries that the peer has offered, which are also its own.
    let peer_waits = settings.waits_for_receives
        && id.qp_attr(QpState::RTS)?.rnr_retry == Some(crate::qp::FOR_EVER);
    for state in [QpState::INIT, QpState::RTR, QpState::RTS] {
        let mut attr = id.qp_attr(state)?;
        // On iWARP the kernel takes the last step itself.
        if attr.state.is_none() {
            continue;
        }
        attr.access = attr.access.map(|allowed| allowed & qp.access());
        for (field, own) in [
            (&mut attr.max_dest_rd_atomic, reads_in),
            (&mut attr.max_rd_atomic, reads_out),
            (&mut attr.min_rnr_timer, settings.rnr_timer_code(peer_waits)),
            (&mut attr.timeout, settings.timeout_code()),
            (&mut attr.retry_cnt, settings.retries),
            (&mut attr.rnr_retry, settings.rnr_retries),
        ] {
            *field = field.and(Some(own));
        }
        qp.modify(&attr)?;
    }
    Ok(())
}

/// The lower of two sides' limits on reads, each way.
pub(super) fn agree(own: (u8, u8), allowed: (u8, u8)) -> (u8, u8) {
    (own.0.min(allowed.0), own.1.min(allowed.1))
}
