//! The kernel's methods on DEVX objects, and the kinds that the firmware has.

use super::command::{Answer, Command, Refusal};
use super::{cq, mkey, pd, qp};
use crate::ObjectKind;
use crate::abi::mlx5::*;
use crate::abi::mlx5_ifc::*;
use crate::devices::mlx5::Mlx5;
use crate::nic::Core;
use crate::sys::{Reply, require};
use crate::uverbs::Call;

pub(super) const KINDS: &[&Kind] = &[&cq::KIND, &mkey::KIND, &pd::KIND, &qp::KIND];

/// Objects that the kernel lets a program create. The firmware refuses those that are not in [`KINDS`].
const ADMITTED: &[u32] = &[
    MLX5_CMD_OP_CREATE_MKEY,
    MLX5_CMD_OP_CREATE_CQ,
    MLX5_CMD_OP_CREATE_QP,
    MLX5_CMD_OP_CREATE_PSV,
    MLX5_CMD_OP_CREATE_SRQ,
    MLX5_CMD_OP_CREATE_XRC_SRQ,
    MLX5_CMD_OP_CREATE_DCT,
    MLX5_CMD_OP_CREATE_XRQ,
    MLX5_CMD_OP_ALLOC_Q_COUNTER,
    MLX5_CMD_OP_ALLOC_PD,
    MLX5_CMD_OP_ALLOC_XRCD,
    MLX5_CMD_OP_ALLOC_TRANSPORT_DOMAIN,
    MLX5_CMD_OP_CREATE_TIR,
    MLX5_CMD_OP_CREATE_SQ,
    MLX5_CMD_OP_CREATE_RQ,
    MLX5_CMD_OP_CREATE_RMP,
    MLX5_CMD_OP_CREATE_TIS,
    MLX5_CMD_OP_CREATE_RQT,
    MLX5_CMD_OP_CREATE_FLOW_TABLE,
    MLX5_CMD_OP_CREATE_FLOW_GROUP,
    MLX5_CMD_OP_CREATE_FLOW_COUNTER,
    MLX5_CMD_OP_CREATE_GENERAL_OBJECT,
];

/// A kind of object, and the firmware's commands for it.
pub(super) struct Kind {
    /// What it is among the live objects. That also decides what the common code does when it is
    /// destroyed, after which `Driver::destroyed` has its handle.
    pub listed_as: ObjectKind,
    /// The opcode that creates one.
    pub opcode: u32,
    /// Makes one with [`Command::add`], and writes its number to the output. After a refusal whatever
    /// it added is destroyed again.
    pub create: fn(&mut Mlx5, &mut Core, &mut Command) -> Answer<Made>,
    pub modify: Operations,
    pub query: Operations,
}

/// Opcodes, each with its handler, which gets the object's number.
pub(super) type Operations =
    &'static [(u32, fn(&mut Mlx5, &mut Core, &mut Command, u32) -> Answer)];

pub(super) struct Made {
    pub handle: u32,
    /// The number by which commands name the object.
    pub number: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Object {
    kind: &'static Kind,
    number: u32,
}

pub(super) fn create(nic: &mut Mlx5, core: &mut Core, call: &Call) -> Reply {
    let (input, output) =
        (MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN, MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_OUT);
    let mut command = Command::read(call, input, output)?;
    nic.devx.admit(call)?;
    require(ADMITTED.contains(&command.opcode()), libc::EINVAL)?;
    let Some(&kind) = KINDS.iter().find(|kind| kind.opcode == command.opcode()) else {
        return command.answer(call, Err(Refusal(MLX5_CMD_STAT_BAD_OP_ERR)));
    };
    let made = (kind.create)(nic, core, &mut command);
    let Made { handle, number } = command.answer(call, made)?;
    nic.devx.objects.insert(handle, Object { kind, number });
    call.set_handle(MLX5_IB_ATTR_DEVX_OBJ_CREATE_HANDLE, handle)
}

pub(super) fn destroy(nic: &mut Mlx5, core: &mut Core, call: &Call) -> Reply {
    let handle = call.handle(MLX5_IB_ATTR_DEVX_OBJ_DESTROY_HANDLE)?;
    let object = nic.devx.objects.get(&handle).ok_or(libc::ENOENT)?;
    core.destroy(call.context, object.kind.listed_as, handle).map(drop)
}

/// A modify or a query, whose attributes have the same ids. It also takes a QP that verbs made.
pub(super) fn operate(
    nic: &mut Mlx5,
    core: &mut Core,
    call: &Call,
    operations: fn(&Kind) -> Operations,
) -> Reply {
    let (input, output) =
        (MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN, MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_OUT);
    let mut command = Command::read(call, input, output)?;
    let handle = call.handle(MLX5_IB_ATTR_DEVX_OBJ_MODIFY_HANDLE)?;
    let own = nic.devx.objects.get(&handle).copied();
    let kind = own.map_or(&qp::KIND, |object| object.kind);
    let listed = core.objects.get(call.context, kind.listed_as, handle)?.number;
    let number = own.map_or(listed, |object| object.number);
    nic.devx.admit(call)?;

    let handler = operations(kind).iter().find(|(opcode, _)| *opcode == command.opcode());
    let &(_, handler) = handler.ok_or(libc::EINVAL)?;
    // The commands of every kind name their object where a QP's do.
    require(query_qp_in::qpn.get(&command.input) == number, libc::EINVAL)?;
    let answer = handler(nic, core, &mut command, number);
    command.answer(call, answer)
}
