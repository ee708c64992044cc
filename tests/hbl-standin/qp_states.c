/* A queue pair's way from RESET to RTS. */
#include <sys/mman.h>

#include "standin.h"

enum {
    TO_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    TO_RTR = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    TO_RTS = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
             IBV_QP_MAX_QP_RD_ATOMIC,
};

static struct port *port_of(struct qp *qp) {
    return &context_of(qp->ibv.context)->ports[qp->attr.port_num];
}

/* An unknown number silently turns encapsulation off. */
static void use_encap(struct qp *qp, const struct hbldv_qp_attr *direct) {
    struct port *port = port_of(qp);
    if (qp->encap >= 0)
        port->encap_users[qp->encap]--;
    qp->encap = -1;
    if (direct->caps & QP_CAP_ENCAP && direct->encap_num < ENCAPS_PER_PORT &&
        port->encaps >> direct->encap_num & 1) {
        qp->encap = direct->encap_num;
        port->encap_users[qp->encap]++;
    }
}

/* The queue addresses go on being reported, but touching them now faults. */
void reset_qp(struct qp *qp) {
    use_encap(qp, &(struct hbldv_qp_attr){0});
    if (qp->hardware.qp_num) {
        release_number(port_of(qp)->qps, qp->hardware.qp_num);
        port_of(qp)->qp_count--;
    }
    if (qp->hardware.swq_cpu_addr) {
        mprotect(qp->hardware.swq_cpu_addr, qp->queue_bytes, PROT_NONE);
        mprotect(qp->hardware.rwq_cpu_addr, qp->queue_bytes, PROT_NONE);
    }
    qp->hardware.qp_num = 0;
    qp->attr = (struct ibv_qp_attr){.qp_state = IBV_QPS_RESET, .cap = qp->init.cap};
}

static bool mask_fits(enum ibv_qp_state from, enum ibv_qp_state to, int mask) {
    int required = 0, optional = 0;
    if (to == IBV_QPS_INIT && from == IBV_QPS_RESET) {
        required = TO_INIT;
    } else if (to == IBV_QPS_INIT && from == IBV_QPS_INIT) {
        optional = TO_INIT;
    } else if (to == IBV_QPS_RTR && from == IBV_QPS_INIT) {
        required = TO_RTR;
        optional = IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX;
    } else if (to == IBV_QPS_RTS && from == IBV_QPS_RTR) {
        required = TO_RTS;
        optional = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
    } else if (to != IBV_QPS_RESET && to != IBV_QPS_ERR) {
        return false;
    }
    return (mask & required) == required && !(mask & ~(required | optional | IBV_QP_STATE));
}

static bool is_valid_wq_type(uint32_t type) {
    return type == WQ_WRITE || type == WQ_RECV_RDV || type == WQ_READ_RDV || type == WQ_SEND_RDV ||
           type == WQ_READ_RDV_ENDP || type == (WQ_WRITE | WQ_RECV_RDV) ||
           type == (WQ_WRITE | WQ_READ_RDV);
}

static int to_init(struct qp *qp, const struct ibv_qp_attr *in, int mask,
                   const struct hbldv_qp_attr *direct) {
    struct context *context = context_of(qp->ibv.context);
    uint8_t number = mask & IBV_QP_PORT ? in->port_num : qp->attr.port_num;
    int error = check_port_is_set(context, number);
    if (error)
        return error;
    struct port *port = &context->ports[number];
    if (!port->queues.max_num_of_wqs)
        return EPERM;
    if (!is_valid_wq_type(direct->wq_type) || direct->wq_granularity > SWQE_64B ||
        (mask & IBV_QP_PKEY_INDEX && in->pkey_index))
        return EINVAL;
    /* Queue 0 is kept for Ethernet. */
    int qp_num = take_number(port->qps, 1, port->queues.max_num_of_wqs - 1);
    if (qp_num < 0)
        return EINVAL;
    reset_qp(qp);
    port->qp_count++;
    qp->hardware.qp_num = (uint32_t)qp_num;
    qp->granularity = direct->wq_granularity;
    qp->attr.port_num = number;
    return 0;
}

static int to_rtr(struct qp *qp, const struct ibv_qp_attr *in, const struct hbldv_qp_attr *direct) {
    if (in->path_mtu < IBV_MTU_256 || (int)in->path_mtu > MTU_8192 || in->dest_qp_num > MAX_QP_NUM)
        return EINVAL;
    use_encap(qp, direct);
    qp->attr.ah_attr = in->ah_attr;
    qp->attr.path_mtu = in->path_mtu;
    qp->attr.dest_qp_num = in->dest_qp_num;
    qp->attr.rq_psn = in->rq_psn;
    return 0;
}

