//! mlx5's part of each command, and its rings.

use super::Be;

constants! {
    in "rdma/mlx5_user_ioctl_cmds.h";
    u16 {
        MLX5_IB_OBJECT_UAR = 0x1008, MLX5_IB_METHOD_UAR_OBJ_ALLOC = 0x1000,
        MLX5_IB_METHOD_UAR_OBJ_DESTROY = 0x1001,
    }
    u16 {
        MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE = 0x1000, MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE = 0x1001,
        MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET = 0x1002,
        MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH = 0x1003,
        MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID = 0x1004, MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE = 0x1000,
    }
    u16 {
        #[newer] MLX5_IB_METHOD_GET_DATA_DIRECT_SYSFS_PATH = 0x1001,
        #[newer] MLX5_IB_ATTR_REG_DMABUF_MR_ACCESS_FLAGS = 0x1000,
    }
    u16 {
        MLX5_IB_OBJECT_DEVX = 0x1000, MLX5_IB_METHOD_DEVX_OTHER = 0x1000,
        MLX5_IB_METHOD_DEVX_QUERY_EQN = 0x1002, MLX5_IB_ATTR_DEVX_OTHER_CMD_IN = 0x1000,
        MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT = 0x1001, MLX5_IB_ATTR_DEVX_QUERY_EQN_USER_VEC = 0x1000,
        MLX5_IB_ATTR_DEVX_QUERY_EQN_DEV_EQN = 0x1001,
    }
    u16 {
        MLX5_IB_OBJECT_DEVX_OBJ = 0x1001, MLX5_IB_METHOD_DEVX_OBJ_CREATE = 0x1000,
        MLX5_IB_METHOD_DEVX_OBJ_DESTROY = 0x1001, MLX5_IB_METHOD_DEVX_OBJ_MODIFY = 0x1002,
        MLX5_IB_METHOD_DEVX_OBJ_QUERY = 0x1003, MLX5_IB_ATTR_DEVX_OBJ_CREATE_HANDLE = 0x1000,
        MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN = 0x1001, MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_OUT = 0x1002,
        MLX5_IB_ATTR_DEVX_OBJ_DESTROY_HANDLE = 0x1000, MLX5_IB_ATTR_DEVX_OBJ_MODIFY_HANDLE = 0x1000,
        MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN = 0x1001, MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_OUT = 0x1002,
    }
    u16 {
        MLX5_IB_OBJECT_DEVX_UMEM = 0x1002, MLX5_IB_METHOD_DEVX_UMEM_REG = 0x1000,
        MLX5_IB_METHOD_DEVX_UMEM_DEREG = 0x1001, MLX5_IB_ATTR_DEVX_UMEM_REG_HANDLE = 0x1000,
        MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR = 0x1001, MLX5_IB_ATTR_DEVX_UMEM_REG_LEN = 0x1002,
        MLX5_IB_ATTR_DEVX_UMEM_REG_ACCESS = 0x1003, MLX5_IB_ATTR_DEVX_UMEM_REG_OUT_ID = 0x1004,
        #[newer] MLX5_IB_ATTR_DEVX_UMEM_REG_DMABUF_FD = 0x1006,
        MLX5_IB_ATTR_DEVX_UMEM_DEREG_HANDLE = 0x1000,
    }
}

constants! {
    in "rdma/mlx5-abi.h";
    u64 { MLX5_LIB_CAP_DYN_UAR = 2, MLX5_IB_MMAP_CORE_CLOCK = 5, MLX5_IB_MMAP_CLOCK_INFO = 7 }
    u32 { MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_MKEY_UPDATE_TAG = 32 }
    u32 { MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET = 1, MLX5_IB_ALLOC_UCTX_DEVX = 1 }
    u32 { MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE = 4 }
    u8 {
        MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE = 1, MLX5_USER_CMDS_SUPP_UHW_CREATE_AH = 2,
        MLX5_IB_CQE_RES_FORMAT_CSUM_STRIDX = 4,
    }
    u32 {
        MLX5_IB_QUERY_DEV_RESP_FLAGS_CQE_128B_COMP = 1,
        MLX5_IB_QUERY_DEV_RESP_FLAGS_CQE_128B_PAD = 2,
        MLX5_IB_QUERY_DEV_RESP_FLAGS_SCAT2CQE_DCT = 8,
    }
    u16 { MLX5_IB_CREATE_CQ_FLAGS_CQE_128B_PAD = 1, MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX = 2 }
    u32 {
        MLX5_QP_FLAG_SCATTER_CQE = 2, MLX5_QP_FLAG_TYPE_DCT = 16, MLX5_QP_FLAG_TYPE_DCI = 32,
        MLX5_QP_FLAG_ALLOW_SCATTER_CQE = 0x100, MLX5_QP_FLAG_UAR_PAGE_INDEX = 0x400,
    }
}

