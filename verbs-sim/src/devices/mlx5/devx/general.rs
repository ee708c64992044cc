//! The commands that belong to no object.

use super::command::{Answer, Command, Refusal};
use crate::abi::mlx5::*;
use crate::abi::mlx5_ifc::*;
use crate::devices::mlx5::Mlx5;
use crate::devices::mlx5::capabilities::{MAX_RECV_WQE, MAX_SEND_WQE};
use crate::nic::Core;
use crate::nic::port::Layer;
use crate::nic::regions::MAX_INDIRECTION;
use crate::sys::{Reply, require};
use crate::uverbs::Call;

/// What the kernel admits from any context.
const OPEN_TO_ALL: &[u32] = &[
    MLX5_CMD_OP_QUERY_HCA_CAP,
    MLX5_CMD_OP_QUERY_HCA_VPORT_CONTEXT,
    MLX5_CMD_OP_QUERY_ESW_VPORT_CONTEXT,
    MLX5_CMD_OP_QUERY_ESW_FUNCTIONS,
];

/// What it also admits from a DEVX context, beside the range of general opcodes.
const ADMITTED: &[u32] = &[
    MLX5_CMD_OP_QUERY_ADAPTER,
    MLX5_CMD_OP_QUERY_ISSI,
    MLX5_CMD_OP_QUERY_VPORT_STATE,
    MLX5_CMD_OP_QUERY_NIC_VPORT_CONTEXT,
    MLX5_CMD_OP_QUERY_ROCE_ADDRESS,
    MLX5_CMD_OP_QUERY_VNIC_ENV,
    MLX5_CMD_OP_QUERY_VPORT_COUNTER,
    MLX5_CMD_OP_NOP,
    MLX5_CMD_OP_QUERY_CONG_STATUS,
    MLX5_CMD_OP_QUERY_CONG_PARAMS,
    MLX5_CMD_OP_QUERY_CONG_STATISTICS,
    MLX5_CMD_OP_QUERY_LAG,
];

pub(super) fn run(nic: &mut Mlx5, core: &mut Core, call: &Call) -> Reply {
    let mut command =
        Command::read(call, MLX5_IB_ATTR_DEVX_OTHER_CMD_IN, MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT)?;
    let opcode = command.opcode();
    if !OPEN_TO_ALL.contains(&opcode) {
        nic.devx.admit(call)?;
        let is_general = (MLX5_CMD_OP_GENERAL_START..MLX5_CMD_OP_GENERAL_END).contains(&opcode);
        require(is_general || ADMITTED.contains(&opcode), libc::EINVAL)?;
    }
    let answer = match opcode {
        MLX5_CMD_OP_NOP => Ok(()),
        MLX5_CMD_OP_QUERY_HCA_CAP => query_capabilities(nic, core, &mut command),
        MLX5_CMD_OP_QUERY_LAG => query_lag(nic, &mut command),
        _ => Err(Refusal(MLX5_CMD_STAT_BAD_OP_ERR)),
    };
    command.answer(call, answer)
}

/// The modifier names a page of capabilities, and in its last bit the current or the greatest values.
/// Every page but the first is zeroes, which say that a feature is missing.
fn query_capabilities(nic: &Mlx5, core: &Core, command: &mut Command) -> Answer {
    if mbox_in::op_mod.get(&command.input) >> 1 != 0 {
        return Ok(());
    }
    let (spec, page) = (&core.spec, query_hca_cap_out::capability.of_mut(&mut command.output));
    let (is_ethernet, reads) =
        (u32::from(spec.layer == Layer::Ethernet), spec.max_rd_atomic.ilog2());
    for (field, value) in [
        (cmd_hca_cap::log_max_qp_sz, spec.max_qp_wr.ilog2()),
        (cmd_hca_cap::log_max_qp, spec.max_qp.ilog2()),
        (cmd_hca_cap::log_max_cq_sz, (spec.max_cqe + 1).ilog2()),
        (cmd_hca_cap::log_max_cq, spec.max_cq.ilog2()),
        (cmd_hca_cap::log_max_pd, spec.max_pd.ilog2()),
        (cmd_hca_cap::log_max_msg, spec.max_message.ilog2()),
        (cmd_hca_cap::max_indirection, MAX_INDIRECTION.into()),
        (cmd_hca_cap::log_max_ra_req_dc, reads),
        (cmd_hca_cap::log_max_ra_res_dc, reads),
        (cmd_hca_cap::log_max_ra_req_qp, reads),
        (cmd_hca_cap::log_max_ra_res_qp, reads),
        (cmd_hca_cap::max_wqe_sz_sq, MAX_SEND_WQE.into()),
        (cmd_hca_cap::max_wqe_sz_rq, MAX_RECV_WQE.into()),
        (cmd_hca_cap::port_type, is_ethernet),
        (cmd_hca_cap::roce, is_ethernet),
        (cmd_hca_cap::num_ports, core.ports.len() as u32),
        (cmd_hca_cap::cqe_version, 1),
        (cmd_hca_cap::rc, 1),
        (cmd_hca_cap::uc, 1),
        (cmd_hca_cap::ud, 1),
        (cmd_hca_cap::dct, 1),
        (cmd_hca_cap::device_frequency_khz, spec.clock_khz as u32),
        (cmd_hca_cap::rts2rts_qp_udp_sport, nic.paths.moves_udp_port.into()),
        (cmd_hca_cap::rts2rts_lag_tx_port_affinity, (nic.paths.lag_ports > 1).into()),
        (cmd_hca_cap::num_lag_ports, nic.paths.lag_ports.into()),
    ] {
        field.set(page, value);
    }
    Ok(())
}

/// No port of the bond is ever down, so each sends its own traffic.
fn query_lag(nic: &Mlx5, command: &mut Command) -> Answer {
    const ACTIVE: u8 = 1;
    if nic.paths.lag_ports > 1 {
        let lag = query_lag_out::ctx.of_mut(&mut command.output);
        lagc::lag_state.set(lag, ACTIVE);
        lagc::tx_remap_affinity_1.set(lag, 1_u8);
        lagc::tx_remap_affinity_2.set(lag, 2_u8);
    }
    Ok(())
}
