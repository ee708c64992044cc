//! Creating a queue pair with `mlx5dv_create_qp`, and making a DC one ready.

use std::ffi::c_void;
use std::ptr::NonNull;

use verbs_core::provider::{
    Abilities, ContextExt, Destination, ErrorExt, QpVendor, Route, SetAddress, Settings,
};
use verbs_core::sys::{ibv_qp, ibv_qp_cap, ibv_qp_ex, ibv_qp_init_attr_ex};
use verbs_core::{AhAttr, Context, ErrorKind, Qp, QpAttr, QpState, Result, Transport};

use super::QpFlags;
use crate::{Mlx5Caps, Mlx5Flags, sys};

/// mlx5's part of a spec.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Vendor {
    pub(super) flags: QpFlags,
    /// A DC target's.
    pub(super) access_key: Option<u64>,
    /// `mlx5dv_qp_create_send_ops_flags`.
    pub(super) send_ops: u32,
}

impl Vendor {
    /// libmlx5 and the kernel answer all of these with a bare errno.
    fn check(&self, caps: &Mlx5Caps, transport: Transport) -> Result<(), (ErrorKind, String)> {
        let invalid = |cause: &str| Err((ErrorKind::InvalidInput, cause.to_owned()));
        let unsupported = |cause: &str| Err((ErrorKind::Unsupported, cause.to_owned()));
        let has = |flags| self.flags.contains(flags);
        if has(QpFlags::DISABLE_SCATTER_TO_CQE | QpFlags::ALLOW_SCATTER_TO_CQE) {
            return invalid("scatter to CQE cannot be both disabled and allowed");
        }
        // libmlx5 fails the completion of any other transport that comes with its data.
        if has(QpFlags::ALLOW_SCATTER_TO_CQE) && transport != Transport::Rc {
            return invalid("only RC can get the results of its requests in the CQE");
        }
        if has(QpFlags::PACKET_BASED_CREDIT_MODE) {
            if transport != Transport::Rc {
                return invalid("only RC has credits");
            }
            if !caps.flags.contains(Mlx5Flags::PACKET_BASED_CREDIT_MODE) {
                return unsupported("the device has no packet-based credits");
            }
        }
        let unordered_depth = caps.out_of_order.map_or(0, |most| match transport {
            Transport::Rc => most.max_rc,
            Transport::Uc => most.max_uc,
            Transport::Ud => most.max_ud,
            _ => most.max_dct,
        });
        if has(QpFlags::OOO_DP) && unordered_depth == 0 {
            return unsupported("the device, or this rdma-core, has no out-of-order placement");
        }
        Ok(())
    }

    fn why_not_in_worker(&self) -> Option<&'static str> {
        let harmless = QpFlags::DISABLE_SCATTER_TO_CQE | QpFlags::PACKET_BASED_CREDIT_MODE;
        if self.flags.contains(QpFlags::ALLOW_SCATTER_TO_CQE) {
            Some(
                "a Worker refuses ALLOW_SCATTER_TO_CQE: libmlx5 would copy into a Region with the \
                 CPU, and that may be a GPU's memory",
            )
        } else if !harmless.contains(self.flags) {
            Some(
                "a Worker relies on the order of a queue, and takes no creation flags but \
                 DISABLE_SCATTER_TO_CQE and PACKET_BASED_CREDIT_MODE",
            )
        } else {
            None
        }
    }

    fn to_c(self, transport: Transport) -> sys::mlx5dv_qp_init_attr {
        let mut attr = sys::mlx5dv_qp_init_attr::default();
        if !self.flags.is_empty() {
            attr.comp_mask |= u64::from(sys::MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS);
            attr.create_flags = self.flags.bits();
        }
        if self.send_ops != 0 {
            attr.comp_mask |= u64::from(sys::MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS);
            attr.send_ops_flags = self.send_ops.into();
        }
        attr.dc_init_attr.dc_type = match transport {
            Transport::Dci => sys::MLX5DV_DCTYPE_DCI,
            Transport::Dct => sys::MLX5DV_DCTYPE_DCT,
            _ => return attr,
        };
        attr.comp_mask |= u64::from(sys::MLX5DV_QP_INIT_ATTR_MASK_DC);
        attr.dc_init_attr.__bindgen_anon_1.dct_access_key = self.access_key.unwrap_or(0);
        attr
    }
}

// SAFETY: `create` is the provider's own creation. The core's abilities hold for RC, UC, UD and DC
// on mlx5, and a worker is denied each flag that could make the CPU touch a region or break the
// order of completions. Only a DC initiator gets the DC address setter.
unsafe impl QpVendor for Vendor {
    fn describe(
        &self,
        context: &Context,
        settings: &Settings,
        abilities: &mut Abilities,
    ) -> Result<()> {
        let transport = settings.transport;
        let caps = Mlx5Caps::cached(context)
            .map_err(|error| error.because(format_args!("asked for mlx5's {transport}")))?;
        self.check(&caps, transport).map_err(|(kind, cause)| {
            context
                .error(kind, cause)
                .because(format_args!("asked for {transport} with {}", self.flags))
        })?;
        // `address_setter` cannot fail, and without it a request would call a null pointer.
        sys::functions()?.mlx5dv_qp_ex_from_ibv_qp_ex.get()?;
        abilities.receives = !matches!(transport, Transport::Dci | Transport::Dct);
        abilities.reads_in_cqe |= self.flags.contains(QpFlags::ALLOW_SCATTER_TO_CQE);
        abilities.reads_in_cqe &= !self.flags.contains(QpFlags::DISABLE_SCATTER_TO_CQE);
        abilities.not_in_worker = self.why_not_in_worker();
        Ok(())
    }

