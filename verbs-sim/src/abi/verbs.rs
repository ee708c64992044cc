//! The structures of uverbs, and the numbers that it shares with libibverbs.

use super::Be;

constants! {
    in "rdma/ib_user_verbs.h";
    u32 {
        IB_USER_VERBS_CMD_QUERY_DEVICE = 1, IB_USER_VERBS_CMD_ALLOC_PD = 3,
        IB_USER_VERBS_CMD_DEALLOC_PD = 4, IB_USER_VERBS_CMD_CREATE_AH = 5,
        IB_USER_VERBS_CMD_DESTROY_AH = 8, IB_USER_VERBS_CMD_REG_MR = 9,
        IB_USER_VERBS_CMD_DEREG_MR = 13, IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL = 17,
        IB_USER_VERBS_CMD_RESIZE_CQ = 19, IB_USER_VERBS_CMD_QUERY_QP = 25,
        IB_USER_VERBS_CMD_MODIFY_QP = 26, IB_USER_VERBS_CMD_MODIFY_SRQ = 33,
        IB_USER_VERBS_CMD_QUERY_SRQ = 34, IB_USER_VERBS_CMD_FLAG_EXTENDED = 0x80000000,
    }
}

constants! {
    in "infiniband/verbs.h";
    u32 {
        IBV_QP_STATE = 1, IBV_QP_CUR_STATE = 2, IBV_QP_EN_SQD_ASYNC_NOTIFY = 4,
        IBV_QP_ACCESS_FLAGS = 8, IBV_QP_PKEY_INDEX = 16, IBV_QP_PORT = 32, IBV_QP_QKEY = 64,
        IBV_QP_AV = 128, IBV_QP_PATH_MTU = 0x100, IBV_QP_TIMEOUT = 0x200, IBV_QP_RETRY_CNT = 0x400,
        IBV_QP_RNR_RETRY = 0x800, IBV_QP_RQ_PSN = 0x1000, IBV_QP_MAX_QP_RD_ATOMIC = 0x2000,
        IBV_QP_MIN_RNR_TIMER = 0x8000, IBV_QP_SQ_PSN = 0x10000, IBV_QP_MAX_DEST_RD_ATOMIC = 0x20000,
        IBV_QP_CAP = 0x80000, IBV_QP_DEST_QPN = 0x100000,
    }
    u32 {
        IBV_EVENT_CQ_ERR = 0, IBV_EVENT_QP_FATAL = 1, IBV_EVENT_QP_REQ_ERR = 2,
        IBV_EVENT_QP_ACCESS_ERR = 3, IBV_EVENT_COMM_EST = 4, IBV_EVENT_SQ_DRAINED = 5,
        IBV_EVENT_DEVICE_FATAL = 8, IBV_EVENT_PORT_ACTIVE = 9, IBV_EVENT_PORT_ERR = 10,
        IBV_EVENT_LID_CHANGE = 11, IBV_EVENT_PKEY_CHANGE = 12, IBV_EVENT_SRQ_LIMIT_REACHED = 15,
        IBV_EVENT_QP_LAST_WQE_REACHED = 16, IBV_EVENT_GID_CHANGE = 18,
    }
    u32 { IBV_QPT_RC = 2, IBV_QPT_UC = 3, IBV_QPT_UD = 4, IBV_QPT_DRIVER = 255 }
    u32 {
        IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4,
        IBV_ACCESS_REMOTE_ATOMIC = 8, IBV_ACCESS_MW_BIND = 16, IBV_ACCESS_ZERO_BASED = 32,
        IBV_ACCESS_ON_DEMAND = 64,
    }
    u64 { IBV_ODP_SUPPORT = 1, IBV_ODP_SUPPORT_IMPLICIT = 2 }
    u32 {
        IBV_ODP_SUPPORT_SEND = 1, IBV_ODP_SUPPORT_RECV = 2, IBV_ODP_SUPPORT_WRITE = 4,
        IBV_ODP_SUPPORT_READ = 8, IBV_ODP_SUPPORT_ATOMIC = 16, IBV_ODP_SUPPORT_SRQ_RECV = 32,
    }
    u8 { IBV_PORT_DOWN = 1, IBV_PORT_ACTIVE = 4 }
}

