/* The microbenchmarks in C, with either API for posting and for polling. src/micro/rig.rs describes
 * the interface. */

#include "common.h"

enum { MOST = 32, PAGE = 4096, SMALL = 8, ENTRIES = 128, TURNS = 2048 };
enum { COUNT = 0x12345678 };
enum { WRITE, SEND, READ, COUNTER };

struct job {
    uint32_t work, batch;
    bool signal_last, classic_post, classic_poll;
};

struct rig {
    struct ibv_qp_ex *turns[TURNS];
    struct ibv_cq_ex *cq;
    uint64_t near, far;
    uint32_t lkey, rkey;
    /* On EFA only. */
    struct ibv_ah *ah;
    struct ibv_comp_cntr *counter;
    /* The lists of the classic API, which are built once, as perftest's are. */
    struct ibv_send_wr sends[MOST];
    struct ibv_recv_wr recvs[MOST];
    struct ibv_sge send_pieces[MOST], recv_pieces[MOST];
};

typedef void run_fn(struct rig *, size_t first, size_t count, pause_fn *);

struct plan {
    run_fn *run;
    uintptr_t from[MOST], to[MOST];
};

INLINE uint64_t post(struct rig *rig, struct ibv_qp_ex *qp, int work, int batch, bool last_only,
                     bool efa, bool classic)
{
    struct ibv_recv_wr *bad_recv;
    struct ibv_send_wr *bad_send;

    if (work == SEND && unlikely(ibv_post_recv(&qp->qp_base, rig->recvs, &bad_recv)))
        return FAILED;
    if (classic) {
        for (int i = 0; efa && i < batch; i++)
            rig->sends[i].wr.ud.remote_qpn = qp->qp_base.qp_num;
        return unlikely(ibv_post_send(&qp->qp_base, rig->sends, &bad_send)) ? FAILED : 0;
    }
    ibv_wr_start(qp);
    for (uint64_t i = 0; i < (uint64_t)batch; i++) {
        qp->wr_id = i + 1;
        qp->wr_flags = !last_only || i + 1 == (uint64_t)batch ? IBV_SEND_SIGNALED : 0;
        if (work == WRITE)
            ibv_wr_rdma_write(qp, rig->rkey, rig->far + i * PAGE);
        else if (work == READ)
            ibv_wr_rdma_read(qp, rig->rkey, rig->far + i * PAGE);
        else
            ibv_wr_send(qp);
        if (efa)
            ibv_wr_set_ud_addr(qp, rig->ah, qp->qp_base.qp_num, QKEY);
        if (work == SEND)
            ibv_wr_set_inline_data(qp, (void *)(rig->near + i * PAGE), SMALL);
        else
            ibv_wr_set_sge(qp, rig->lkey, rig->near + i * PAGE, work == READ ? PAGE : SMALL);
    }
    return unlikely(ibv_wr_complete(qp)) ? FAILED : 0;
}

INLINE uint64_t take(struct rig *rig, int work, int batch, bool last_only, bool classic)
{
    const int count = (last_only ? 1 : batch) + (work == SEND ? batch : 0);
    struct ibv_cq_ex *cq = rig->cq;
    uint64_t sum = 0;

    if (classic) {
        struct ibv_wc wc[2 * MOST];
        if (unlikely(ibv_poll_cq(ibv_cq_ex_to_cq(cq), count, wc) != count))
            return FAILED;
        for (int i = 0; i < count; i++) {
            if (unlikely(wc[i].status))
                return FAILED;
            if (work == SEND && wc[i].wr_id > MOST && unlikely(wc[i].byte_len != SMALL))
                return FAILED;
            sum += wc[i].wr_id;
        }
        return sum;
    }
    struct ibv_poll_cq_attr attr = {0};
    if (unlikely(ibv_start_poll(cq, &attr)))
        return FAILED;
    for (int left = count;;) {
        if (unlikely(cq->status))
            goto failed;
        if (work == SEND && cq->wr_id > MOST && unlikely(ibv_wc_read_byte_len(cq) != SMALL))
            goto failed;
        sum += cq->wr_id;
        if (!--left)
            break;
        if (unlikely(ibv_next_poll(cq)))
            goto failed;
    }
    ibv_end_poll(cq);
    return sum;
failed:
    ibv_end_poll(cq);
    return FAILED;
}

