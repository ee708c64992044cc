/* The C that everything is compared with: a thread domain, a single-threaded CQ, and either API for
 * posting and for polling. src/rig.rs describes the interface. */

#include <infiniband/efadv.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST = 32, PAGE = 4096, SMALL = 8, ENTRIES = 128, TURNS = 2048 };
enum { COUNT = 0x12345678, QKEY = 0x11111111 };
enum { WRITE, SEND, READ, COUNTER };
#define FAILED UINT64_MAX
#define INLINE static inline __attribute__((always_inline))
#define unlikely(condition) __builtin_expect(!!(condition), 0)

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

typedef void pause_fn(uint64_t outcome);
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

static bool connect_rc(struct ibv_qp *qp, uint16_t lid)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_4096,
        .dest_qp_num = qp->qp_num,
        .ah_attr = {.dlid = lid, .port_num = 1},
        .max_dest_rd_atomic = 16,
        .max_rd_atomic = 16,
        .timeout = 16,
    };
    if (ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS))
        return false;
    attr.qp_state = IBV_QPS_RTR;
    if (ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                 IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER))
        return false;
    attr.qp_state = IBV_QPS_RTS;
    return !ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                     IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

static bool start_srd(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
    if (ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY))
        return false;
    attr.qp_state = IBV_QPS_RTR;
    if (ibv_modify_qp(qp, &attr, IBV_QP_STATE))
        return false;
    attr.qp_state = IBV_QPS_RTS;
    return !ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN);
}

/* A rig lasts as long as the process, and a failure ends that, so nothing is freed. */
#define NEED(value) if (!(value)) return perror("baseline.c: " #value), NULL

struct rig *rig_open(const char *name, bool efa, uint32_t count)
{
    struct ibv_device **device;
    struct ibv_context *context;
    struct ibv_parent_domain_init_attr parent = {0};
    struct ibv_port_attr port;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    struct rig *rig;
    void *memory;

    NEED(device = ibv_get_device_list(NULL));
    while (*device && strcmp(ibv_get_device_name(*device), name))
        device++;
    NEED(*device && (context = ibv_open_device(*device)));
    NEED(!ibv_query_port(context, 1, &port));
    NEED(parent.pd = ibv_alloc_pd(context));
    NEED(parent.td = ibv_alloc_td(context, &(struct ibv_td_init_attr){0}));
    NEED(pd = ibv_alloc_parent_domain(context, &parent));
    NEED(memory = aligned_alloc(PAGE, 2 * MOST * PAGE));
    NEED(mr = ibv_reg_mr(parent.pd, memory, 2 * MOST * PAGE,
                         IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE));
    NEED(rig = calloc(1, sizeof *rig));
    rig->near = (uintptr_t)memory;
    rig->far = rig->near + MOST * PAGE;
    rig->lkey = mr->lkey;
    rig->rkey = mr->rkey;

    struct ibv_cq_init_attr_ex cq = {
        .cqe = ENTRIES,
        .wc_flags = IBV_WC_EX_WITH_BYTE_LEN,
        .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
        .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
        .parent_domain = pd,
    };
    NEED(rig->cq = ibv_create_cq_ex(context, &cq));
    if (efa) {
        struct ibv_ah_attr self = {.is_global = 1, .port_num = 1};
        NEED(!ibv_query_gid(context, 1, 0, &self.grh.dgid));
        NEED(rig->ah = ibv_create_ah(parent.pd, &self));
    }
    for (uint32_t i = 0; i < count; i++) {
        struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
        struct ibv_qp_init_attr_ex attr = {
            .send_cq = ibv_cq_ex_to_cq(rig->cq),
            .recv_cq = ibv_cq_ex_to_cq(rig->cq),
            .cap = {MOST, MOST, 1, 1, SMALL},
            .qp_type = efa ? IBV_QPT_DRIVER : IBV_QPT_RC,
            .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            .pd = pd,
            .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ,
        };
        struct ibv_qp *qp = efa ? efadv_create_qp_ex(context, &attr, &srd, sizeof srd)
                                : ibv_create_qp_ex(context, &attr);
        NEED(qp && (efa ? start_srd(qp) : connect_rc(qp, port.lid)));
        for (uint32_t turn = i; turn < TURNS; turn += count)
            rig->turns[turn] = ibv_qp_to_qp_ex(qp);
    }
    return rig;
}
