//! Asking the provider for a queue pair, and reading what it has granted.

use std::fmt;
use std::ptr::{self, NonNull};

use super::{Abilities, QpBuilder, QpCaps, Transport};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::handle::ObjectId;
use crate::sys::{self, inline};

/// A new queue pair, and its attributes as the provider has left them.
type Created = (NonNull<sys::ibv_qp>, sys::ibv_qp_init_attr_ex);

/// The largest WQE of any provider is at most this many times its smallest.
const WQE_SIZE_RATIO: u32 = 16;

impl QpBuilder {
    /// Creates the queue pair, without batches if the provider has none and none were asked for. The
    /// options must have passed their checks.
    pub(super) fn create(&self, id: ObjectId, abilities: &Abilities) -> Result<Created> {
        let settings = &self.spec.0;
        // A worker posts classically to the others, and libmana refuses batches with any errno.
        let is_proven = self.pd.context().quirks().is_proven || settings.vendor.is_some();
        let extended = abilities.extended && !self.classic && (is_proven || !self.in_worker);
        let may_be_classic = extended && self.send_ops.is_none() && settings.vendor.is_none();
        let mut attr = self.to_c(id, abilities, extended);
        let mut created = self.create_with_any_inline(attr);
        let refuses_batches = |error: &Error| error.kind() == ErrorKind::Unsupported || !is_proven;
        if may_be_classic && created.as_ref().is_err_and(refuses_batches) {
            attr = self.to_c(id, abilities, false);
            created = self.create_with_any_inline(attr);
        }
        created.map_err(|error| {
            self.blame_depth(error.because(Asked(settings.transport, attr.cap)), attr)
        })
    }

    /// Gives up the default inline data, if that is a guess and the provider refuses.
    fn create_with_any_inline(&self, mut attr: sys::ibv_qp_init_attr_ex) -> Result<Created> {
        let is_guess = self.spec.0.max_inline.is_none() && !self.pd.context().quirks().is_proven;
        match self.create_as(attr) {
            Err(_) if is_guess && attr.cap.max_inline_data > 0 => {
                attr.cap.max_inline_data = 0;
                self.create_as(attr)
            }
            created => created,
        }
    }

    /// A device's `max_qp_wr` counts its smallest WQEs, and no query gives the limit for larger ones. So
    /// if a deep queue is refused, this looks for a depth that is not, and names it.
    #[cold]
    fn blame_depth(&self, error: Error, mut attr: sys::ibv_qp_init_attr_ex) -> Error {
        let (context, most) = (self.pd.context(), self.pd.context().attr().max_qp_wr);
        let is_invalid = error.errno() == Some(libc::EINVAL);
        let destroy = context.verbs().ibv_destroy_qp.named().ok();
        let Some(destroy) = destroy.filter(|_| is_invalid && context.quirks().has_data_path) else {
            return error;
        };
        let mut depth = attr.cap.max_send_wr.max(attr.cap.max_recv_wr);
        while depth > most / WQE_SIZE_RATIO {
            depth /= 2;
            attr.cap.max_send_wr = attr.cap.max_send_wr.min(depth);
            attr.cap.max_recv_wr = attr.cap.max_recv_wr.min(depth);
            if let Ok((trial, _)) = self.create_as(attr) {
                let _table = context.lock_qp_table();
                // SAFETY: the queue pair is new, and this is its library's destructor. If that fails, the
                // handle leaks what the queue pair points to.
                drop(unsafe { context.own(trial, destroy, self.parents()) });
                return error
                    .with_kind(ErrorKind::InvalidInput)
                    .because(format_args!("max_qp_wr is {most} only for the smallest WQEs"))
                    .with_remedy(format!(
                        "a send_depth and recv_depth of up to {depth} fit, and more may with fewer \
                         SGEs or a lower max_inline"
                    ));
            }
        }
        error
    }

    /// A worker puts each datagram's GRH in an SGE of its own.
    fn grh_sge(&self) -> u32 {
        (self.in_worker && self.spec.0.transport == Transport::Ud).into()
    }