constants! {
    in "rdma/mlx5_user_ioctl_verbs.h";
    u64 { MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF = 0, MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC = 1 }
}

structs! {
    in "rdma/mlx5-abi.h";
    struct mlx5_ib_alloc_ucontext_req_v2 {
        total_num_bfregs: u32, num_low_latency_bfregs: u32, flags: u32, comp_mask: u32,
        max_cqe_version: u8, _reserved0: u8, _reserved1: u16, _reserved2: u32, lib_caps: u64,
    }
    struct mlx5_ib_alloc_ucontext_resp {
        qp_tab_size: u32, bf_reg_size: u32, tot_bfregs: u32, cache_line_size: u32,
        max_sq_desc_sz: u16, max_rq_desc_sz: u16, max_send_wqebb: u32, max_recv_wr: u32,
        max_srq_recv_wr: u32, num_ports: u16, flow_action_flags: u16, comp_mask: u32,
        response_length: u32, cqe_version: u8, cmds_supp_uhw: u8, eth_min_inline: u8,
        clock_info_versions: u8, hca_core_clock_offset: u64, log_uar_size: u32,
        num_uars_per_page: u32, num_dyn_bfregs: u32, dump_fill_mkey: u32,
    }
    struct mlx5_ib_cqe_comp_caps { max_num: u32, supported_format: u32 }
    struct mlx5_ib_create_cq {
        buf_addr: u64, db_addr: u64, cqe_size: u32, cqe_comp_en: u8, cqe_comp_res_format: u8,
        flags: u16, uar_page_index: u16, _reserved0: u16, _reserved1: u32,
    }
    struct mlx5_ib_resize_cq { buf_addr: u64, cqe_size: u16, _reserved0: u16, _reserved1: u32 }
    struct mlx5_ib_create_srq {
        buf_addr: u64, db_addr: u64, flags: u32, _reserved0: u32, uidx: u32, _reserved1: u32,
    }
    struct mlx5_ib_create_ah_resp { response_length: u32, dmac: [u8; 6], _reserved: [u8; 6] }
    struct mlx5_ib_modify_qp_resp {
        response_length: u32, dctn: u32, ece_options: u32, _reserved: u32,
    }
    struct mlx5_ib_query_device_resp {
        comp_mask: u32, response_length: u32, tso_caps: [u8; 8], rss_caps: [u8; 16],
        cqe_comp_caps: mlx5_ib_cqe_comp_caps, packet_pacing_caps: [u8; 16],
        mlx5_ib_support_multi_pkt_send_wqes: u32, flags: u32, _rest: [u8; 40],
    }
    struct mlx5_ib_clock_info {
        sign: u32, _reserved: u32, nsec: u64, cycles: u64, frac: u64, mult: u32, shift: u32,
        mask: u64, overflow_period: u64,
    }
    struct mlx5_ib_create_qp {
        buf_addr: u64, db_addr: u64, sq_wqe_count: u32, rq_wqe_count: u32, rq_wqe_shift: u32,
        flags: u32, uidx: u32, bfreg_index: u32, access_key: u64, ece_options: u32, _streams: u32,
    }
    struct mlx5_ib_create_qp_resp { bfreg_index: u32, ece_options: u32 }
    struct mlx5_ib_modify_qp { comp_mask: u32, burst_info: [u8; 8], ece_options: u32 }
}

constants! {
    in "infiniband/mlx5dv.h";
    u8 {
        MLX5_OPCODE_NOP = 0, MLX5_OPCODE_RDMA_WRITE = 8, MLX5_OPCODE_RDMA_WRITE_IMM = 9,
        MLX5_OPCODE_SEND = 10, MLX5_OPCODE_SEND_IMM = 11, MLX5_OPCODE_RDMA_READ = 16,
        MLX5_OPCODE_ATOMIC_CS = 17, MLX5_OPCODE_ATOMIC_FA = 18,
    }
    u8 { MLX5_WQE_CTRL_CQ_UPDATE = 8, MLX5_WQE_CTRL_SOLICITED = 2 }
    u32 { MLX5_INLINE_SEG = 0x80000000, MLX5_INVALID_LKEY = 0x100 }
    u8 {
        MLX5_CQE_REQ = 0, MLX5_CQE_RESP_WR_IMM = 1, MLX5_CQE_RESP_SEND = 2,
        MLX5_CQE_RESP_SEND_IMM = 3, MLX5_CQE_RESIZE_CQ = 5, MLX5_CQE_REQ_ERR = 13,
        MLX5_CQE_RESP_ERR = 14, MLX5_INLINE_SCATTER_32 = 4, MLX5_INLINE_SCATTER_64 = 8,
    }
    u8 {
        MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR = 1, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR = 2,
        MLX5_CQE_SYNDROME_LOCAL_PROT_ERR = 4, MLX5_CQE_SYNDROME_WR_FLUSH_ERR = 5,
        MLX5_CQE_SYNDROME_BAD_RESP_ERR = 16, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR = 18,
        MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR = 19, MLX5_CQE_SYNDROME_REMOTE_OP_ERR = 20,
        MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR = 21, MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR = 22,
        MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR = 34,
    }
    usize { MLX5_RCV_DBR = 0, MLX5_SND_DBR = 1 }
}

