/* The workloads on libibverbs, with either API for posting and for polling. */

#include "workload.h"
#include <endian.h>

struct rig {
    struct ibv_qp_ex *qp;
    struct mlx5dv_qp_ex *dc;
    struct ibv_srq *srq;
    struct ibv_cq_ex *cq;
    struct ibv_ah *ah;
    uint64_t near, headers, far, peer_key;
    uint32_t lkey, header_lkey, rkey, peer_qp_num, batch;
    uint32_t local[MAX_BATCH], remote[MAX_BATCH];
    /* The lists of the classic API. What is the same in every request is set once. */
    struct ibv_send_wr sends[MAX_BATCH];
    struct ibv_sge send_sges[MAX_BATCH][2];
    struct ibv_recv_wr recvs[RECV_DEPTH];
    struct ibv_sge recv_sges[RECV_DEPTH];
};

INLINE bool is_send(enum work work) { return work == SEND_IMM || work == INLINE_SEND; }
INLINE bool has_imm(enum work work) { return work == SEND_IMM || work == WRITE_IMM; }
INLINE bool is_inline(enum work work) { return work == INLINE_WRITE || work == INLINE_SEND; }
INLINE uint32_t length(enum work work)
{
    return work == INLINE_WRITE ? SHORT_INLINE : work == INLINE_SEND ? LONG_INLINE : PAYLOAD;
}

INLINE uint64_t post_wr(struct rig *rig, enum work work, bool efa)
{
    struct ibv_qp_ex *qp = rig->qp;
    const uint64_t batch = rig->batch;

    ibv_wr_start(qp);
    /* EFA signals every request. */
    qp->wr_flags = efa ? IBV_SEND_SIGNALED : 0;
    for (uint64_t i = 0; i < batch; i++) {
        const uint64_t far = rig->far + (uint64_t)rig->remote[i] * PAYLOAD;
        qp->wr_id = i + 1;
        if (!efa && i + 1 == batch)
            qp->wr_flags = IBV_SEND_SIGNALED;
        if (work == REGION_READ)
            ibv_wr_rdma_read(qp, rig->rkey, far);
        else if (work == WRITE_IMM)
            ibv_wr_rdma_write_imm(qp, rig->rkey, far, htobe32(i + 1));
        else if (work == SEND_IMM)
            ibv_wr_send_imm(qp, htobe32(i + 1));
        else if (work == INLINE_SEND)
            ibv_wr_send(qp);
        else
            ibv_wr_rdma_write(qp, rig->rkey, far);

        if (efa)
            ibv_wr_set_ud_addr(qp, rig->ah, rig->peer_qp_num, QKEY);
        else if (work == PEER_WRITE)
            mlx5dv_wr_set_dc_addr(rig->dc, rig->ah, rig->peer_qp_num, rig->peer_key);

        const uint64_t page = rig->local[i], near = rig->near + page * PAYLOAD;
        if (is_inline(work))
            ibv_wr_set_inline_data(qp, (void *)near, length(work));
        else if (work == TWO_SGE)
            ibv_wr_set_sge_list(qp, 2, (struct ibv_sge[]){{rig->headers + page * HEADER, HEADER, rig->header_lkey},
                                                          {near, PAYLOAD - HEADER, rig->lkey}});
        else
            ibv_wr_set_sge(qp, rig->lkey, near, PAYLOAD);
    }
    return unlikely(ibv_wr_complete(qp)) ? FAILED : 0;
}

INLINE uint64_t post_classic(struct rig *rig, enum work work, bool efa)
{
    const uint64_t batch = rig->batch, near = rig->near, far = rig->far;
    struct ibv_send_wr *last = &rig->sends[batch - 1], *next = last->next, *bad;

    for (uint64_t i = 0; i < batch; i++) {
        const uint64_t page = rig->local[i];
        rig->send_sges[i][work == TWO_SGE].addr = near + page * PAYLOAD;
        if (work == TWO_SGE)
            rig->send_sges[i][0].addr = rig->headers + page * HEADER;
        if (!is_send(work))
            rig->sends[i].wr.rdma.remote_addr = far + (uint64_t)rig->remote[i] * PAYLOAD;
        if (has_imm(work))
            rig->sends[i].imm_data = htobe32(i + 1);
    }
    last->next = NULL;
    last->send_flags |= IBV_SEND_SIGNALED;
    const int failed = ibv_post_send(&rig->qp->qp_base, rig->sends, &bad);
    last->next = next;
    if (!efa)
        last->send_flags &= ~IBV_SEND_SIGNALED;
    return unlikely(failed) ? FAILED : 0;
}

