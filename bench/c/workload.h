/* The workloads' interface, which src/workload/task.rs describes, and their queues. */

#include "common.h"
#include <infiniband/mlx5dv.h>

enum { PAYLOAD = 256, HEADER = 16, SHORT_INLINE = 8, LONG_INLINE = 64 };
enum { AREA_PAGES = 1024, RECV_DEPTH = 128, MAX_BATCH = 256 };
enum work {
    PAGES, PAGE_READS, RING, SRQ_RING, REGION_WRITE, WRITE_IMM, PEER_WRITE, TWO_SGE, RECV, EMPTY_POLL,
    SEND_IMM, REGION_READ, INLINE_WRITE, INLINE_SEND, SECOND_WORKER, SRQ_RECV,
};

struct task {
    const char *device;
    enum work work;
    uint32_t batch, send_depth, cq_entries;
    bool efa, classic_post, classic_poll;
    uint32_t peer_qp_num, peer_psn, rkey;
    uint64_t peer_key, far;
};

typedef void run_fn(void *rig, size_t first, size_t count, pause_fn *);

struct offer {
    run_fn *run;
    void *rig;
    void *near, *headers;
    uint32_t *local, *remote;
    uint32_t qp_num;
    bool reports_each;
};

struct queues {
    struct host host;
    struct ibv_qp *qp;
    struct ibv_srq *srq;
    struct ibv_mr *near, *headers;
};

static inline struct ibv_qp *new_dci(struct host *host, struct ibv_qp_init_attr_ex *init)
{
    struct mlx5dv_qp_init_attr dc = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
        .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI,
    };
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .path_mtu = IBV_MTU_4096,
        .ah_attr = host->path,
        .max_rd_atomic = 1,
        .timeout = 16,
    };
    struct ibv_qp *qp;

    init->qp_type = IBV_QPT_DRIVER;
    init->cap.max_recv_wr = init->cap.max_recv_sge = 0;
    NEED(qp = mlx5dv_create_qp(host->context, init, &dc));
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT));
    attr.qp_state = IBV_QPS_RTR;
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_AV));
    attr.qp_state = IBV_QPS_RTS;
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                   IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
    return qp;
}

/* Makes the task's queues and memory, and puts them in the offer. */
static inline bool open_queues(struct queues *queues, const struct task *task, struct offer *offer)
{
    const enum work work = task->work;
    const uint32_t max_inline = work == INLINE_SEND ? LONG_INLINE : work == INLINE_WRITE ? SHORT_INLINE : 0;
    struct host *host = &queues->host;

    NEED(task->batch <= MAX_BATCH && open_host(host, task->device, task->efa, task->cq_entries));
    NEED(queues->near = new_area(host, AREA_PAGES * PAYLOAD));
    NEED(queues->headers = new_area(host, AREA_PAGES * HEADER));

    struct ibv_qp_init_attr_ex attr =
        qp_attr(host, (struct ibv_qp_cap){task->send_depth, RECV_DEPTH, work == TWO_SGE ? 2 : 1, 1, max_inline});
    if (work == SRQ_RING || work == SRQ_RECV) {
        struct ibv_srq_init_attr srq = {.attr = {.max_wr = RECV_DEPTH, .max_sge = 1}};
        NEED(attr.srq = queues->srq = ibv_create_srq(host->parent, &srq));
    }
    if (task->efa) {
        NEED(queues->qp = new_srd(host, &attr, work == INLINE_WRITE ? EFADV_QP_FLAGS_INLINE_WRITE : 0));
    } else if (work == PEER_WRITE) {
        NEED(queues->qp = new_dci(host, &attr));
    } else {
        NEED(queues->qp = ibv_create_qp_ex(host->context, &attr));
        NEED(connect_rc(host, queues->qp, task->peer_qp_num, task->peer_psn));
    }
    offer->near = queues->near->addr;
    offer->headers = queues->headers->addr;
    offer->qp_num = queues->qp->qp_num;
    offer->reports_each = task->efa;
    return true;
}
