/* Holds abi.h to the sizes and offsets that were measured on Intel's headers (x86-64). */
#include "abi.h"

#define SIZE(type, bytes) _Static_assert(sizeof(struct hbldv_##type) == (bytes), #type)
#define FIELD(type, field, offset, bytes)                                                          \
    _Static_assert(offsetof(struct hbldv_##type, field) == (offset) &&                             \
                       sizeof(((struct hbldv_##type *)0)->field) == (bytes),                       \
                   #type "." #field)

/* What differs between releases. */
SIZE(device_attr, HBL_RELEASE >= 118 ? 32 : HBL_RELEASE == 117 ? 24 : 16);
SIZE(qp_attr, HBL_RELEASE >= 119 ? 56 : 48);
SIZE(coll_qp_attr, HBL_RELEASE >= 121 ? 16 : 1);
SIZE(coll_sched_resources, HBL_RELEASE >= 118 ? 8200 : 4104);
FIELD(coll_sched_resources, rsrc, 8, HBL_RELEASE >= 118 ? 8192 : 4096);
#if HBL_RELEASE >= 117
FIELD(device_attr, ext_ports_mask, 16, 8);
#endif
#if HBL_RELEASE >= 118
FIELD(device_attr, hw_ports_mask, 24, 8);
#endif
#if HBL_RELEASE >= 119
FIELD(qp_attr, qp_to_migrate, 48, 8);
#endif
#if HBL_RELEASE >= 120
FIELD(device_attr, num_ports, 8, 1);
#else
FIELD(device_attr, ports_mask, 8, 8);
#endif
#if HBL_RELEASE >= 121
FIELD(coll_qp_attr, ports_mask, 8, 8);
#endif
SIZE(device_attr_temp, 32);
FIELD(device_attr_temp, num_ports, 8, 1);
FIELD(device_attr_temp, ext_ports_mask, 16, 8);
FIELD(device_attr_temp, hw_ports_mask, 24, 8);

/* What every release shares. */
SIZE(coll_qp, 4);
FIELD(coll_qp, qp_num, 0, 4);
FIELD(coll_qp_attr, is_scale_out, 0, 1);
SIZE(coll_sched_resource, 32);
FIELD(coll_sched_resource, type, 0, 4);
FIELD(coll_sched_resource, id, 4, 1);
FIELD(coll_sched_resource, size, 8, 8);
FIELD(coll_sched_resource, pa_offs, 16, 4);
FIELD(coll_sched_resource, virt_addr, 24, 8);
FIELD(coll_sched_resources, num_resources, 0, 4);
SIZE(cq_attr, 8);
FIELD(cq_attr, port_num, 0, 1);
FIELD(cq_attr, cq_type, 4, 4);
FIELD(device_attr, caps, 0, 8);
SIZE(encap, 4);
FIELD(encap, encap_num, 0, 4);
SIZE(encap_attr, 32);
FIELD(encap_attr, tnl_hdr_ptr, 0, 8);
FIELD(encap_attr, tnl_hdr_size, 8, 4);
FIELD(encap_attr, ipv4_addr, 12, 4);
FIELD(encap_attr, port_num, 16, 4);
FIELD(encap_attr, udp_dst_port, 20, 2);
FIELD(encap_attr, ip_proto, 20, 2);
FIELD(encap_attr, encap_type, 24, 4);
SIZE(port_ex_attr, 168);
FIELD(port_ex_attr, wq_arr_attr, 0, 80);
FIELD(port_ex_attr, caps, 80, 8);
FIELD(port_ex_attr, qp_wq_bp_offs, 88, 64);
FIELD(port_ex_attr, atomic_fna_fifo_offs, 152, 8);
FIELD(port_ex_attr, port_num, 160, 4);
FIELD(port_ex_attr, atomic_fna_mask_size, 164, 1);
FIELD(qp_attr, caps, 0, 8);
FIELD(qp_attr, local_key, 8, 4);
FIELD(qp_attr, remote_key, 12, 4);
FIELD(qp_attr, congestion_wnd, 16, 4);
FIELD(qp_attr, qp_num_hint, 20, 4);
FIELD(qp_attr, dest_wq_size, 24, 4);
FIELD(qp_attr, wq_type, 28, 4);
FIELD(qp_attr, wq_granularity, 32, 4);
FIELD(qp_attr, priority, 36, 1);
FIELD(qp_attr, coll_lag_idx, 37, 1);
FIELD(qp_attr, coll_last_in_lag, 38, 1);
FIELD(qp_attr, encap_num, 39, 1);
FIELD(qp_attr, coll_lag_size, 40, 1);
SIZE(query_cq_attr, 48);
FIELD(query_cq_attr, ibvcq, 0, 8);
FIELD(query_cq_attr, mem_cpu_addr, 8, 8);
FIELD(query_cq_attr, pi_cpu_addr, 16, 8);
FIELD(query_cq_attr, regs_cpu_addr, 24, 8);
FIELD(query_cq_attr, cq_size, 32, 4);
FIELD(query_cq_attr, cq_num, 36, 4);
FIELD(query_cq_attr, regs_offset, 40, 4);
FIELD(query_cq_attr, cq_type, 44, 4);
SIZE(query_port_attr, 44);
FIELD(query_port_attr, max_num_of_qps, 0, 4);
FIELD(query_port_attr, num_allocated_qps, 4, 4);
FIELD(query_port_attr, max_allocated_qp_num, 8, 4);
FIELD(query_port_attr, max_cq_size, 12, 4);
FIELD(query_port_attr, max_num_of_scale_out_coll_qps, 16, 4);
FIELD(query_port_attr, max_num_of_coll_qps, 20, 4);
FIELD(query_port_attr, base_scale_out_coll_qp_num, 24, 4);
FIELD(query_port_attr, base_coll_qp_num, 28, 4);
FIELD(query_port_attr, coll_qps_offset, 32, 4);
FIELD(query_port_attr, advanced, 36, 1);
FIELD(query_port_attr, max_num_of_cqs, 37, 1);
FIELD(query_port_attr, max_num_of_usr_fifos, 38, 1);
FIELD(query_port_attr, max_num_of_encaps, 39, 1);
FIELD(query_port_attr, nic_macro_idx, 40, 1);
FIELD(query_port_attr, nic_phys_port_idx, 41, 1);
SIZE(query_qp_attr, 24);
FIELD(query_qp_attr, qp_num, 0, 4);
FIELD(query_qp_attr, swq_cpu_addr, 8, 8);
FIELD(query_qp_attr, rwq_cpu_addr, 16, 8);
SIZE(ucontext_attr, 16);
FIELD(ucontext_attr, ports_mask, 0, 8);
FIELD(ucontext_attr, core_fd, 8, 4);
SIZE(usr_fifo, 32);
FIELD(usr_fifo, ci_cpu_addr, 0, 8);
FIELD(usr_fifo, regs_cpu_addr, 8, 8);
FIELD(usr_fifo, regs_offset, 16, 4);
FIELD(usr_fifo, usr_fifo_num, 20, 4);
FIELD(usr_fifo, size, 24, 4);
FIELD(usr_fifo, bp_thresh, 28, 4);
SIZE(usr_fifo_attr, 24);
FIELD(usr_fifo_attr, port_num, 0, 4);
FIELD(usr_fifo_attr, base_sob_addr, 4, 4);
FIELD(usr_fifo_attr, num_sobs, 8, 4);
FIELD(usr_fifo_attr, usr_fifo_num_hint, 12, 4);
FIELD(usr_fifo_attr, usr_fifo_type, 16, 4);
FIELD(usr_fifo_attr, dir_dup_mask, 20, 1);
SIZE(wq_array_attr, 16);
FIELD(wq_array_attr, max_num_of_wqs, 0, 4);
FIELD(wq_array_attr, max_num_of_wqes_in_wq, 4, 4);
FIELD(wq_array_attr, mem_id, 8, 4);
FIELD(wq_array_attr, swq_granularity, 12, 4);