    pub(super) fn to_c(
        &self,
        id: ObjectId,
        abilities: &Abilities,
        extended: bool,
    ) -> sys::ibv_qp_init_attr_ex {
        let (context, settings) = (self.pd.context(), &self.spec.0);
        let receives = abilities.receives && self.srq.is_none();
        let quirks = context.quirks();
        // hns and erdma refuse a queue without entries.
        let least = u32::from(!quirks.is_proven);
        let cap = sys::ibv_qp_cap {
            max_send_wr: settings.send_depth.max(least),
            max_recv_wr: if receives { settings.recv_depth.max(least) } else { 0 },
            max_send_sge: settings.send_sge.unwrap_or(context.attr().max_sge.clamp(1, 4)),
            max_recv_sge: if receives {
                settings.recv_sge.saturating_add(self.grh_sge())
            } else {
                0
            },
            max_inline_data: settings.max_inline.unwrap_or(quirks.free_inline),
        };
        let with_ops = if extended { sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS } else { 0 };
        sys::ibv_qp_init_attr_ex {
            qp_context: id.as_context(),
            send_cq: self.send_cq.raw(),
            recv_cq: self.recv_cq.raw(),
            srq: self.srq.as_ref().map_or(ptr::null_mut(), |srq| srq.raw()),
            cap,
            qp_type: match settings.transport {
                Transport::Rc => sys::IBV_QPT_RC,
                Transport::Uc => sys::IBV_QPT_UC,
                Transport::Ud => sys::IBV_QPT_UD,
                Transport::Srd | Transport::Dci | Transport::Dct => sys::IBV_QPT_DRIVER,
            },
            sq_sig_all: self.signal_all.into(),
            comp_mask: sys::IBV_QP_INIT_ATTR_PD | with_ops,
            pd: if quirks.skips_barrier_without_lock {
                self.pd.plain().raw()
            } else {
                self.pd.raw()
            },
            send_ops_flags: if extended { abilities.ops.bits() } else { 0 },
            ..Default::default()
        }
    }

    fn create_as(&self, mut attr: sys::ibv_qp_init_attr_ex) -> Result<Created> {
        let (context, settings) = (self.pd.context(), &self.spec.0);
        let _locks = (context.lock_qp_numbers(), context.lock_qp_table());
        let verb = if attr.send_ops_flags == 0 { "ibv_create_qp" } else { "ibv_create_qp_ex" };
        // SAFETY: `check` found all that `attr` points to in this context, and `self` holds it.
        let raw = unsafe {
            match &settings.vendor {
                Some(vendor) => vendor.create(context, settings, &mut attr),
                None => context.pointer(verb, || {
                    inline::ibv_create_qp_ex(context.verbs(), context.raw(), &mut attr)
                }),
            }
        };
        Ok((raw?, attr))
    }

    pub(super) fn granted(&self, cap: &sys::ibv_qp_cap, abilities: &Abilities) -> QpCaps {
        let receives = abilities.receives && self.srq.is_none();
        let (limits, quirks) = (self.pd.context().attr(), self.pd.context().quirks());
        let read_limit = if quirks.most_reads.is_some() { 1 } else { limits.max_sge_rd.max(1) };
        // Some grant all that the WQE holds, which can be more than the device takes.
        let most = if quirks.is_proven { u32::MAX } else { limits.max_sge.min(quirks.most_sges) };
        let (send_sge, recv_sge) = (cap.max_send_sge.min(most), cap.max_recv_sge.min(most));
        QpCaps {
            transport: self.spec.0.transport,
            ops: abilities.ops,
            send_depth: cap.max_send_wr.min(quirks.most_reads.unwrap_or(u32::MAX)),
            recv_depth: if receives { cap.max_recv_wr } else { 0 },
            send_sge,
            write_sge: send_sge.min(abilities.write_sge),
            read_sge: send_sge.min(read_limit),
            recv_sge: if receives { recv_sge.saturating_sub(self.grh_sge()) } else { 0 },
            max_inline: cap.max_inline_data.min(quirks.most_inline),
            inline_write: abilities.inline_write,
            max_send_len: abilities.max_send_len,
            max_rdma_len: abilities.max_rdma_len,
        }
    }
}

/// What a failed creation asked for.
struct Asked(Transport, sys::ibv_qp_cap);

impl fmt::Display for Asked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(transport, cap) = self;
        write!(
            f,
            "asked for {transport} with send_depth {}, recv_depth {}, send_sge {}, recv_sge {}, \
             max_inline {}",
            cap.max_send_wr,
            cap.max_recv_wr,
            cap.max_send_sge,
            cap.max_recv_sge,
            cap.max_inline_data
        )
    }
}
