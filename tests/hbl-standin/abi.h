/* The structs and constants of Intel's shipped hbl ABI, for the release that HBL_RELEASE names. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#if !defined(HBL_RELEASE) || HBL_RELEASE < 116 || HBL_RELEASE > 121
#error "define HBL_RELEASE as a number from 116 (release 1.16) to 121 (release 1.21)"
#endif

enum { MTU_8192 = 6 };
enum { QP_CAP_ENCAP = 0x10, QP_CAP_MIGRATE = 0x40 };
enum { PORT_CAP_ADVANCED = 1 };
enum { MEM_HOST = 1, MEM_DEVICE = 2 };
enum { WQ_ARRAY_GENERIC = 0, WQ_ARRAY_TYPES = 5 };
enum { SWQE_32B = 0, SWQE_64B = 1 };
enum { FIFO_DB = 0, FIFO_CC = 1, FIFO_LAST = HBL_RELEASE >= 118 ? 9 : 8 };
enum { WQ_WRITE = 1, WQ_RECV_RDV = 2, WQ_READ_RDV = 4, WQ_SEND_RDV = 8, WQ_READ_RDV_ENDP = 0x10 };
enum { CQ_QP = 0, CQ_CC = 1 };
enum { ENCAP_NONE = 0, ENCAP_IPV4 = 1, ENCAP_UDP = 2 };
enum { DEVICE_CAP_CC = 1, DEVICE_CAP_COLL = 2 };
enum { SCHED_RESOURCES = HBL_RELEASE >= 118 ? 256 : 128 };

struct hbldv_ucontext_attr {
    uint64_t ports_mask;
    int32_t core_fd;
};

struct hbldv_device_attr {
    uint64_t caps;
#if HBL_RELEASE >= 120
    uint8_t num_ports;
#else
    uint64_t ports_mask;
#endif
#if HBL_RELEASE >= 117
    uint64_t ext_ports_mask;
#endif
#if HBL_RELEASE >= 118
    uint64_t hw_ports_mask;
#endif
};

struct hbldv_device_attr_temp {
    uint64_t caps;
    uint8_t num_ports;
    uint64_t ext_ports_mask, hw_ports_mask;
};

struct hbldv_wq_array_attr {
    uint32_t max_num_of_wqs, max_num_of_wqes_in_wq, mem_id, swq_granularity;
};

struct hbldv_port_ex_attr {
    struct hbldv_wq_array_attr wq_arr_attr[WQ_ARRAY_TYPES];
    uint64_t caps;
    uint32_t qp_wq_bp_offs[16], atomic_fna_fifo_offs[2], port_num;
    uint8_t atomic_fna_mask_size;
};

struct hbldv_query_port_attr {
    uint32_t max_num_of_qps, num_allocated_qps, max_allocated_qp_num, max_cq_size;
    uint32_t max_num_of_scale_out_coll_qps, max_num_of_coll_qps;
    uint32_t base_scale_out_coll_qp_num, base_coll_qp_num, coll_qps_offset;
    uint8_t advanced, max_num_of_cqs, max_num_of_usr_fifos, max_num_of_encaps;
    uint8_t nic_macro_idx, nic_phys_port_idx;
};

struct hbldv_qp_attr {
    uint64_t caps;
    uint32_t local_key, remote_key, congestion_wnd, qp_num_hint, dest_wq_size;
    uint32_t wq_type, wq_granularity;
    uint8_t priority, coll_lag_idx, coll_last_in_lag, encap_num, coll_lag_size;
#if HBL_RELEASE >= 119
    struct ibv_qp *qp_to_migrate;
#endif
};

struct hbldv_query_qp_attr {
    uint32_t qp_num;
    void *swq_cpu_addr, *rwq_cpu_addr;
};

struct hbldv_usr_fifo_attr {
    uint32_t port_num, base_sob_addr, num_sobs, usr_fifo_num_hint, usr_fifo_type;
    uint8_t dir_dup_mask;
};

struct hbldv_usr_fifo {
    void *ci_cpu_addr, *regs_cpu_addr;
    uint32_t regs_offset, usr_fifo_num, size, bp_thresh;
};

struct hbldv_cq_attr {
    uint8_t port_num;
    uint32_t cq_type;
};

struct hbldv_query_cq_attr {
    struct ibv_cq *ibvcq;
    void *mem_cpu_addr, *pi_cpu_addr, *regs_cpu_addr;
    uint32_t cq_size, cq_num, regs_offset, cq_type;
};

struct hbldv_encap_attr {
    uint64_t tnl_hdr_ptr;
    uint32_t tnl_hdr_size, ipv4_addr, port_num;
    union {
        uint16_t udp_dst_port, ip_proto;
    };
    uint32_t encap_type;
};

struct hbldv_encap {
    uint32_t encap_num;
};

struct hbldv_coll_qp_attr {
    uint8_t is_scale_out;
#if HBL_RELEASE >= 121
    uint64_t ports_mask;
#endif
};

struct hbldv_coll_qp {
    uint32_t qp_num;
};

struct hbldv_coll_sched_resource {
    uint32_t type;
    uint8_t id;
    size_t size;
    uint32_t pa_offs;
    void *virt_addr;
};

struct hbldv_coll_sched_resources {
    int32_t num_resources;
    struct hbldv_coll_sched_resource rsrc[SCHED_RESOURCES];
};
