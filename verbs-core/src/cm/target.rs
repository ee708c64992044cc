//! The queue pair that a connection is for.

use super::CmOptions;
use super::id::{Id, Offer};
use crate::ah::AhAttr;
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::qp::{Qp, QpState, Transport, timeout_code};
use crate::worker::{QpId, Worker};
use sealed::Key;

/// An RC queue pair for the manager to connect: `(&mut Worker, QpId)`, or a raw `&Qp`.
///
/// Of its spec, the depths, the access rights, the retries, their timers and `max_reads` apply, and so
/// do a traffic class, service level, hop limit and flow label that it sets. The port, the GID, the
/// P_Key and the MTU are the manager's choice. On InfiniBand so is the service level, which the subnet
/// manager may need to keep its routes free of deadlocks. ECE is not negotiated.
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
    qp.note_peer_socket(id.peer_addr());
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
    let timeout = id.options().ack_timeout.map_or(settings.timeout_code(), timeout_code);
    for state in [QpState::INIT, QpState::RTR, QpState::RTS] {
        let mut attr = id.qp_attr(state)?;
        // On iWARP the kernel takes the last step itself.
        if attr.state.is_none() {
            continue;
        }
        attr.access = attr.access.map(|allowed| allowed & qp.access());
        attr.path = attr.path.map(|path| adjust(path, qp, id.options()));
        for (field, own) in [
            (&mut attr.max_dest_rd_atomic, reads_in),
            (&mut attr.max_rd_atomic, reads_out),
            (&mut attr.min_rnr_timer, settings.rnr_timer_code(peer_waits)),
            (&mut attr.timeout, timeout),
            (&mut attr.retry_cnt, settings.retries),
            (&mut attr.rnr_retry, settings.rnr_retries),
        ] {
            *field = field.and(Some(own));
        }
        qp.modify(&attr)?;
    }
    Ok(())
}

/// The manager's path, with what the program or else the operator has chosen for this side's packets.
fn adjust(mut path: AhAttr, qp: &Qp, options: &CmOptions) -> AhAttr {
    let settings = &qp.spec().0;
    // A subnet manager may need its own level, to keep its routes free of deadlocks.
    if qp.link_layer != crate::LinkLayer::INFINIBAND {
        let level = settings.service_level.or(settings.inherited.service_level);
        path.service_level = level.unwrap_or(path.service_level);
    }
    if let Some(route) = &mut path.grh {
        let class = settings.traffic_class.or(options.type_of_service);
        route.traffic_class =
            class.or(settings.inherited.traffic_class).unwrap_or(route.traffic_class);
        route.hop_limit = settings.hop_limit.unwrap_or(route.hop_limit);
        route.flow_label = settings.flow_label.unwrap_or(route.flow_label);
    }
    path
}

/// The lower of two sides' limits on reads, each way.
pub(super) fn agree(own: (u8, u8), allowed: (u8, u8)) -> (u8, u8) {
    (own.0.min(allowed.0), own.1.min(allowed.1))
}