/* Reads one completion. A receive joins the list that ends at `tail`, to be posted again. */
INLINE uint64_t consume(bool receives, uint64_t id, uint32_t len, struct ibv_recv_wr ***tail)
{
    if (!receives)
        return id;
    struct ibv_recv_wr *wr = (void *)id;
    **tail = wr;
    *tail = &wr->next;
    return len + *(const uint64_t *)wr->sg_list->addr;
}

INLINE uint64_t take(struct rig *rig, enum work work, bool efa, bool classic)
{
    const bool receives = work == RECV || work == SRQ_RECV;
    const int count = receives || efa ? rig->batch : 1;
    struct ibv_recv_wr *head, **tail = &head, *bad;
    struct ibv_poll_cq_attr attr = {0};
    struct ibv_cq_ex *cq = rig->cq;
    uint64_t sum = 0;

    if (classic) {
        struct ibv_wc wc[MAX_BATCH];
        if (unlikely(ibv_poll_cq(ibv_cq_ex_to_cq(cq), count, wc) != count))
            return FAILED;
        for (int i = 0; i < count; i++) {
            if (unlikely(wc[i].status))
                return FAILED;
            sum += consume(receives, wc[i].wr_id, wc[i].byte_len, &tail);
        }
    } else {
        if (unlikely(ibv_start_poll(cq, &attr)))
            return FAILED;
        for (int left = count;;) {
            if (unlikely(cq->status))
                return ibv_end_poll(cq), FAILED;
            sum += consume(receives, cq->wr_id, receives ? ibv_wc_read_byte_len(cq) : 0, &tail);
            if (!--left)
                break;
            if (unlikely(ibv_next_poll(cq)))
                return ibv_end_poll(cq), FAILED;
        }
        ibv_end_poll(cq);
    }
    if (!receives)
        return sum;
    *tail = NULL;
    const int failed = work == SRQ_RECV ? ibv_post_srq_recv(rig->srq, head, &bad)
                                        : ibv_post_recv(&rig->qp->qp_base, head, &bad);
    return unlikely(failed) ? FAILED : sum;
}

INLINE uint64_t poll_empty(struct rig *rig, bool classic)
{
    struct ibv_poll_cq_attr attr = {0};
    struct ibv_wc wc;

    if (classic)
        return unlikely(ibv_poll_cq(ibv_cq_ex_to_cq(rig->cq), 1, &wc)) ? FAILED : 0;
    return unlikely(ibv_start_poll(rig->cq, &attr) != ENOENT) ? FAILED : 0;
}

/* One function for each combination, so that only the batch's size is decided while the clock runs. */
#define EACH_POLL(X, ...) X(__VA_ARGS__, 0) X(__VA_ARGS__, 1)
#define WR(X, work, efa) EACH_POLL(X, work, efa, 0)
#define BOTH(X, work, efa) WR(X, work, efa) EACH_POLL(X, work, efa, 1)
/* libefa's ibv_post_send takes only sends, and libmlx5's takes no DC address. */
#define RDMA(X, work) BOTH(X, work, 0) WR(X, work, 1)
#define SEND(X, work) BOTH(X, work, 0) BOTH(X, work, 1)
#define EACH(X)                                                                                    \
    RDMA(X, REGION_WRITE) RDMA(X, REGION_READ) RDMA(X, WRITE_IMM) RDMA(X, INLINE_WRITE)            \
    SEND(X, SEND_IMM) SEND(X, INLINE_SEND) BOTH(X, TWO_SGE, 0) WR(X, PEER_WRITE, 0) WR(X, PEER_WRITE, 1) \
    WR(X, RECV, 0) WR(X, RECV, 1) WR(X, SRQ_RECV, 0) WR(X, EMPTY_POLL, 0) WR(X, EMPTY_POLL, 1)
#define NAME(work, efa, old_post, old_poll) run_##work##_##efa##old_post##old_poll
#define DEFINE(work, efa, old_post, old_poll)                                                      \
    static void NAME(work, efa, old_post, old_poll)(void *rig, size_t first, size_t count, pause_fn *pause) \
    {                                                                                              \
        for ((void)first; count; count--) {                                                        \
            if (work == RECV || work == SRQ_RECV || work == EMPTY_POLL)                            \
                pause(0);                                                                          \
            else                                                                                   \
                pause(old_post ? post_classic(rig, work, efa) : post_wr(rig, work, efa));          \
            pause(work == EMPTY_POLL ? poll_empty(rig, old_poll) : take(rig, work, efa, old_poll)); \
        }                                                                                          \
    }
