//! DEVX: commands that go to the firmware as you wrote them.
//!
//! This tier knows no command's layout. You write the bytes, after `mlx5_ifc.h` and with [`Field`], and
//! it owns what they create. A command names memory and other objects by bare numbers, so sending one is
//! `unsafe`. Tell an [`Object`] what it [`Uses`], and it is destroyed before all that in any drop order.
//!
//! ```
//! # use verbs_doctest::*;
//! use rdma_verbs::mlx5::devx::{self, Field};
//! use rdma_verbs::mlx5::{Mlx5Context, OpenFlags};
//!
//! # plug("mlx5:devx=on");
//! const QUERY_HCA_CAP: u64 = 0x100;
//! const LOG_MAX_QP: Field = Field::new(0x80 + 0x9b, 5);
//!
//! let ctx = Mlx5Context::open_with(&rdma_verbs::Device::find("mlx5_0")?, OpenFlags::DEVX)?;
//! let (mut input, mut output) = ([0; 16], [0; 4112]);
//! Field::OPCODE.set(&mut input, QUERY_HCA_CAP);
//! Field::OP_MOD.set(&mut input, 1); // the general capabilities, as they are now
//! // SAFETY: the command only reads the device's capabilities.
//! unsafe { devx::general_command(&ctx, &input, &mut output) }?;
//! assert_eq!(1 << LOG_MAX_QP.get(&output), ctx.attr().max_qp);
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

mod command;
mod field;
mod object;
mod uar;
mod umem;

use verbs_core::provider::{ContextExt, with_qp_locked};
use verbs_core::{Context, ProtectionDomain, Qp, Result};

use crate::rings::init_obj;
use crate::sys;
use command::Command;
pub use command::{CommandError, Status};
pub use field::Field;
pub use object::{Object, Uses};
pub use uar::{Uar, UarKind};
pub use umem::Umem;

/// Sends a command that belongs to no object, and leaves the answer in `output`. The kernel admits a
/// list of queries, and the opcodes from 0xb00 to 0xcff. The [module](self) has an example.
///
/// # Safety
/// The command makes the device touch no memory that is not yours to give, and changes no object that
/// this library owns. The queries are all such commands.
///
/// # Errors
/// See [`CommandError`]. Another vendor's device is `Unsupported`.
#[doc(alias = "mlx5dv_devx_general_cmd")]
pub unsafe fn general_command(
    context: &Context,
    input: &[u8],
    output: &mut [u8],
) -> Result<(), CommandError> {
    let function = sys::functions_for(context.device())?.mlx5dv_devx_general_cmd.named()?;
    // SAFETY: the context is live and is libmlx5's. The rest is the caller's promise.
    unsafe { Command { context, input, output }.send(function, context.as_raw().cast()) }
}

/// Sends a query, such as `QUERY_QP`, about a queue pair that verbs made. It is safe, because the kernel
/// admits only queries of that queue pair.
///
/// ```
/// # use verbs_doctest::*;
/// use rdma_verbs::mlx5::devx::{self, Field};
///
/// # let Rig { ctx, pd, .. } = rig("mlx5:devx=on");
/// # let qp = rdma_verbs::Qp::builder(&pd, Rc::new(), &ctx.create_cq(8)?).build()?;
/// let (mut input, mut output) = ([0; 16], [0; 272]);
/// Field::OPCODE.set(&mut input, 0x50b);
/// Field::new(0x48, 24).set(&mut input, qp.qp_num().into());
/// devx::query_qp(&qp, &input, &mut output)?;
/// assert_eq!(Field::new(0xc0 + 0x28, 24).get(&output), devx::pd_number(&pd)?.into());
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
///
/// # Errors
/// See [`CommandError`]. Another vendor's device is `Unsupported`.
#[doc(alias = "mlx5dv_devx_qp_query")]
pub fn query_qp(qp: &Qp, input: &[u8], output: &mut [u8]) -> Result<(), CommandError> {
    let context = qp.context();
    let function = sys::functions_for(context.device())?.mlx5dv_devx_qp_query.named()?;
    // SAFETY: the queue pair is live and is libmlx5's, and its queries name no memory.
    unsafe { Command { context, input, output }.send(function, qp.as_raw().cast()) }
}

/// Sends a command, such as `RTS2RTS_QP`, that changes a queue pair that verbs made. Neither libmlx5 nor
/// the kernel learns of the change, so make later changes of state this way too.
///
/// # Safety
/// The command keeps true what libmlx5 and this library know of the queue pair:
/// - It keeps the rings, the doorbell record, the domain, the CQs, the SRQ, the user index and the
///   settings for scatter to CQE. `RST2INIT_QP` has fields for those, so copy them from `QUERY_QP`.
/// - It does not reset the queue pair once that has had a request, or taken one from its SRQ.
/// - Whatever else it names outlives the queue pair.
///
/// # Errors
/// See [`CommandError`]. Another vendor's device is `Unsupported`.
#[doc(alias = "mlx5dv_devx_qp_modify")]
pub unsafe fn modify_qp(qp: &Qp, input: &[u8], output: &mut [u8]) -> Result<(), CommandError> {
    let context = qp.context();
    let function = sys::functions_for(context.device())?.mlx5dv_devx_qp_modify.named()?;
    // SAFETY: the queue pair is live and is libmlx5's. The rest is the caller's promise.
    with_qp_locked(qp, |raw| unsafe { Command { context, input, output }.send(function, raw) })
}

/// The number by which commands name a protection domain. A CQ has its number in its
/// [ring](crate::Mlx5Cq::ring), and an SRQ in [its own](crate::SrqRing).
///
/// # Errors
/// `Unsupported` on another vendor's device.
#[doc(alias = "mlx5dv_pd", alias = "pdn")]
pub fn pd_number(pd: &(impl ProtectionDomain + ?Sized)) -> Result<u32> {
    let (pd, mut out, mut object) =
        (pd.as_pd(), sys::mlx5dv_pd::default(), sys::mlx5dv_obj::default());
    (object.pd.in_, object.pd.out) = (pd.as_raw().cast(), &raw mut out);
    // SAFETY: the domain is live, and `out` is a local.
    unsafe { init_obj(pd.context(), &mut object, sys::MLX5DV_OBJ_PD) }?;
    Ok(out.pdn)
}

/// The number of the event queue behind a [completion vector](Context::comp_vectors), which `CREATE_CQ`
/// needs.
///
/// # Errors
/// `InvalidInput` if there is no such vector, and `Unsupported` without DEVX.
#[doc(alias = "mlx5dv_devx_query_eqn", alias = "eqn")]
pub fn eq_number(context: &Context, vector: u32) -> Result<u32> {
    let query = sys::functions_for(context.device())?.mlx5dv_devx_query_eqn.get()?;
    let last = context.comp_vectors().saturating_sub(1);
    context.require_within("the completion vector", vector, 0, last)?;
    let mut number = 0;
    // SAFETY: the context is live and is libmlx5's, and `number` is a local.
    let ask = || unsafe { query(context.as_raw().cast(), vector, &mut number) };
    let asked = context.status("mlx5dv_devx_query_eqn", ask);
    asked.map_err(|error| command::explain(error, "the device has this vector")).map(|()| number)
}
