//! The commands of `/dev/infiniband/rdma_cm`.

use super::Be;

constants! {
    in "rdma/rdma_user_cm.h";
    u32 {
        RDMA_USER_CM_CMD_CREATE_ID = 0, RDMA_USER_CM_CMD_DESTROY_ID = 1,
        RDMA_USER_CM_CMD_BIND_IP = 2, RDMA_USER_CM_CMD_RESOLVE_IP = 3,
        RDMA_USER_CM_CMD_RESOLVE_ROUTE = 4, RDMA_USER_CM_CMD_QUERY_ROUTE = 5,
        RDMA_USER_CM_CMD_CONNECT = 6, RDMA_USER_CM_CMD_LISTEN = 7, RDMA_USER_CM_CMD_ACCEPT = 8,
        RDMA_USER_CM_CMD_REJECT = 9, RDMA_USER_CM_CMD_DISCONNECT = 10,
        RDMA_USER_CM_CMD_INIT_QP_ATTR = 11, RDMA_USER_CM_CMD_GET_EVENT = 12,
        RDMA_USER_CM_CMD_SET_OPTION = 14, RDMA_USER_CM_CMD_NOTIFY = 15,
        RDMA_USER_CM_CMD_MIGRATE_ID = 18,
    }
    u32 {
        RDMA_OPTION_ID = 0, RDMA_OPTION_ID_TOS = 0, RDMA_OPTION_ID_REUSEADDR = 1,
        RDMA_OPTION_ID_AFONLY = 2, RDMA_OPTION_ID_ACK_TIMEOUT = 3,
    }
    u16 { RDMA_PS_TCP = 0x106 }
}

constants! {
    in "rdma/rdma_cma.h";
    u32 {
        RDMA_CM_EVENT_ADDR_RESOLVED = 0, RDMA_CM_EVENT_ADDR_ERROR = 1,
        RDMA_CM_EVENT_ROUTE_RESOLVED = 2, RDMA_CM_EVENT_ROUTE_ERROR = 3,
        RDMA_CM_EVENT_CONNECT_REQUEST = 4, RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
        RDMA_CM_EVENT_UNREACHABLE = 7, RDMA_CM_EVENT_REJECTED = 8, RDMA_CM_EVENT_ESTABLISHED = 9,
        RDMA_CM_EVENT_DISCONNECTED = 10, RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
        RDMA_CM_EVENT_ADDR_CHANGE = 14, RDMA_CM_EVENT_TIMEWAIT_EXIT = 15,
    }
}

structs! {
    in "linux/in.h";
    struct sockaddr_in { sin_family: u16, sin_port: Be<u16>, sin_addr: [u8; 4], _zero: [u8; 8] }
}

structs! {
    in "linux/in6.h";
    struct sockaddr_in6 {
        sin6_family: u16, sin6_port: Be<u16>, sin6_flowinfo: Be<u32>, sin6_addr: [u8; 16],
        sin6_scope_id: u32,
    }
}

structs! {
    in "rdma/ib_user_sa.h";
    struct ib_user_path_rec {
        dgid: [u8; 16], sgid: [u8; 16], dlid: Be<u16>, slid: Be<u16>, raw_traffic: u32,
        flow_label: Be<u32>, reversible: u32, mtu: u32, pkey: Be<u16>, hop_limit: u8,
        traffic_class: u8, numb_path: u8, sl: u8, mtu_selector: u8, rate_selector: u8, rate: u8,
        packet_life_time_selector: u8, packet_life_time: u8, preference: u8,
    }
}

structs! {
    in "rdma/rdma_user_cm.h";
    struct rdma_ucm_cmd_hdr { cmd: u32, r#in: u16, out: u16 }
    struct rdma_ucm_create_id { uid: u64, response: u64, ps: u16, qp_type: u8, _reserved: [u8; 5] }
    struct rdma_ucm_create_id_resp { id: u32 }
    struct rdma_ucm_destroy_id { response: u64, id: u32, _reserved: u32 }
    struct rdma_ucm_destroy_id_resp { events_reported: u32 }
    struct rdma_ucm_bind_ip { response: u64, addr: sockaddr_in6, id: u32 }
    struct rdma_ucm_resolve_ip {
        src_addr: sockaddr_in6, dst_addr: sockaddr_in6, id: u32, timeout_ms: u32,
    }
    struct rdma_ucm_resolve_route { id: u32, timeout_ms: u32 }
    struct rdma_ucm_query { response: u64, id: u32, option: u32 }
    struct rdma_ucm_query_route_resp {
        node_guid: u64, ib_route: [ib_user_path_rec; 2], src_addr: sockaddr_in6,
        dst_addr: sockaddr_in6, num_paths: u32, port_num: u8, _reserved: [u8; 3], ibdev_index: u32,
        _reserved1: u32,
    }
    struct rdma_ucm_conn_param {
        qp_num: u32, qkey: u32, private_data: [u8; 256], private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry_count: u8, valid: u8,
    }
    struct rdma_ucm_connect {
        conn_param: rdma_ucm_conn_param, id: u32, _reserved: u32, ece: rdma_ucm_ece,
    }
    struct rdma_ucm_listen { id: u32, backlog: u32 }
    struct rdma_ucm_accept {
        uid: u64, conn_param: rdma_ucm_conn_param, id: u32, _reserved: u32, ece: rdma_ucm_ece,
    }
    struct rdma_ucm_reject {
        id: u32, private_data_len: u8, reason: u8, _reserved: [u8; 2], private_data: [u8; 256],
    }
    struct rdma_ucm_disconnect { id: u32 }
    struct rdma_ucm_init_qp_attr { response: u64, id: u32, qp_state: u32 }
    struct rdma_ucm_notify { id: u32, event: u32 }
    struct rdma_ucm_get_event { response: u64 }
    struct rdma_ucm_set_option { optval: u64, id: u32, level: u32, optname: u32, optlen: u32 }
    struct rdma_ucm_migrate_id { response: u64, id: u32, fd: u32 }
    struct rdma_ucm_migrate_resp { events_reported: u32 }
    struct rdma_ucm_ece { vendor_id: u32, attr_mod: u32 }
    struct rdma_ucm_event_resp {
        uid: u64, id: u32, event: u32, status: i32, conn as "param.conn": rdma_ucm_conn_param,
        _rest_of_param: [u8; 32], _reserved: u32, ece: rdma_ucm_ece,
    }
}
