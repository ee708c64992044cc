//! The firmware's commands for a queue pair.

use super::command::{Answer, Command, Refusal, check};
use super::objects::Kind;
use crate::ObjectKind;
use crate::abi::mlx5_ifc::*;
use crate::devices::mlx5::Mlx5;
use crate::nic::Core;
use crate::nic::qp::{Qp, State};
use crate::uverbs::mtu_code;

pub(super) const KIND: Kind = Kind {
    listed_as: ObjectKind::QueuePair,
    opcode: MLX5_CMD_OP_CREATE_QP,
    create: |_, _, _| Err(Refusal(MLX5_CMD_STAT_BAD_OP_ERR)),
    modify: &[(MLX5_CMD_OP_RTS2RTS_QP, change_path)],
    query: &[(MLX5_CMD_OP_QUERY_QP, query)],
};

fn find(core: &mut Core, number: u32) -> Answer<&mut Qp> {
    let qp = core.qps.get_mut(&number).and_then(Option::as_deref_mut);
    qp.ok_or(Refusal(MLX5_CMD_STAT_BAD_RES_ERR))
}

fn change_path(nic: &mut Mlx5, core: &mut Core, command: &mut Command, number: u32) -> Answer {
    command.needs(rts2rts_qp_in::BYTES, 0)?;
    let (attr, input) = (&mut find(core, number)?.attr, &command.input);
    check(attr.state == State::Rts, MLX5_CMD_STAT_BAD_QP_STATE_ERR)?;
    let context = rts2rts_qp_in::qpc.of(input);
    let mut next = attr.clone();
    if rts2rts_qp_in::opt_param_mask.get(input) & MLX5_QPC_OPT_MASK_RTS2RTS_LAG_TX_PORT_AFFINITY
        != 0
    {
        next.lag_port = qpc::lag_tx_port_affinity.get(context) as u8;
        check(next.lag_port <= nic.paths.lag_ports, MLX5_CMD_STAT_BAD_PARAM_ERR)?;
    }
    if rts2rts_qp_in::opt_param_mask_95_32.get64(input) & MLX5_QPC_OPT_MASK_32_UDP_SPORT != 0 {
        check(nic.paths.moves_udp_port, MLX5_CMD_STAT_BAD_PARAM_ERR)?;
        next.udp_port = ads::udp_sport.get(qpc::primary_address_path.of(context)) as u16;
    }
    *attr = next;
    Ok(())
}

fn query(_: &mut Mlx5, core: &mut Core, command: &mut Command, number: u32) -> Answer {
    command.needs(0, query_qp_out::BYTES)?;
    let qp = find(core, number)?;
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