    unsafe fn create(
        &self,
        context: &Context,
        settings: &Settings,
        attr: &mut ibv_qp_init_attr_ex,
    ) -> Result<NonNull<ibv_qp>> {
        let create = sys::functions_for(context.device())?.mlx5dv_create_qp.get()?;
        let refuse = |cause| Err(context.error(ErrorKind::InvalidInput, cause));
        match (settings.transport, attr.srq.is_null()) {
            (Transport::Dct, true) => return refuse("a DC target needs an SRQ"),
            (Transport::Dci, false) => {
                return refuse("a DC initiator only sends, and takes no SRQ");
            }
            // libmlx5 would report whatever was asked for as granted.
            (Transport::Dct, false) => attr.cap = ibv_qp_cap::default(),
            _ => {}
        }
        let mut vendor = self.to_c(settings.transport);
        // SAFETY: the context is a live mlx5 one, the caller vouches for `attr`, and `vendor` is a
        // local.
        let call = || unsafe { create(context.as_raw().cast(), attr, &mut vendor) };
        context.pointer("mlx5dv_create_qp", call).map_err(|error| match self.flags.is_empty() {
            true => error,
            false => error.because(format_args!("the flags are {}", self.flags)),
        })
    }

    fn start(
        &self,
        qp: &Qp,
        settings: &Settings,
        route: &Route,
        init: QpAttr,
    ) -> Option<Result<()>> {
        match settings.transport {
            Transport::Dci => Some(start_initiator(qp, settings, route, init)),
            Transport::Dct => Some(start_target(qp, settings, route, init)),
            _ => None,
        }
    }

    fn disables_scatter_to_cqe(&self) -> bool {
        self.flags.contains(QpFlags::DISABLE_SCATTER_TO_CQE)
    }

    fn key(&self) -> Option<u64> {
        self.access_key
    }

    unsafe fn address_setter(&self, qp: *mut ibv_qp_ex) -> Option<(SetAddress, *mut c_void)> {
        let convert = sys::functions().ok()?.mlx5dv_qp_ex_from_ibv_qp_ex.get().ok()?;
        // SAFETY: the queue pair is a live, extended one of libmlx5, and the result lies within it.
        unsafe {
            let vendor = convert(qp);
            // libmlx5 sets this for a DC initiator only.
            (*vendor).wr_set_dc_addr?;
            Some((set_dc_address, vendor.cast()))
        }
    }
}

/// # Safety
/// `qp` is what `address_setter` returned, a request is being built on it, and the address handle
/// is live.
unsafe fn set_dc_address(qp: *mut c_void, to: &Destination) {
    let qp = qp.cast::<sys::mlx5dv_qp_ex>();
    // SAFETY: the caller's promise, and `address_setter` found the function set.
    unsafe { (*qp).wr_set_dc_addr.unwrap_unchecked()(qp, to.ah, to.qp_num, to.key) }
}

/// DC has no peer to name at RTR. The path gives the port, the local GID and the traffic's class.
fn own_path(settings: &Settings, route: &Route) -> AhAttr {
    let gid = route.gid.as_ref().filter(|_| route.needs_grh).map(|entry| entry.gid);
    route.path(settings, route.port.lid, gid)
}

fn start_initiator(qp: &Qp, settings: &Settings, route: &Route, init: QpAttr) -> Result<()> {
    let limit = Mlx5Caps::cached(qp.context())?.max_dc_init_rd_atom.filter(|&limit| limit > 0);
    let max_reads = limit.unwrap_or(u64::MAX).min(route.max_reads_out.into()) as u8;
    qp.modify(&init)?;
    qp.modify(&QpAttr::to(QpState::RTR).mtu(route.mtu).path(own_path(settings, route)))?;
    qp.modify(
        &QpAttr::to(QpState::RTS)
            .sq_psn(route.psn)
            .timeout(settings.timeout_code())
            .retry_cnt(settings.retries)
            .rnr_retry(settings.rnr_retries)
            .max_rd_atomic(max_reads),
    )
}

/// A target ends in RTR, which is also where the device gives it its number.
fn start_target(qp: &Qp, settings: &Settings, route: &Route, init: QpAttr) -> Result<()> {
    qp.modify(&init.access(route.access))?;
    qp.modify(
        &QpAttr::to(QpState::RTR)
            .mtu(route.mtu)
            .path(own_path(settings, route))
            .min_rnr_timer(settings.rnr_timer_code(true)),
    )
}
