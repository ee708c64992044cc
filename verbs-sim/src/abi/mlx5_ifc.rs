//! The commands of mlx5's firmware, as `mlx5_ifc.h` lays them out.
//!
//! Each layout is a module of [`Field`]s, so `qpc::pd` is the field `pd` of `mlx5_ifc_qpc_bits`.

#![allow(non_upper_case_globals, reason = "the names are those of the header")]

/// A big-endian field, by its first bit and its number of bits.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    offset: usize,
    width: usize,
}

impl Field {
    /// The value of a field of up to 64 bits. What lies beyond the end of `bytes` reads as zero.
    pub fn get64(self, bytes: &[u8]) -> u64 {
        let bit = |at: usize| bytes.get(at / 8).map_or(0, |byte| byte >> (7 - at % 8) & 1);
        (self.offset..self.offset + self.width).fold(0, |value, at| value << 1 | u64::from(bit(at)))
    }

    /// The value of a field of up to 32 bits.
    pub fn get(self, bytes: &[u8]) -> u32 {
        self.get64(bytes) as u32
    }

    /// Stores the low bits of `value`. What lies beyond the end of `bytes` is lost.
    pub fn set(self, bytes: &mut [u8], value: impl Into<u64>) {
        let value = value.into();
        for (place, at) in (self.offset..self.offset + self.width).rev().enumerate() {
            if let Some(byte) = bytes.get_mut(at / 8) {
                let mask = 0x80 >> (at % 8);
                *byte = if value >> place & 1 == 0 { *byte & !mask } else { *byte | mask };
            }
        }
    }

    /// As much as `bytes` has of a field that is a layout of its own.
    pub fn of(self, bytes: &[u8]) -> &[u8] {
        &bytes[self.within(bytes.len())]
    }

    pub fn of_mut(self, bytes: &mut [u8]) -> &mut [u8] {
        let range = self.within(bytes.len());
        &mut bytes[range]
    }

    fn within(self, len: usize) -> std::ops::Range<usize> {
        (self.offset / 8).min(len)..((self.offset + self.width) / 8).min(len)
    }
}

/// Declares layouts: each with its size, and each field with its offset and width, all in bits. A header
/// gives every bit a byte, so the compiler confirms those `in` one as it does any structure.
macro_rules! layouts {
    (in $header:literal; $(
        $name:ident[$bits:literal] { $($field:ident: $offset:literal / $width:literal),* $(,)? }
    )*) => {
        layouts!($($name[$bits] { $($field: $offset / $width),* })*);
        $($(claim!($header, [], Field(
            concat!("mlx5_ifc_", stringify!($name), "_bits"),
            stringify!($field),
            $offset,
            $width,
        ));)*)*
    };
    ($($name:ident[$bits:literal] { $($field:ident: $offset:literal / $width:literal),* $(,)? })*) => {$(
        pub(crate) mod $name {
            pub const BYTES: usize = $bits / 8;
            $(pub const $field: super::Field = super::Field { offset: $offset, width: $width };)*
        }
    )*};
}

