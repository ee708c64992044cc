//! Attaching a counter to a queue pair.

use super::CompCntr;
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::qp::{Qp, QpState};
use crate::sys;

bitflags::bitflags! {
    /// The operations of a queue pair that a counter counts.
    #[doc(alias = "ibv_qp_attach_comp_cntr_op")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct CompCntrOps: u32 {
        /// Its sends.
        const SEND = sys::IBV_QP_ATTACH_COMP_CNTR_OP_SEND;
        /// Its receives.
        const RECV = sys::IBV_QP_ATTACH_COMP_CNTR_OP_RECV;
        /// Its RDMA reads.
        const READ = sys::IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_READ;
        /// Peers' RDMA reads through it.
        const REMOTE_READ = sys::IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_READ;
        /// Its RDMA writes.
        const WRITE = sys::IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE;
        /// Peers' RDMA writes through it.
        const REMOTE_WRITE = sys::IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE;
    }
}

crate::__display_flags!(CompCntrOps);

impl Qp {
    /// Has `counter` count `ops`, until the queue pair is destroyed. That must be in RESET or INIT,
    /// and each of its operations takes one counter. A spec's
    /// [`comp_cntr`](crate::QpSpec::comp_cntr) does this at creation, in a `Worker` too.
    ///
    /// # Errors
    /// `InvalidState` after INIT, and `Busy` if one of `ops` has a counter. `InvalidInput` if `ops` is
    /// empty, and `Unsupported` if the device cannot count it. `WrongDomain` if the counter is another
    /// context's.
    #[doc(alias = "ibv_qp_attach_comp_cntr", alias = "ibv_qp_attach_comp_cntr_attr")]
    pub fn attach_comp_cntr(&self, counter: &CompCntr, ops: CompCntrOps) -> Result<()> {
        let context = self.context();
        context.require_same(counter.context(), "counter")?;
        let (verb, attach) = context.verbs().ibv_qp_attach_comp_cntr.named()?;
        let refuse = |kind, cause: String| Err(context.error(kind, cause).with_verb(verb));
        if ops.is_empty() {
            return refuse(ErrorKind::InvalidInput, "there is no operation to count".into());
        }
        // libibverbs would silently drop the bits that it has no name for.
        let lacking = ops - (counter.0.caps.ops & CompCntrOps::all());
        if !lacking.is_empty() {
            return refuse(ErrorKind::Unsupported, format!("the device cannot count {lacking}"));
        }
        let state = self.known_state();
        if state > QpState::INIT {
            let cause = format!("a counter is attached in RESET or INIT, and the QP is in {state}");
            return refuse(ErrorKind::InvalidState, cause);
        }
        let mut attr = sys::ibv_qp_attach_comp_cntr_attr { comp_mask: 0, op_mask: ops.bits() };
        context
            // SAFETY: both objects are live and of this context, and `attr` is a local.
            .status(verb, || unsafe { attach(self.raw(), counter.0.handle.raw(), &mut attr) })
            .map_err(|error| match error.kind() {
                ErrorKind::Busy => {
                    error.because(format_args!("some of {ops} has a counter already"))
                }
                _ => error,
            })?;
        self.keep(Box::new(counter.clone()));
        Ok(())
    }
}
