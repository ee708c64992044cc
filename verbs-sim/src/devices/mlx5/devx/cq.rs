//! Completion queues in UMEMs. The number of a CQ is its handle.

use super::FIRST_EQ;
use super::command::{Answer, Command, Refusal, check};
use super::objects::{Kind, Made};
use super::umem::Place;
use crate::ObjectKind;
use crate::abi::mlx5_ifc::*;
use crate::devices::mlx5::Mlx5;
use crate::devices::mlx5::cq::Shape;
use crate::nic::Core;
use crate::nic::events::Cq;

pub(super) const KIND: Kind = Kind {
    listed_as: ObjectKind::CompletionQueue,
    opcode: MLX5_CMD_OP_CREATE_CQ,
    create,
    modify: &[],
    query: &[],
};

fn create(nic: &mut Mlx5, core: &mut Core, command: &mut Command) -> Answer<Made> {
    command.needs(create_cq_in::BYTES, 0)?;
    let (input, spec) = (&command.input, &core.spec);
    let context = create_cq_in::cq_context.of(input);
    let (entries, size_code) = (1 << cqc::log_cq_size.get(context), cqc::cqe_sz.get(context));
    check(entries <= spec.max_cqe + 1 && size_code <= 1, MLX5_CMD_STAT_BAD_PARAM_ERR)?;
    let event_queues = FIRST_EQ..FIRST_EQ + spec.comp_vectors;
    check(event_queues.contains(&cqc::c_eqn.get(context)), MLX5_CMD_STAT_BAD_RES_ERR)?;
    let shape = Shape {
        entries,
        entry_size: 64 << size_code,
        padded: false,
        ignore_overrun: cqc::oi.get(context) != 0,
    };
    let ring = Place {
        umem: create_cq_in::cq_umem_id.get(input),
        offset: create_cq_in::cq_umem_offset.get64(input),
    };
    let record =
        Place { umem: cqc::dbr_umem_id.get(context), offset: cqc::dbr_addr.get64(context) };
    let memory =
        (ring.ring(nic, core, command, shape.bytes())?, record.record(nic, core, command)?);

    let handle = command.add(core, KIND.listed_as, core.spec.max_cq, &[ring.umem, record.umem])?;
    let ring = nic.cq_in(command.context, handle, cqc::uar_page.get(context), shape, memory);
    let ring = ring.map_err(|_| Refusal(MLX5_CMD_STAT_BAD_RES_ERR))?;
    core.cqs.insert(handle, Cq { ring, channel: None, user_handle: 0, events: 0, overrun: false });
    create_cq_out::cqn.set(&mut command.output, handle);
    Ok(Made { handle, number: handle })
}