constants! {
    in "mlx5_ifc.h";
    u32 {
        MLX5_CMD_OP_QUERY_HCA_CAP = 0x100, MLX5_CMD_OP_QUERY_ISSI = 0x10a,
        MLX5_CMD_OP_QUERY_ESW_FUNCTIONS = 0x740, MLX5_CMD_OP_QUERY_ESW_VPORT_CONTEXT = 0x752,
        MLX5_CMD_OP_QUERY_NIC_VPORT_CONTEXT = 0x754, MLX5_CMD_OP_QUERY_ROCE_ADDRESS = 0x760,
        MLX5_CMD_OP_QUERY_LAG = 0x842,
    }
    u32 {
        MLX5_CMD_OP_CREATE_MKEY = 0x200, MLX5_CMD_OP_CREATE_CQ = 0x400,
        MLX5_CMD_OP_CREATE_QP = 0x500, MLX5_CMD_OP_CREATE_PSV = 0x600,
        MLX5_CMD_OP_CREATE_SRQ = 0x700, MLX5_CMD_OP_CREATE_XRC_SRQ = 0x705,
        MLX5_CMD_OP_CREATE_DCT = 0x710, MLX5_CMD_OP_CREATE_XRQ = 0x717,
        MLX5_CMD_OP_ALLOC_Q_COUNTER = 0x771, MLX5_CMD_OP_ALLOC_PD = 0x800,
        MLX5_CMD_OP_ALLOC_XRCD = 0x80e, MLX5_CMD_OP_ALLOC_TRANSPORT_DOMAIN = 0x816,
        MLX5_CMD_OP_CREATE_TIR = 0x900, MLX5_CMD_OP_CREATE_SQ = 0x904, MLX5_CMD_OP_CREATE_RQ = 0x908,
        MLX5_CMD_OP_CREATE_RMP = 0x90c, MLX5_CMD_OP_CREATE_TIS = 0x912,
        MLX5_CMD_OP_CREATE_RQT = 0x916, MLX5_CMD_OP_CREATE_FLOW_TABLE = 0x930,
        MLX5_CMD_OP_CREATE_FLOW_GROUP = 0x933, MLX5_CMD_OP_CREATE_FLOW_COUNTER = 0x939,
        MLX5_CMD_OP_CREATE_GENERAL_OBJECT = 0xa00,
    }
    u32 {
        MLX5_CMD_OP_RST2INIT_QP = 0x502, MLX5_CMD_OP_INIT2RTR_QP = 0x503,
        MLX5_CMD_OP_RTR2RTS_QP = 0x504, MLX5_CMD_OP_RTS2RTS_QP = 0x505,
        MLX5_CMD_OP_SQERR2RTS_QP = 0x506, MLX5_CMD_OP_2ERR_QP = 0x507, MLX5_CMD_OP_2RST_QP = 0x50a,
        MLX5_CMD_OP_QUERY_QP = 0x50b, MLX5_CMD_OP_INIT2INIT_QP = 0x50e,
    }
    u8 {
        MLX5_CMD_STAT_BAD_OP_ERR = 2, MLX5_CMD_STAT_BAD_PARAM_ERR = 3, MLX5_CMD_STAT_BAD_RES_ERR = 5,
        MLX5_CMD_STAT_LIM_ERR = 8, MLX5_CMD_STAT_BAD_QP_STATE_ERR = 0x10,
        MLX5_CMD_STAT_BAD_INP_LEN_ERR = 0x50, MLX5_CMD_STAT_BAD_OUTP_LEN_ERR = 0x51,
    }
    u32 { MLX5_QPC_OPT_MASK_RTS2RTS_LAG_TX_PORT_AFFINITY = 0x8000 }
    u32 { MLX5_MKC_ACCESS_MODE_KLMS = 2 }
    u32 { MLX5_QPC_ST_RC = 0 }
    u64 { MLX5_QPC_OPT_MASK_32_UDP_SPORT = 4 }
}

// Only the kernel's copy of the header has these.
constants! {
    in "linux/mlx5/mlx5_ifc.h";
    u32 {
        MLX5_CMD_OP_QUERY_ADAPTER = 0x101, MLX5_CMD_OP_QUERY_VPORT_STATE = 0x750,
        MLX5_CMD_OP_QUERY_HCA_VPORT_CONTEXT = 0x762, MLX5_CMD_OP_QUERY_VNIC_ENV = 0x76f,
        MLX5_CMD_OP_QUERY_VPORT_COUNTER = 0x770, MLX5_CMD_OP_NOP = 0x80d,
        MLX5_CMD_OP_QUERY_CONG_STATUS = 0x822, MLX5_CMD_OP_QUERY_CONG_PARAMS = 0x824,
        MLX5_CMD_OP_QUERY_CONG_STATISTICS = 0x826, MLX5_CMD_OP_GENERAL_START = 0xb00,
        MLX5_CMD_OP_GENERAL_END = 0xd00,
    }
}