structs! {
    in "infiniband/mlx5dv.h";
    struct mlx5_wqe_ctrl_seg {
        opmod_idx_opcode: Be<u32>, qpn_ds: Be<u32>, signature: u8, _stream: [u8; 2], fm_ce_se: u8,
        imm: [u8; 4],
    }
    struct mlx5_wqe_av {
        key: Be<u64>, dqp_dct: Be<u32>, stat_rate_sl: u8, fl_mlid: u8, rlid: Be<u16>,
        _reserved: [u8; 4], rmac: [u8; 6], tclass: u8, hop_limit: u8, grh_gid_fl: Be<u32>,
        rgid: [u8; 16],
    }
    struct mlx5_wqe_raddr_seg { raddr: Be<u64>, rkey: Be<u32>, _reserved: u32 }
    struct mlx5_wqe_atomic_seg { swap_add: Be<u64>, compare: Be<u64> }
    struct mlx5_wqe_data_seg { byte_count: Be<u32>, lkey: Be<u32>, addr: Be<u64> }
    struct mlx5_wqe_inl_data_seg { byte_count: Be<u32> }
    struct mlx5_wqe_srq_next_seg { _before: [u8; 2], next_wqe_index: Be<u16>, _after: [u8; 12] }
    struct mlx5_cqe64 {
        _before: [u8; 22], slid: Be<u16>, flags_rqpn: Be<u32>, _offloads: [u8; 4],
        srqn_uidx: Be<u32>, imm_inval_pkey: [u8; 4], _app: [u8; 4], byte_cnt: Be<u32>,
        timestamp: Be<u64>, sop_drop_qpn: Be<u32>, wqe_counter: Be<u16>, signature: u8, op_own: u8,
    }
    struct mlx5_err_cqe {
        _before: [u8; 32], srqn: Be<u32>, _reserved: [u8; 18], vendor_err_synd: u8, syndrome: u8,
        s_wqe_opcode_qpn: Be<u32>, wqe_counter: Be<u16>, signature: u8, op_own: u8,
    }
}

constants! {
    in "infiniband/mlx5dv.h";
    u8 {
        MLX5_OPCODE_UMR = 0x25, MLX5_WQE_UMR_CTRL_FLAG_INLINE = 0x80,
        MLX5_WQE_UMR_CTRL_FLAG_CHECK_FREE = 0x20, MLX5_WQE_MKEY_CONTEXT_FREE = 0x40,
        MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_LOCAL_WRITE = 8,
        MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_READ = 0x10,
        MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_WRITE = 0x20,
        MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_ATOMIC = 0x40,
    }
    u64 {
        MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN = 1, MLX5_WQE_UMR_CTRL_MKEY_MASK_START_ADDR = 1 << 6,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_MKEY = 1 << 13, MLX5_WQE_UMR_CTRL_MKEY_MASK_QPN = 1 << 14,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_LOCAL_WRITE = 1 << 18,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_READ = 1 << 19,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_WRITE = 1 << 20,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_ATOMIC = 1 << 21,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE = 1 << 29,
    }
}

structs! {
    in "infiniband/mlx5dv.h";
    struct mlx5_wqe_umr_ctrl_seg {
        flags: u8, _reserved0: [u8; 3], klm_octowords: Be<u16>, translation_offset: Be<u16>,
        mkey_mask: Be<u64>, _reserved1: [u8; 32],
    }
    struct mlx5_wqe_mkey_context_seg {
        free: u8, _reserved: u8, access_flags: u8, _fence: u8, qpn_mkey: Be<u32>, _pd: [u8; 8],
        start_addr: Be<u64>, len: Be<u64>, _rest: [u8; 32],
    }
    struct mlx5_wqe_umr_repeat_block_seg {
        byte_count: Be<u32>, op: Be<u32>, repeat_count: Be<u32>, _reserved: u16, num_ent: Be<u16>,
    }
    struct mlx5_wqe_umr_repeat_ent_seg {
        stride: Be<u16>, byte_count: Be<u16>, memkey: Be<u32>, va: Be<u64>,
    }
}