static int to_rts(struct qp *qp, const struct ibv_qp_attr *in, const struct hbldv_qp_attr *direct) {
    const struct hbldv_wq_array_attr *queues = &port_of(qp)->queues;
    if (qp->init.cap.max_send_wr > queues->max_num_of_wqes_in_wq || in->timeout > 31 ||
        (direct->dest_wq_size && !is_power_of_two(direct->dest_wq_size)))
        return EINVAL;
    use_encap(qp, direct);
    qp->attr.timeout = in->timeout;
    qp->attr.retry_cnt = in->retry_cnt;
    qp->attr.rnr_retry = in->rnr_retry;
    qp->attr.sq_psn = in->sq_psn;
    if (queues->mem_id == MEM_HOST) {
        /* The mappings of an earlier RTS are leaked, as the public library leaks them. */
        qp->queue_bytes = (size_t)queues->max_num_of_wqes_in_wq * (32 << qp->granularity);
        qp->hardware.swq_cpu_addr = map(qp->queue_bytes);
        qp->hardware.rwq_cpu_addr = map(qp->queue_bytes);
    }
    return 0;
}

static void record_direct(const struct hbldv_qp_attr *direct) {
    RECORD(*direct, caps);
    RECORD(*direct, local_key);
    RECORD(*direct, remote_key);
    RECORD(*direct, congestion_wnd);
    RECORD(*direct, qp_num_hint);
    RECORD(*direct, dest_wq_size);
    RECORD(*direct, wq_type);
    RECORD(*direct, wq_granularity);
    RECORD(*direct, priority);
    RECORD(*direct, encap_num);
#if HBL_RELEASE >= 119
    record("qp_to_migrate", (uintptr_t)direct->qp_to_migrate);
#endif
}

/* What the kernel's core refuses before the driver sees it, which leaves the QP as it was. */
static bool core_accepts(struct qp *qp, enum ibv_qp_state to, const struct ibv_qp_attr *in,
                         int mask) {
    const struct ibv_ah_attr *path = &in->ah_attr;
    if (!mask_fits(qp->attr.qp_state, to, mask))
        return false;
    return to != IBV_QPS_RTR || (path->is_global && path->port_num == qp->attr.port_num &&
                                 path->grh.sgid_index < GIDS_PER_PORT);
}

/* `ordered` is a failure that a test has asked for. It counts as one of the driver's. */
static int modify(struct ibv_qp *ibv, const struct ibv_qp_attr *in, int mask,
                  const struct hbldv_qp_attr *attr, int ordered) {
    struct qp *qp = OUTER(ibv, struct qp, ibv);
    enum ibv_qp_state to = mask & IBV_QP_STATE ? in->qp_state : qp->attr.qp_state;
    struct hbldv_qp_attr direct = {.wq_type = WQ_WRITE, .priority = to == IBV_QPS_RTS};
    if (attr)
        READ_WHOLE(direct, attr);
    else if (to > IBV_QPS_RTS)
        return fail(EINVAL);
    record_direct(&direct);
#if HBL_RELEASE >= 119
    if (direct.qp_to_migrate && !(direct.caps & QP_CAP_MIGRATE))
        return fail(EINVAL);
#endif
    if (!core_accepts(qp, to, in, mask))
        return fail(EINVAL);

    int error = ordered;
    if (!error && to == IBV_QPS_RESET)
        reset_qp(qp);
    if (!error && to == IBV_QPS_INIT)
        error = to_init(qp, in, mask, &direct);
    if (!error && to == IBV_QPS_RTR)
        error = to_rtr(qp, in, &direct);
    if (!error && to == IBV_QPS_RTS)
        error = to_rts(qp, in, &direct);
    if (error) {
        if (to == IBV_QPS_RTR || to == IBV_QPS_RTS)
            reset_qp(qp);
        return fail(error);
    }
    /* The driver reports success for ERR, and does nothing. */
    if (to != IBV_QPS_ERR)
        qp->attr.qp_state = to;
    ibv->state = to;
    return 0;
}

EXPORT int hlibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    LOCKED();
    return modify(qp, attr, mask, NULL, injected(__func__));
}

EXPORT int hbldv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
                           struct hbldv_qp_attr *direct) {
    LOCKED();
    if (!device_of(qp->context->device))
        return fail(EOPNOTSUPP);
    return modify(qp, attr, mask, direct, injected(__func__));
}
