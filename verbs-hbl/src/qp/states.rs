//! A queue pair's way from RESET to RTS, and what the driver does to it after a failure.

use verbs_core::provider::{ContextExt, ErrorExt, keep_with_qp, modify_qp_with};
use verbs_core::{Error, ErrorKind, Qp, QpAttr, QpState, Result};

use super::HblQpAttr;
use crate::HblPort;
use crate::port::{Resource, Share};
use crate::sys::Roomy;

/// How far a queue pair has come. libhbl's own record cannot be trusted: it outlives a reset.
#[derive(Debug)]
pub(super) struct Progress {
    pub port: HblPort,
    /// RESET, INIT, RTR or RTS; or UNKNOWN if a failure could not be cleared.
    state: QpState,
    /// Its place in the port's array, from INIT on.
    pub queue: Option<Share>,
    /// The numbers of the encapsulations that the core keeps for it.
    encaps: Vec<u32>,
}

impl Progress {
    pub fn new(port: HblPort) -> Self {
        Self { port, state: QpState::RESET, queue: None, encaps: Vec::new() }
    }

    /// Refuses `what` unless the queue pair is in one of `states`, and names the missing step.
    pub fn require(&self, what: &str, states: &[QpState]) -> Result<()> {
        if states.contains(&self.state) {
            return Ok(());
        }
        let remedy = match self.state {
            QpState::RESET => "take it to INIT first, with `start`",
            QpState::INIT if states[0] > QpState::INIT => "take it to RTR first, or `connect` it",
            QpState::RTR if states[0] > QpState::RTR => "take it to RTS first",
            _ => "`reset` it first",
        };
        let cause = format!("{what} needs {}, and the QP's state is {}", states[0], self.state);
        Err(self.port.context().error(ErrorKind::InvalidState, cause).with_remedy(remedy))
    }

    pub fn modify(&mut self, qp: &Qp, attr: &QpAttr, own: &HblQpAttr) -> Result<()> {
        let to = self.check(attr)?;
        let modify = self.port.context().functions().hbldv_modify_qp.get()?;
        let mut raw = Roomy::new(own.to_c(&self.port, to)?);
        let queue = (to == QpState::INIT).then(|| self.port.take(Resource::Queue)).transpose()?;
        if let (QpState::RTR | QpState::RTS, Some(encap)) = (to, &own.encap)
            && !self.encaps.contains(&encap.number())
        {
            self.encaps.push(encap.number());
            keep_with_qp(qp, encap.clone());
        }
        // SAFETY: this is the queue pair's own library's function, and `raw` is larger than any
        // release's struct.
        let moved = modify_qp_with(qp, "hbldv_modify_qp", attr, |qp, attr, mask| unsafe {
            modify(qp, attr, mask, raw.as_mut_ptr())
        });
        if let Err(error) = moved {
            return Err(self.recover(qp, to, error));
        }
        self.state = to;
        if to <= QpState::INIT {
            self.queue = queue;
        }
        Ok(())
    }

    /// Finds out where a failed move left the queue pair. The kernel's common code leaves it alone,
    /// the driver resets it, and libhbl can fail to map the queues of one that is already in RTS.
    fn recover(&mut self, qp: &Qp, to: QpState, error: Error) -> Error {
        if qp.state().is_ok_and(|now| now == self.state) {
            return error;
        }
        self.state = QpState::UNKNOWN;
        let reset = QpAttr::to(QpState::RESET);
        if to != QpState::RESET && self.modify(qp, &reset, &HblQpAttr::new()).is_ok() {
            return error.because("the QP is back in RESET, and has lost its number");
        }
        error.because("the QP's state is now unknown")
    }

    /// The state that `attr` moves to, if that move is possible and has what it needs.
    fn check(&self, attr: &QpAttr) -> Result<QpState> {
        macro_rules! unset {
            ($($field:ident),*) => {
                [$(attr.$field.is_none().then_some(stringify!($field))),*].to_vec()
            };
        }
        let (context, port) = (self.port.context(), self.port.number());
        let to =
            attr.state.ok_or_else(|| context.invalid("an hbl QP changes only with its state"))?;
        let (from, unset) = match to {
            QpState::RESET => return Ok(to),
            // From INIT the driver would swap the hardware QP, behind the back of a peer.
            QpState::INIT => (QpState::RESET, unset!(port, pkey_index, access)),
            QpState::RTR => (
                QpState::INIT,
                unset!(path, mtu, dest_qp_num, rq_psn, max_dest_rd_atomic, min_rnr_timer),
            ),
            QpState::RTS => {
                (QpState::RTR, unset!(timeout, retry_cnt, rnr_retry, sq_psn, max_rd_atomic))
            }
            // The driver reports success for ERR, and does nothing.
            _ => {
                let cause = format!("an hbl QP cannot be moved to {to}");
                let error = context.error(ErrorKind::Unsupported, cause);
                return Err(error.with_remedy("reset or close it"));
            }
        };
        self.require(&format!("a move to {to}"), &[from])?;
        let unset: Vec<_> = unset.into_iter().flatten().collect();
        if !unset.is_empty() {
            return Err(context.invalid(format!("a move to {to} needs {}", unset.join(", "))));
        }
        let mut ports = [attr.port, attr.path.map(|path| path.port)].into_iter().flatten();
        if let Some(other) = ports.find(|&other| other != port) {
            return Err(context.invalid(format!("the QP's CQ is on port {port}, not on {other}")));
        }
        if let Some(mtu) = attr.mtu.filter(|mtu| mtu.bytes() == 0) {
            return Err(context.invalid(format!("the MTU is {mtu}")));
        }
        context.require_within("timeout", attr.timeout.unwrap_or(0).into(), 0, 31)?;
        Ok(to)
    }
}