/* One function for each combination, so that nothing is decided while the clock runs. */
#define EACH_API(X, ...) X(__VA_ARGS__, 0, 0) X(__VA_ARGS__, 0, 1) X(__VA_ARGS__, 1, 0) X(__VA_ARGS__, 1, 1)
#define EACH_KIND(X, ...) EACH_API(X, __VA_ARGS__, 0, 0) EACH_API(X, __VA_ARGS__, 1, 0) EACH_API(X, __VA_ARGS__, 0, 1)
#define EACH_BATCH(X, work) EACH_KIND(X, work, 1) EACH_KIND(X, work, 32)
#define EACH(X) EACH_BATCH(X, WRITE) EACH_BATCH(X, SEND) EACH_BATCH(X, READ)
#define NAME(work, batch, last, efa, old_post, old_poll) run_##work##_##batch##_##last##efa##old_post##old_poll
#define DEFINE(work, batch, last, efa, old_post, old_poll)                                   \
    static void NAME(work, batch, last, efa, old_post, old_poll)(                            \
        struct rig *rig, size_t first, size_t count, pause_fn *pause)                        \
    {                                                                                        \
        for (struct ibv_qp_ex **qp = rig->turns + first, **end = qp + count; qp < end; qp++) { \
            pause(post(rig, *qp, work, batch, last, efa, old_post));                         \
            pause(take(rig, work, batch, last, old_poll));                                   \
        }                                                                                    \
    }
EACH(DEFINE)

static void read_counter(struct rig *rig, size_t first, size_t count, pause_fn *pause)
{
    for (size_t turn = first; turn < first + count; turn++) {
        uint64_t value;
        pause(0);
        pause(unlikely(ibv_read_comp_cntr(rig->counter, &value)) ? FAILED : value);
    }
}

static void build_lists(struct rig *rig, const struct job *job)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ};

    for (uint32_t i = 0; i < job->batch; i++) {
        bool last = i + 1 == job->batch;
        uint64_t near = rig->near + i * PAGE, far = rig->far + i * PAGE;
        rig->send_pieces[i] = (struct ibv_sge){near, job->work == READ ? PAGE : SMALL, rig->lkey};
        rig->recv_pieces[i] = (struct ibv_sge){far, PAGE, rig->lkey};
        rig->recvs[i] = (struct ibv_recv_wr){
            MOST + i + 1, last ? NULL : &rig->recvs[i + 1], &rig->recv_pieces[i], 1};
        rig->sends[i] = (struct ibv_send_wr){
            .wr_id = i + 1,
            .next = last ? NULL : &rig->sends[i + 1],
            .sg_list = &rig->send_pieces[i],
            .num_sge = 1,
            .opcode = opcodes[job->work],
            .send_flags = (last || !job->signal_last ? IBV_SEND_SIGNALED : 0) |
                          (job->work == SEND ? IBV_SEND_INLINE : 0),
            .wr.rdma = {far, rig->rkey},
        };
        if (rig->ah) {
            rig->sends[i].wr.ud.ah = rig->ah;
            rig->sends[i].wr.ud.remote_qkey = QKEY;
        }
    }
}

bool rig_select(struct rig *rig, const struct job *job, struct plan *plan)
{
    if (job->work == COUNTER) {
        struct ibv_comp_cntr_init_attr attr = {.type = IBV_COMP_CNTR_TYPE_WRS};
        if (!rig->counter)
            rig->counter = ibv_create_comp_cntr(rig->cq->context, &attr);
        plan->run = read_counter;
        return rig->counter && !ibv_set_comp_cntr(rig->counter, COUNT);
    }
    build_lists(rig, job);
    for (int i = 0; i < MOST; i++) {
        plan->from[i] = (job->work == READ ? rig->far : rig->near) + i * PAGE;
        plan->to[i] = (job->work == READ ? rig->near : rig->far) + i * PAGE;
    }
#define CHOOSE(w, b, last, efa, old_post, old_poll)                                       \
    if (job->work == w && job->batch == b && job->signal_last == last && !!rig->ah == efa && \
        job->classic_post == old_post && job->classic_poll == old_poll)                   \
        plan->run = NAME(w, b, last, efa, old_post, old_poll);
    EACH(CHOOSE)
    return plan->run;
}

struct rig *rig_open(const char *name, bool efa, uint32_t count)
{
    struct host host;
    struct ibv_mr *mr;
    struct rig *rig;

    NEED(open_host(&host, name, efa, ENTRIES));
    NEED(mr = new_area(&host, 2 * MOST * PAGE));
    NEED(rig = calloc(1, sizeof *rig));
    rig->cq = host.cq;
    rig->ah = efa ? host.ah : NULL;
    rig->near = (uintptr_t)mr->addr;
    rig->far = rig->near + MOST * PAGE;
    rig->lkey = mr->lkey;
    rig->rkey = mr->rkey;
    for (uint32_t i = 0; i < count; i++) {
        struct ibv_qp_init_attr_ex attr = qp_attr(&host, (struct ibv_qp_cap){MOST, MOST, 1, 1, SMALL});
        struct ibv_qp *qp = efa ? new_srd(&host, &attr, 0) : ibv_create_qp_ex(host.context, &attr);
        NEED(qp && (efa || connect_rc(&host, qp, qp->qp_num, 0)));
        for (uint32_t turn = i; turn < TURNS; turn += count)
            rig->turns[turn] = ibv_qp_to_qp_ex(qp);
    }
    return rig;
}
