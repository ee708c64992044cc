//! Habana's part of each command. No package has these headers.

constants! {
    in "rdma/hbl_user_ioctl_cmds.h";
    u16 {
        HBL_IB_OBJECT_USR_FIFO = 0x1000, HBL_IB_OBJECT_SET_PORT_EX = 0x1001,
        HBL_IB_OBJECT_QUERY_PORT = 0x1002, HBL_IB_OBJECT_ENCAP = 0x1004,
    }
    u16 {
        HBL_IB_METHOD_USR_FIFO_OBJ_CREATE = 0x1000,
        HBL_IB_METHOD_USR_FIFO_OBJ_DESTROY = 0x1001,
        HBL_IB_METHOD_SET_PORT_EX = 0x1000, HBL_IB_METHOD_QUERY_PORT = 0x1001,
        HBL_IB_METHOD_ENCAP_CREATE = 0x1000, HBL_IB_METHOD_ENCAP_DESTROY = 0x1001,
    }
    u16 {
        HBL_IB_ATTR_USR_FIFO_CREATE_HANDLE = 0x1002,
        HBL_IB_ATTR_USR_FIFO_DESTROY_HANDLE = 0x1000,
        HBL_IB_ATTR_ENCAP_CREATE_HANDLE = 0x1002,
        HBL_IB_ATTR_ENCAP_DESTROY_HANDLE = 0x1000,
    }
}

structs! {
    in "rdma/hbl-abi.h";
    struct hbl_ibv_alloc_ucontext_req {
        ports_mask: u64, core_fd: i32, use_dvs: u8, _reserved: [u8; 3],
    }
    struct hbl_ibv_alloc_ucontext_resp { ports_mask: u64, cap_mask: u64 }
    struct hbl_ibv_modify_qp_req {
        local_key: u32, remote_key: u32, congestion_wnd: u32, _reserved0: u32, dest_wq_size: u32,
        priority: u8, wq_type: u8, loopback: u8, congestion_en: u8, _reserved1: u8, _reserved2: u8,
        compression_en: u8, _reserved3: u8, encap_en: u8, encap_num: u8, _reserved4: u8,
        wq_granularity: u8, _reserved5: u8, _reserved6: [u8; 7],
    }
    struct hbl_ibv_modify_qp_resp {
        swq_mem_handle: u64, rwq_mem_handle: u64, swq_mem_size: u32, rwq_mem_size: u32, qp_num: u32,
        _reserved: u32,
    }
    struct hbl_ibv_create_cq_req { port_num: u32, cq_type: u8, flags: u8, _reserved: [u8; 2] }
    struct hbl_ibv_port_create_cq_resp {
        mem_handle: u64, pi_handle: u64, regs_handle: u64, regs_offset: u32, cq_num: u32,
        cq_size: u32, _reserved: u32,
    }
}

structs! {
    in "rdma/hbl_user_ioctl_verbs.h";
    struct hbl_wq_array_attr {
        max_num_of_wqs: u32, max_num_of_wqes_in_wq: u32, mem_id: u8, swq_granularity: u8,
        _reserved0: [u8; 6], _reserved1: [u64; 2],
    }
    struct hbl_uapi_usr_fifo_create_in {
        port_num: u32, _reserved0: u32, _reserved1: u32, usr_fifo_num_hint: u32, mode: u8,
        _reserved2: u8, _reserved3: [u8; 6],
    }
    struct hbl_uapi_usr_fifo_create_out {
        ci_handle: u64, regs_handle: u64, usr_fifo_num: u32, regs_offset: u32, size: u32,
        bp_thresh: u32,
    }
    struct hbl_uapi_set_port_ex_in {
        wq_arr_attr: [hbl_wq_array_attr; 5], qp_wq_bp_offs: u64,
        qp_wq_bp_offs_cnt: u32, port_num: u32, _reserved0: u64, _reserved1: u32, _reserved2: u8,
        advanced: u8, adaptive_timeout_en: u8, _reserved3: u8,
    }
    struct hbl_uapi_query_port_in { port_num: u32, _reserved: u32 }
    struct hbl_uapi_query_port_out {
        max_num_of_qps: u32, num_allocated_qps: u32, max_allocated_qp_num: u32, max_cq_size: u32,
        _reserved0: u32, _reserved1: u32, _reserved2: u32, _reserved3: u32, _reserved4: u32,
        advanced: u8, max_num_of_cqs: u8, max_num_of_usr_fifos: u8, max_num_of_encaps: u8,
        nic_macro_idx: u8, nic_phys_port_idx: u8, _reserved: [u8; 6],
    }
    struct hbl_uapi_encap_create_in {
        tnl_hdr_ptr: u64, tnl_hdr_size: u32, port_num: u32, ipv4_addr: u32, udp_dst_port: u16,
        ip_proto: u16, encap_type: u8, _reserved: [u8; 7],
    }
}
