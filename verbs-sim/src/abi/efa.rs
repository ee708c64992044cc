//! EFA's part of each command, and its rings. `efa_io_defs.h` is in libefa's source alone.

constants! {
    in "rdma/efa-abi.h";
    u32 {
        #[newer] EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_TX_BATCH = 1,
        #[newer] EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_MIN_SQ_WR = 2,
        EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE = 1, EFA_USER_CMDS_SUPP_UDATA_CREATE_AH = 2,
        EFA_CREATE_CQ_RESP_DB_OFF = 1, EFA_QP_DRIVER_TYPE_SRD = 0,
    }
    u32 {
        EFA_QUERY_DEVICE_CAPS_RDMA_READ = 1, EFA_QUERY_DEVICE_CAPS_RNR_RETRY = 2,
        EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS = 4, EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID = 8,
        #[newer] EFA_QUERY_DEVICE_CAPS_DATA_POLLING_128 = 16,
        #[newer] EFA_QUERY_DEVICE_CAPS_RDMA_WRITE = 32,
        #[newer] EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV = 64,
        #[newer] EFA_QUERY_DEVICE_CAPS_CQ_WITH_EXT_MEM = 128,
        #[newer] EFA_QUERY_DEVICE_CAPS_COMP_CNTR = 0x100,
        #[newer] EFA_QUERY_DEVICE_CAPS_SQ_64_BIT_REQ_ID = 0x200,
    }
    u8 {
        EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL = 1, EFA_CREATE_CQ_WITH_SGID = 2,
        #[newer] EFA_CREATE_CQ_WITH_SQ_COMP_64_BIT_REQ_ID = 4,
    }
    u16 {
        #[newer] EFA_CREATE_QP_WITH_UNSOLICITED_WRITE_RECV = 1,
        #[newer] EFA_CREATE_QP_WITH_SQ_64_BIT_REQ_ID = 2,
    }
    u16 {
        #[newer] EFA_IB_METHOD_MR_QUERY = 0x1000, #[newer] EFA_IB_ATTR_QUERY_MR_HANDLE = 0x1000,
        #[newer] EFA_IB_ATTR_QUERY_MR_RESP_IC_ID_VALIDITY = 0x1001,
        #[newer] EFA_IB_ATTR_QUERY_MR_RESP_RECV_IC_ID = 0x1002,
        #[newer] EFA_IB_ATTR_QUERY_MR_RESP_RDMA_RECV_IC_ID = 0x1004,
        #[newer] EFA_IB_ATTR_CREATE_COMP_CNTR_COMP_BUFFER = 0x1000,
        #[newer] EFA_IB_ATTR_CREATE_COMP_CNTR_ERR_BUFFER = 0x1001,
    }
}