structs! {
    in "rdma/ib_user_verbs.h";
    struct ib_uverbs_async_event_desc { element: u64, event_type: u32, _reserved: u32 }
    struct ib_uverbs_comp_event_desc { cq_handle: u64 }
    struct ib_uverbs_query_device { response: u64 }
    struct ib_uverbs_query_device_resp {
        fw_ver: u64, node_guid: Be<u64>, sys_image_guid: Be<u64>, max_mr_size: u64,
        page_size_cap: u64, vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32,
        max_qp_wr: u32, device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32,
        max_cqe: u32, max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32,
        max_res_rd_atom: u32, max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32,
        max_ee: u32, max_rdd: u32, max_mw: u32, max_raw_ipv6_qp: u32, max_raw_ethy_qp: u32,
        max_mcast_grp: u32, max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32,
        max_fmr: u32, max_map_per_fmr: u32, max_srq: u32, max_srq_wr: u32, max_srq_sge: u32,
        max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8, _reserved: [u8; 4],
    }
    struct ib_uverbs_query_port_resp {
        port_cap_flags: u32, max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32,
        gid_tbl_len: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8,
        active_mtu: u8, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8,
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8,
        _reserved: u8,
    }
    struct ib_uverbs_alloc_pd { response: u64 }
    struct ib_uverbs_alloc_pd_resp { pd_handle: u32 }
    struct ib_uverbs_dealloc_pd { pd_handle: u32 }
    struct ib_uverbs_reg_mr {
        response: u64, start: u64, length: u64, hca_va: u64, pd_handle: u32, access_flags: u32,
    }
    struct ib_uverbs_reg_mr_resp { mr_handle: u32, lkey: u32, rkey: u32 }
    struct ib_uverbs_dereg_mr { mr_handle: u32 }
    struct ib_uverbs_global_route {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        _reserved: u8,
    }
    struct ib_uverbs_ah_attr {
        grh: ib_uverbs_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8,
        is_global: u8, port_num: u8, _reserved: u8,
    }
    struct ib_uverbs_create_ah {
        response: u64, user_handle: u64, pd_handle: u32, _reserved: u32, attr: ib_uverbs_ah_attr,
    }
    struct ib_uverbs_create_ah_resp { ah_handle: u32 }
    struct ib_uverbs_destroy_ah { ah_handle: u32 }
    struct ib_uverbs_create_comp_channel { response: u64 }
    struct ib_uverbs_create_comp_channel_resp { fd: u32 }
    struct ib_uverbs_resize_cq { response: u64, cq_handle: u32, cqe: u32 }
    struct ib_uverbs_resize_cq_resp { cqe: u32, _reserved: u32 }
    struct ib_uverbs_destroy_cq_resp { comp_events_reported: u32, async_events_reported: u32 }
    struct ib_uverbs_qp_attr {
        qp_attr_mask: u32, qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32,
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        ah_attr: ib_uverbs_ah_attr, alt_ah_attr: ib_uverbs_ah_attr, max_send_wr: u32,
        max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32,
        pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8,
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8,
        retry_cnt: u8, rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, _reserved: [u8; 5],
    }
    struct ib_uverbs_qp_dest {
        dgid: [u8; 16], flow_label: u32, dlid: u16, _reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    struct ib_uverbs_modify_qp {
        dest: ib_uverbs_qp_dest, alt_dest: ib_uverbs_qp_dest, qp_handle: u32, attr_mask: u32,
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        pkey_index: u16, alt_pkey_index: u16, qp_state: u8, cur_qp_state: u8, path_mtu: u8,
        path_mig_state: u8, en_sqd_async_notify: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, _reserved: [u8; 2],
    }
    struct ib_uverbs_ex_modify_qp_resp { comp_mask: u32, response_length: u32 }
    struct ib_uverbs_query_qp { response: u64, qp_handle: u32, attr_mask: u32 }
    struct ib_uverbs_query_qp_resp {
        dest: ib_uverbs_qp_dest, alt_dest: ib_uverbs_qp_dest, max_send_wr: u32, max_recv_wr: u32,
        max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16, alt_pkey_index: u16,
        qp_state: u8, cur_qp_state: u8, path_mtu: u8, path_mig_state: u8, sq_draining: u8,
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8,
        retry_cnt: u8, rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, sq_sig_all: u8,
        _reserved: [u8; 5],
    }
    struct ib_uverbs_modify_srq { srq_handle: u32, attr_mask: u32, max_wr: u32, srq_limit: u32 }
    struct ib_uverbs_query_srq { response: u64, srq_handle: u32, _reserved: u32 }
    struct ib_uverbs_query_srq_resp { max_wr: u32, max_sge: u32, srq_limit: u32, _reserved: u32 }
    struct ib_uverbs_ex_query_device { comp_mask: u32, _reserved: u32 }
    struct ib_uverbs_sge { addr: u64, length: u32, lkey: u32 }
    struct ib_uverbs_odp_caps { general_caps: u64, per_transport_caps: [u32; 3], _reserved: u32 }
    struct ib_uverbs_ex_query_device_resp {
        base: ib_uverbs_query_device_resp, comp_mask: u32, response_length: u32,
        odp_caps: ib_uverbs_odp_caps,
        timestamp_mask: u64, hca_core_clock: u64, device_cap_flags_ex: u64, _rest: [u8; 72],
    }
}

structs! {
    in "rdma/ib_user_ioctl_verbs.h";
    struct ib_uverbs_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    struct ib_uverbs_gid_entry {
        gid: [u8; 16], gid_index: u32, port_num: u32, gid_type: u32, netdev_ifindex: u32,
    }
}

constants! {
    in "rdma/ib_user_ioctl_verbs.h";
    u32 { #[newer] IB_UVERBS_BUFFER_TYPE_DMABUF = 0, #[newer] IB_UVERBS_BUFFER_TYPE_VA = 1 }
    u32 {
        IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH = 0, IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE = 1,
        IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT = 2, IB_UVERBS_ADVISE_MR_FLAG_FLUSH = 1,
    }
}

structs! {
    in "rdma/ib_user_ioctl_verbs.h";
    #[newer]
    struct ib_uverbs_buffer_desc {
        r#type: u32, fd: i32, flags: u32, optional_flags: u32, addr: u64, length: u64,
    }
}

structs! {
    in "rdma/ib_user_ioctl_verbs.h";
    struct ib_uverbs_query_port_resp_ex {
        legacy_resp: ib_uverbs_query_port_resp, port_cap_flags2: u16, _reserved: [u8; 2],
        #[newer] active_speed_ex: u32,
    }
}
