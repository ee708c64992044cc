//! Creating a queue pair in UMEMs, and querying any queue pair.

use super::command::{Answer, Command, Refusal, check};
use super::objects::{Kind, Made};
use super::states;
use super::umem::Place;
use crate::ObjectKind;
use crate::abi::mlx5_ifc::*;
use crate::abi::verbs::IBV_QPT_RC;
use crate::devices::NewQp;
use crate::devices::mlx5::Mlx5;
use crate::devices::mlx5::capabilities::MAX_RECV_WQE;
use crate::devices::mlx5::qp::{Entries, Shape};
use crate::devices::mlx5::wqe::{Owner, SEGMENT};
use crate::nic::Core;
use crate::nic::port::Layer;
use crate::nic::qp::{Capacity, Service, State};
use crate::uverbs::mtu_code;

pub(super) const KIND: Kind = Kind {
    listed_as: ObjectKind::QueuePair,
    opcode: MLX5_CMD_OP_CREATE_QP,
    create,
    modify: &[
        (MLX5_CMD_OP_RST2INIT_QP, states::change),
        (MLX5_CMD_OP_INIT2RTR_QP, states::change),
        (MLX5_CMD_OP_RTR2RTS_QP, states::change),
        (MLX5_CMD_OP_RTS2RTS_QP, states::change),
        (MLX5_CMD_OP_2ERR_QP, states::change),
        (MLX5_CMD_OP_2RST_QP, states::change),
    ],
    query: &[(MLX5_CMD_OP_QUERY_QP, query)],
};

/// The sizes in a QP's context. It must be RC, with a receive ring of its own or none.
fn shape(context: &[u8]) -> Answer<Shape> {
    let (receives, receive_stride) = match qpc::rq_type.get(context) {
        MLX5_NON_ZERO_RQ => {
            (1 << qpc::log_rq_size.get(context), SEGMENT << qpc::log_rq_stride.get(context))
        }
        MLX5_ZERO_LEN_RQ => (0, 0),
        _ => return Err(Refusal(MLX5_CMD_STAT_BAD_PARAM_ERR)),
    };
    let is_valid = qpc::st.get(context) == MLX5_QPC_ST_RC && receive_stride <= MAX_RECV_WQE.into();
    check(is_valid, MLX5_CMD_STAT_BAD_PARAM_ERR)?;
    let blocks = if qpc::no_sq.get(context) == 0 { 1 << qpc::log_sq_size.get(context) } else { 0 };
    Ok(Shape { receives, receive_stride, blocks })
}

fn create(nic: &mut Mlx5, core: &mut Core, command: &mut Command) -> Answer<Made> {
    command.needs(create_qp_in::BYTES, 0)?;
    let (input, context) = (&command.input, create_qp_in::qpc.of(&command.input));
    let shape = shape(context)?;
    let pd = command.names(core, ObjectKind::ProtectionDomain, qpc::pd.get(context))?;
    let send_cq = command.names(core, ObjectKind::CompletionQueue, qpc::cqn_snd.get(context))?;
    let recv_cq = command.names(core, ObjectKind::CompletionQueue, qpc::cqn_rcv.get(context))?;
    let ring =
        Place { umem: create_qp_in::wq_umem_id.get(input), offset: WQ_UMEM_OFFSET.get64(input) };
    let record =
        Place { umem: qpc::dbr_umem_id.get(context), offset: qpc::dbr_addr.get64(context) };
    let memory =
        (ring.ring(nic, core, command, shape.bytes())?, record.record(nic, core, command)?);

    let number = core.free_qp_number().map_err(|_| Refusal(MLX5_CMD_STAT_LIM_ERR))?;
    let parents = [pd, send_cq, recv_cq, ring.umem, record.umem];
    let handle = command.add(core, KIND.listed_as, core.spec.max_qp, &parents)?;
    if let Some(object) = core.objects.find(handle) {
        object.number = number;
    }
    let owner = Owner { number, service: Service::Rc, roce: core.spec.layer == Layer::Ethernet };
    let entries =
        Entries { user_index: qpc::user_index.get(context), receive_room: 0, send_room: 0 };
    let page = (command.context, qpc::uar_page.get(context));
    let rings = nic.qp_in(page, handle, (owner, entries), shape, memory);
    let rings = rings.map_err(|_| Refusal(MLX5_CMD_STAT_BAD_RES_ERR))?;
    let capacity = Capacity {
        send_wr: shape.blocks as u32,
        recv_wr: shape.receives as u32,
        send_sge: core.spec.max_sge,
        recv_sge: (shape.receive_stride / SEGMENT) as u32,
        inline: 0,
    };
    let new = NewQp {
        handle,
        number,
        qp_type: IBV_QPT_RC,
        pd,
        send_cq,
        recv_cq,
        has_srq: false,
        signal_all: false,
        flags: 0,
        capacity,
    };
    core.add_qp(&new, Service::Rc, None, rings);
    create_qp_out::qpn.set(&mut command.output, number);
    Ok(Made { handle, number })
}

fn query(_: &mut Mlx5, core: &mut Core, command: &mut Command, number: u32) -> Answer {
    command.needs(0, query_qp_out::BYTES)?;
    let qp =
        core.qps.get(&number).and_then(Option::as_deref).filter(|qp| qp.service != Service::Dct);
    let qp = qp.ok_or(Refusal(MLX5_CMD_STAT_BAD_RES_ERR))?;
    let (attr, context) = (&qp.attr, query_qp_out::qpc.of_mut(&mut command.output));
    // The firmware has these two the other way round.
    let state = match attr.state {
        State::SendError => State::Draining,
        State::Draining => State::SendError,
        same => same,
    };
    for (field, value) in [
        (qpc::state, state as u32),
        (qpc::lag_tx_port_affinity, attr.lag_port.into()),
        (qpc::pd, qp.pd),
        (qpc::mtu, mtu_code(attr.mtu).into()),
        (qpc::remote_qpn, attr.dest_qp),
        (qpc::retry_count, attr.retry_count.into()),
        (qpc::rnr_retry, attr.rnr_retry.into()),
        (qpc::min_rnr_nak, attr.min_rnr_timer.into()),
        (qpc::next_send_psn, attr.sq_psn),
        (qpc::next_rcv_psn, attr.rq_psn),
        (qpc::cqn_snd, qp.send_cq),
        (qpc::cqn_rcv, qp.recv_cq),
    ] {
        field.set(context, value);
    }
    let path = qpc::primary_address_path.of_mut(context);
    for (field, value) in [
        (ads::pkey_index, attr.pkey_index.into()),
        (ads::grh, attr.path.global.into()),
        (ads::rlid, attr.path.lid.into()),
        (ads::ack_timeout, attr.timeout.into()),
        (ads::src_addr_index, attr.path.source_gid_index.into()),
        (ads::hop_limit, attr.path.hop_limit.into()),
        (ads::tclass, attr.path.traffic_class.into()),
        (ads::flow_label, attr.path.flow_label),
        (ads::udp_sport, attr.udp_port.into()),
        (ads::sl, attr.path.service_level.into()),
        (ads::vhca_port_num, attr.port.into()),
    ] {
        field.set(path, value);
    }
    ads::rgid_rip.of_mut(path).copy_from_slice(&attr.path.gid);
    Ok(())
}