EACH(DEFINE)

/* libibverbs has one way to do each of these pairs. */
static enum work same_as(enum work work)
{
    switch (work) {
    case PAGES:
    case SECOND_WORKER: return REGION_WRITE;
    case PAGE_READS: return REGION_READ;
    case RING: return RECV;
    case SRQ_RING: return SRQ_RECV;
    default: return work;
    }
}

static void build_sends(struct rig *rig, enum work work, bool efa)
{
    for (uint32_t i = 0; i < MAX_BATCH; i++) {
        struct ibv_send_wr *wr = &rig->sends[i];
        rig->send_sges[i][0] = work == TWO_SGE ? (struct ibv_sge){0, HEADER, rig->header_lkey}
                                               : (struct ibv_sge){0, length(work), rig->lkey};
        rig->send_sges[i][1] = (struct ibv_sge){0, PAYLOAD - HEADER, rig->lkey};
        *wr = (struct ibv_send_wr){
            .wr_id = i + 1,
            .next = wr + 1,
            .sg_list = rig->send_sges[i],
            .num_sge = work == TWO_SGE ? 2 : 1,
            .opcode = work == REGION_READ   ? IBV_WR_RDMA_READ
                      : work == WRITE_IMM   ? IBV_WR_RDMA_WRITE_WITH_IMM
                      : work == SEND_IMM    ? IBV_WR_SEND_WITH_IMM
                      : work == INLINE_SEND ? IBV_WR_SEND
                                            : IBV_WR_RDMA_WRITE,
            .send_flags = (efa ? IBV_SEND_SIGNALED : 0) | (is_inline(work) ? IBV_SEND_INLINE : 0),
            .wr.rdma.rkey = rig->rkey,
        };
        if (efa)
            wr->wr.ud = (typeof(wr->wr.ud)){rig->ah, rig->peer_qp_num, QKEY};
    }
}

/* Each receive's id is its own address. */
static bool post_receives(struct rig *rig)
{
    struct ibv_recv_wr *bad;

    for (uint32_t i = 0; i < RECV_DEPTH; i++) {
        struct ibv_recv_wr *wr = &rig->recvs[i];
        rig->recv_sges[i] = (struct ibv_sge){rig->near + i * PAYLOAD, PAYLOAD, rig->lkey};
        *wr = (struct ibv_recv_wr){(uintptr_t)wr, i + 1 < RECV_DEPTH ? wr + 1 : NULL, &rig->recv_sges[i], 1};
    }
    return !(rig->srq ? ibv_post_srq_recv(rig->srq, rig->recvs, &bad)
                      : ibv_post_recv(&rig->qp->qp_base, rig->recvs, &bad));
}

bool workload_open(const struct task *task, struct offer *offer)
{
    const enum work work = same_as(task->work);
    struct queues queues = {0};
    struct rig *rig;

    NEED(open_queues(&queues, task, offer));
    NEED(offer->rig = rig = malloc(sizeof *rig));
    *rig = (struct rig){
        .qp = ibv_qp_to_qp_ex(queues.qp),
        .srq = queues.srq,
        .cq = queues.host.cq,
        .ah = queues.host.ah,
        .near = (uintptr_t)offer->near,
        .headers = (uintptr_t)offer->headers,
        .far = task->far,
        .peer_key = task->peer_key,
        .lkey = queues.near->lkey,
        .header_lkey = queues.headers->lkey,
        .rkey = task->rkey,
        .peer_qp_num = task->peer_qp_num,
        .batch = task->batch,
    };
    if (work == PEER_WRITE && !task->efa)
        rig->dc = mlx5dv_qp_ex_from_ibv_qp_ex(rig->qp);
    build_sends(rig, work, task->efa);
    NEED((work != RECV && work != SRQ_RECV) || post_receives(rig));
    offer->local = rig->local;
    offer->remote = rig->remote;
#define CHOOSE(w, on_efa, old_post, old_poll)                                                      \
    if (work == w && task->efa == on_efa && task->classic_post == old_post && task->classic_poll == old_poll) \
        offer->run = NAME(w, on_efa, old_post, old_poll);
    EACH(CHOOSE)
    return offer->run;
}
