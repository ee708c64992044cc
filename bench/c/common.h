/* What all the C contenders share: queues on a thread domain with a single-threaded CQ, so that the
 * provider takes no lock. They last as long as the process, which a failure ends, so nothing is freed. */

#include <infiniband/efadv.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { QKEY = 0x11111111 };
#define FAILED UINT64_MAX
#define INLINE static inline __attribute__((always_inline))
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define NEED(value) do { if (!(value)) { perror(#value); return 0; } } while (0)

typedef void pause_fn(uint64_t outcome);

struct host {
    struct ibv_context *context;
    struct ibv_pd *pd, *parent;
    struct ibv_cq_ex *cq;
    /* The way to this same device, where every peer is. */
    struct ibv_ah_attr path;
    struct ibv_ah *ah;
};

static inline bool open_host(struct host *host, const char *name, bool efa, uint32_t entries)
{
    struct ibv_parent_domain_init_attr parent = {0};
    struct ibv_device **device;
    struct ibv_port_attr port;

    NEED(device = ibv_get_device_list(NULL));
    while (*device && strcmp(ibv_get_device_name(*device), name))
        device++;
    NEED(*device && (host->context = ibv_open_device(*device)));
    NEED(!ibv_query_port(host->context, 1, &port));
    NEED(parent.pd = host->pd = ibv_alloc_pd(host->context));
    NEED(parent.td = ibv_alloc_td(host->context, &(struct ibv_td_init_attr){0}));
    NEED(host->parent = ibv_alloc_parent_domain(host->context, &parent));

    struct ibv_cq_init_attr_ex cq = {
        .cqe = entries,
        .wc_flags = IBV_WC_EX_WITH_BYTE_LEN,
        .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
        .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
        .parent_domain = host->parent,
    };
    NEED(host->cq = ibv_create_cq_ex(host->context, &cq));
    host->path = (struct ibv_ah_attr){.dlid = port.lid, .is_global = efa, .port_num = 1};
    NEED(!efa || !ibv_query_gid(host->context, 1, 0, &host->path.grh.dgid));
    NEED(host->ah = ibv_create_ah(host->pd, &host->path));
    return true;
}

static inline struct ibv_mr *new_area(struct host *host, size_t len)
{
    void *memory;

    NEED(memory = aligned_alloc(4096, len));
    return ibv_reg_mr(host->pd, memset(memory, 0, len), len,
                      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
}

static inline struct ibv_qp_init_attr_ex qp_attr(struct host *host, struct ibv_qp_cap cap)
{
    return (struct ibv_qp_init_attr_ex){
        .send_cq = ibv_cq_ex_to_cq(host->cq),
        .recv_cq = ibv_cq_ex_to_cq(host->cq),
        .cap = cap,
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = host->parent,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
                          IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ,
    };
}

/* Both directions start at the same PSN. */
static inline bool connect_rc(struct host *host, struct ibv_qp *qp, uint32_t peer, uint32_t psn)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_4096,
        .dest_qp_num = peer,
        .rq_psn = psn,
        .sq_psn = psn,
        .ah_attr = host->path,
        .max_dest_rd_atomic = 16,
        .max_rd_atomic = 16,
        .timeout = 16,
    };
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                   IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    return !ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                     IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

/* An SRD queue pair that is ready to send. */
static inline struct ibv_qp *new_srd(struct host *host, struct ibv_qp_init_attr_ex *init, uint16_t flags)
{
    struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD, .flags = flags};
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
    struct ibv_qp *qp;

    init->qp_type = IBV_QPT_DRIVER;
    NEED(qp = efadv_create_qp_ex(host->context, init, &srd, sizeof srd));
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    attr.qp_state = IBV_QPS_RTR;
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
    attr.qp_state = IBV_QPS_RTS;
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
    return qp;
}