layouts! {
    in "mlx5_ifc.h";
    mbox_in[0x80] { opcode: 0x0 / 16, op_mod: 0x30 / 16 }
    mbox_out[0x80] { status: 0x0 / 8, syndrome: 0x20 / 32 }

    query_hca_cap_out[0x8080] { capability: 0x80 / 0x8000 }
    cmd_hca_cap[0x800] {
        log_max_qp_sz: 0x88 / 8, log_max_qp: 0x9b / 5, log_max_cq_sz: 0xc8 / 8, log_max_cq: 0xdb / 5,
        log_max_ra_req_dc: 0x12a / 6, log_max_ra_res_dc: 0x13a / 6, log_max_ra_req_qp: 0x14a / 6,
        rts2rts_qp_udp_sport: 0x151 / 1, rts2rts_lag_tx_port_affinity: 0x152 / 1,
        log_max_ra_res_qp: 0x15a / 6, port_type: 0x1b6 / 2, num_ports: 0x1b8 / 8,
        log_max_msg: 0x1c3 / 5, cqe_version: 0x1fc / 4, dct: 0x21a / 1, roce: 0x21d / 1,
        ud: 0x23d / 1, uc: 0x23e / 1, rc: 0x23f / 1, num_lag_ports: 0x27c / 4,
        max_wqe_sz_sq: 0x290 / 16, max_wqe_sz_rq: 0x2b0 / 16, log_max_pd: 0x32b / 5,
        max_indirection: 0x100 / 8, device_frequency_khz: 0x4e0 / 32,
    }
    query_lag_out[0x80] { ctx: 0x40 / 0x40 }
    lagc[0x40] { lag_state: 0x1d / 3, tx_remap_affinity_2: 0x34 / 4, tx_remap_affinity_1: 0x3c / 4 }

    alloc_pd_out[0x80] { pd: 0x48 / 24 }

    create_mkey_in[0x880] { memory_key_mkey_entry: 0x80 / 0x200 }
    create_mkey_out[0x80] { mkey_index: 0x48 / 24 }
    mkc[0x200] {
        free: 0x1 / 1, access_mode_4_2: 0x3 / 3, umr_en: 0x10 / 1, access_mode_1_0: 0x16 / 2,
        qpn: 0x20 / 24, mkey_7_0: 0x38 / 8, bsf_en: 0x61 / 1, en_rinval: 0x67 / 1, pd: 0x68 / 24,
        start_addr: 0x80 / 64, translations_octword_size: 0x1a0 / 32,
    }

    create_cq_out[0x80] { cqn: 0x48 / 24 }

    create_qp_in[0x880] { qpc: 0xc0 / 0x740, wq_umem_id: 0x840 / 32 }
    create_qp_out[0x80] { qpn: 0x48 / 24 }
    query_qp_in[0x80] { qpn: 0x48 / 24 }
    query_qp_out[0x880] { qpc: 0xc0 / 0x740 }
    rts2rts_qp_in[0x880] {
        opt_param_mask: 0x80 / 32, qpc: 0xc0 / 0x740, opt_param_mask_95_32: 0x840 / 64,
    }
    qpc[0x740] {
        state: 0x0 / 4, lag_tx_port_affinity: 0x4 / 4, st: 0x8 / 8, pd: 0x28 / 24, mtu: 0x40 / 3,
        log_rq_size: 0x49 / 4, log_rq_stride: 0x4d / 3, no_sq: 0x50 / 1, log_sq_size: 0x51 / 4,
        uar_page: 0x68 / 24, user_index: 0x88 / 24, remote_qpn: 0xa8 / 24,
        primary_address_path: 0xc0 / 0x160, log_sra_max: 0x388 / 3, retry_count: 0x38d / 3,
        rnr_retry: 0x390 / 3, next_send_psn: 0x3c8 / 24, cqn_snd: 0x3e8 / 24, log_rra_max: 0x488 / 3,
        rre: 0x490 / 1, rwe: 0x491 / 1, rae: 0x492 / 1, min_rnr_nak: 0x4a3 / 5,
        next_rcv_psn: 0x4a8 / 24, cqn_rcv: 0x4e8 / 24, dbr_addr: 0x500 / 64, rq_type: 0x565 / 3,
        dbr_umem_id: 0x720 / 32,
    }
    ads[0x160] {
        pkey_index: 0x10 / 16, grh: 0x28 / 1, rlid: 0x30 / 16, ack_timeout: 0x40 / 5,
        src_addr_index: 0x48 / 8, hop_limit: 0x58 / 8, tclass: 0x64 / 8, flow_label: 0x6c / 20,
        rgid_rip: 0x80 / 128, udp_sport: 0x110 / 16, sl: 0x124 / 4, vhca_port_num: 0x128 / 8,
    }
}

constants! {
    in "linux/mlx5/qp.h";
    u32 { MLX5_QP_OPTPAR_RRE = 2, MLX5_QP_OPTPAR_RAE = 4, MLX5_QP_OPTPAR_RWE = 8 }
    u32 { MLX5_NON_ZERO_RQ = 0, MLX5_ZERO_LEN_RQ = 3 }
}

/// The field of `create_qp_in` that rdma-core's header leaves reserved.
pub(crate) const WQ_UMEM_OFFSET: Field = Field { offset: 0x800, width: 64 };

// That header lacks these. They are those of rdma-core's `tests/mlx5_prm_structs.py`.
layouts! {
    create_cq_in[0x880] { cq_context: 0x80 / 0x200, cq_umem_offset: 0x280 / 64, cq_umem_id: 0x2c0 / 32 }
    cqc[0x200] {
        cqe_sz: 0x8 / 3, oi: 0xe / 1, dbr_umem_id: 0x20 / 32, log_cq_size: 0x63 / 5, uar_page: 0x68 / 24,
        c_eqn: 0xb8 / 8, dbr_addr: 0x1c0 / 64,
    }
}
