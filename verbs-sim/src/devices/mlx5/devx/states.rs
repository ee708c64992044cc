//! The commands that change a queue pair's state, and the fields of its context that each takes.

use super::command::{Answer, Command, Refusal, check};
use crate::abi::mlx5_ifc::*;
use crate::devices::mlx5::Mlx5;
use crate::nic::Core;
use crate::nic::port::{Address, Layer};
use crate::nic::qp::{Qp, QpAttr, Service, State};
use crate::nic::regions::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};

/// Each right, with its bit in the mask of optional fields.
const RIGHTS: [(Field, u32, u32); 3] = [
    (qpc::rre, MLX5_QP_OPTPAR_RRE, REMOTE_READ),
    (qpc::rae, MLX5_QP_OPTPAR_RAE, REMOTE_ATOMIC),
    (qpc::rwe, MLX5_QP_OPTPAR_RWE, REMOTE_WRITE),
];

pub(super) fn change(
    nic: &mut Mlx5,
    core: &mut Core,
    command: &mut Command,
    number: u32,
) -> Answer {
    let change = |core: &mut Core, qp: &mut Qp| {
        check(qp.service != Service::Dct, MLX5_CMD_STAT_BAD_RES_ERR)?;
        let next = attributes(nic, core, qp, command)?;
        if qp.attr.state < State::Rts && next.state >= State::Rts {
            nic.doorbells.restart(qp.handle);
        }
        core.transition(qp, next);
        Ok(())
    };
    core.with_qp(number, change).unwrap_or(Err(Refusal(MLX5_CMD_STAT_BAD_RES_ERR)))
}

/// The QP's attributes after the command. All that have a context are laid out as `RTS2RTS_QP` is.
fn attributes(nic: &Mlx5, core: &Core, qp: &Qp, command: &Command) -> Answer<QpAttr> {
    let (from, state) = match command.opcode() {
        MLX5_CMD_OP_RST2INIT_QP => (State::Reset, State::Init),
        MLX5_CMD_OP_INIT2RTR_QP => (State::Init, State::Rtr),
        MLX5_CMD_OP_RTR2RTS_QP => (State::Rtr, State::Rts),
        MLX5_CMD_OP_RTS2RTS_QP => (State::Rts, State::Rts),
        MLX5_CMD_OP_2ERR_QP => return Ok(QpAttr { state: State::Error, ..qp.attr.clone() }),
        _ => return Ok(QpAttr::default()),
    };
    command.needs(rts2rts_qp_in::BYTES, 0)?;
    check(qp.attr.state == from, MLX5_CMD_STAT_BAD_QP_STATE_ERR)?;
    let input = &command.input;
    let (context, optional) =
        (rts2rts_qp_in::qpc.of(input), rts2rts_qp_in::opt_param_mask.get(input));
    let path = qpc::primary_address_path.of(context);
    let mut next = QpAttr { state, ..qp.attr.clone() };
    for (field, _, right) in RIGHTS.iter().filter(|r| from == State::Reset || optional & r.1 != 0) {
        next.access =
            if field.get(context) == 0 { next.access & !right } else { next.access | right };
    }
    let is_valid = match from {
        State::Reset => {
            next.port = ads::vhca_port_num.get(path) as u8;
            next.pkey_index = ads::pkey_index.get(path) as u16;
            core.port(next.port).is_ok_and(|port| usize::from(next.pkey_index) < port.pkeys.len())
        }
        State::Init => !qp.service.is_connected() || connect(core, context, &mut next),
        State::Rtr => {
            next.sq_psn = qpc::next_send_psn.get(context);
            next.timeout = ads::ack_timeout.get(path) as u8;
            next.retry_count = qpc::retry_count.get(context) as u8;
            next.rnr_retry = qpc::rnr_retry.get(context) as u8;
            next.max_rd_atomic = 1 << qpc::log_sra_max.get(context);
            next.max_rd_atomic <= core.spec.max_rd_atomic
        }
        _ => {
            if optional & MLX5_QPC_OPT_MASK_RTS2RTS_LAG_TX_PORT_AFFINITY != 0 {
                next.lag_port = qpc::lag_tx_port_affinity.get(context) as u8;
            }
            let moves = rts2rts_qp_in::opt_param_mask_95_32.get64(input)
                & MLX5_QPC_OPT_MASK_32_UDP_SPORT
                != 0;
            if moves {
                next.udp_port = ads::udp_sport.get(path) as u16;
            }
            next.lag_port <= nic.paths.lag_ports && (!moves || nic.paths.moves_udp_port)
        }
    };
    check(is_valid, MLX5_CMD_STAT_BAD_PARAM_ERR).map(|()| next)
}

/// Takes the peer from the context, and says whether that is valid. Its MAC address is not needed here.
fn connect(core: &Core, context: &[u8], next: &mut QpAttr) -> bool {
    let (path, mtu_code) = (qpc::primary_address_path.of(context), qpc::mtu.get(context));
    next.mtu = 128 << mtu_code;
    next.dest_qp = qpc::remote_qpn.get(context);
    next.rq_psn = qpc::next_rcv_psn.get(context);
    next.min_rnr_timer = qpc::min_rnr_nak.get(context) as u8;
    next.max_dest_rd_atomic = 1 << qpc::log_rra_max.get(context);
    next.udp_port = ads::udp_sport.get(path) as u16;
    next.path = Address {
        gid: ads::rgid_rip.of(path).try_into().unwrap_or_default(),
        flow_label: ads::flow_label.get(path),
        lid: ads::rlid.get(path) as u16,
        source_gid_index: ads::src_addr_index.get(path) as u8,
        hop_limit: ads::hop_limit.get(path) as u8,
        traffic_class: ads::tclass.get(path) as u8,
        service_level: ads::sl.get(path) as u8,
        global: core.spec.layer == Layer::Ethernet || ads::grh.get(path) != 0,
        port: next.port,
    };
    (1..=5).contains(&mtu_code)
        && next.max_dest_rd_atomic <= core.spec.max_rd_atomic
        && core.check_address(&next.path).is_ok()
}