structs! {
    in "rdma/efa-abi.h";
    struct efa_ibv_alloc_ucontext_cmd { #[newer] supported_caps: u32, _reserved_20: [u8; 4] }
    struct efa_ibv_alloc_ucontext_resp {
        comp_mask: u32, cmds_supp_udata_mask: u32, sub_cqs_per_cq: u16, inline_buf_size: u16,
        max_llq_size: u32, max_tx_batch: u16, min_sq_wr: u16, #[newer] inline_buf_size_ex: u16,
        _reserved_b0: [u8; 2],
    }
    struct efa_ibv_ex_query_device_resp {
        comp_mask: u32, max_sq_wr: u32, max_rq_wr: u32, max_sq_sge: u16, max_rq_sge: u16,
        max_rdma_size: u32, device_caps: u32,
    }
    struct efa_ibv_alloc_pd_resp { comp_mask: u32, pdn: u16, _reserved_30: [u8; 2] }
    struct efa_ibv_create_ah_resp { comp_mask: u32, efa_address_handle: u16, _reserved_30: [u8; 2] }
    struct efa_ibv_create_cq {
        comp_mask: u32, cq_entry_size: u32, num_sub_cqs: u16, flags: u8, _reserved_58: [u8; 5],
    }
    struct efa_ibv_create_cq_resp {
        comp_mask: u32, _reserved_20: [u8; 4], q_mmap_key: u64, q_mmap_size: u64, cq_idx: u16,
        _reserved_d0: [u8; 2], db_off: u32, db_mmap_key: u64,
    }
    struct efa_ibv_create_qp {
        comp_mask: u32, rq_ring_size: u32, sq_ring_size: u32, driver_qp_type: u32,
        #[newer] flags: u16, #[newer] sl: u8, _reserved_98: [u8; 5],
    }
    struct efa_ibv_create_qp_resp {
        comp_mask: u32, rq_db_offset: u32, sq_db_offset: u32, llq_desc_offset: u32,
        rq_mmap_key: u64, rq_mmap_size: u64, rq_db_mmap_key: u64, sq_db_mmap_key: u64,
        llq_desc_mmap_key: u64, send_sub_cq_idx: u16, recv_sub_cq_idx: u16, _reserved_1e0: [u8; 4],
    }
}

constants! {
    in "efa_io_defs.h";
    u8 {
        EFA_IO_SEND_QUEUE = 1, EFA_IO_RECV_QUEUE = 2, EFA_IO_SEND = 0,
        EFA_IO_RDMA_READ = 1, EFA_IO_RDMA_WRITE = 2,
    }
    u8 {
        EFA_IO_COMP_STATUS_OK = 0, EFA_IO_COMP_STATUS_FLUSHED = 1,
        EFA_IO_COMP_STATUS_LOCAL_ERROR_INVALID_AH = 4,
        EFA_IO_COMP_STATUS_LOCAL_ERROR_INVALID_LKEY = 5,
        EFA_IO_COMP_STATUS_LOCAL_ERROR_BAD_LENGTH = 6,
        EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_ADDRESS = 7,
        EFA_IO_COMP_STATUS_REMOTE_ERROR_ABORT = 8,
        EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_DEST_QPN = 9,
        EFA_IO_COMP_STATUS_REMOTE_ERROR_RNR = 10,
        EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_LENGTH = 11,
        EFA_IO_COMP_STATUS_REMOTE_ERROR_FEATURE_MISMATCH = 18,
        EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_STATUS = 12,
        EFA_IO_COMP_STATUS_LOCAL_ERROR_UNRESP_REMOTE = 13,
        EFA_IO_COMP_STATUS_REMOTE_ERROR_UNKNOWN_PEER = 14,
        EFA_IO_COMP_STATUS_LOCAL_ERROR_UNREACH_REMOTE = 15,
    }
    usize {
        EFA_IO_TX_DESC_INLINE_MAX_SIZE = 32,
        EFA_IO_TX_DESC_INLINE_MAX_SIZE_128 = 80,
    }
}

structs! {
    in "efa_io_defs.h";
    struct efa_io_tx_meta_desc {
        req_id: u16, ctrl1: u8, ctrl2: u8, dest_qp_num: u16, length: u16, immediate_data: u32,
        ah: u16, ctrl3: u8, _reserved: u8, qkey: u32, _reserved2: [u8; 6], req_id_ex: [u8; 6],
    }
    struct efa_io_tx_buf_desc { length: u32, lkey: u32, buf_addr_lo: u32, buf_addr_hi: u32 }
    struct efa_io_remote_mem_addr { length: u32, rkey: u32, buf_addr_lo: u32, buf_addr_hi: u32 }
    struct efa_io_rx_desc {
        buf_addr_lo: u32, buf_addr_hi: u32, req_id: u16, length: u16, lkey_ctrl: u32,
    }
    struct efa_io_cdesc_common { req_id: u16, status: u8, flags: u8, qp_num: u16 }
    struct efa_io_tx_cdesc { common: efa_io_cdesc_common, req_id_ex: [u8; 6], _reserved: [u8; 4] }
    struct efa_io_rx_cdesc {
        common: efa_io_cdesc_common, length: u16, ah: u16, src_qp_num: u16, imm: u32,
    }
    struct efa_io_rx_cdesc_ex { base: efa_io_rx_cdesc, u: [u8; 16] }
}
