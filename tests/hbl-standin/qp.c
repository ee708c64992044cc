/* Creating, querying and destroying queue pairs. */
#include <sys/mman.h>

#include "standin.h"

static void count_users(struct ibv_qp *qp, int change) {
    OUTER(qp->pd, struct pd, ibv)->users += (unsigned)change;
    OUTER(qp->send_cq, struct cq, ibv)->users += (unsigned)change;
    OUTER(qp->recv_cq, struct cq, ibv)->users += (unsigned)change;
}

EXPORT struct ibv_qp *hlibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
    LOCKED();
    MAY_FAIL(fail_null);
    struct ibv_qp_init_attr in;
    READ_WHOLE(in, attr);
    if (in.qp_type != IBV_QPT_RC)
        return fail_null(EOPNOTSUPP);
    if (in.srq || !in.send_cq || !in.recv_cq || in.send_cq->context != pd->context ||
        in.recv_cq->context != pd->context)
        return fail_null(EINVAL);

    struct context *context = context_of(pd->context);
    struct qp *qp = new_child(context, sizeof *qp);
    uint32_t handle = context->next_handle++;
    qp->init = in;
    qp->attr.cap = in.cap;
    qp->encap = -1;
    qp->ibv = (struct ibv_qp){
        .context = pd->context,
        .qp_context = in.qp_context,
        .pd = pd,
        .send_cq = in.send_cq,
        .recv_cq = in.recv_cq,
        .handle = handle,
        /* Beyond every hardware number, so that a test cannot take one for the other. */
        .qp_num = 0x10000 + handle,
        .state = IBV_QPS_RESET,
        .qp_type = IBV_QPT_RC,
    };
    count_users(&qp->ibv, 1);
    return &qp->ibv;
}

/* Erases the caller's mask but for the PD, so it succeeds without giving an ibv_qp_ex. */
struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr) {
    attr->comp_mask &= IBV_QP_INIT_ATTR_PD;
    if (!attr->comp_mask || attr->pd->context != context)
        return fail_null(EINVAL);
    return hlibv_create_qp(attr->pd, (struct ibv_qp_init_attr *)attr);
}

EXPORT struct ibv_qp_ex *hlibv_qp_to_qp_ex(struct ibv_qp *qp) {
    (void)qp;
    return NULL;
}

EXPORT int hlibv_query_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask,
                          struct ibv_qp_init_attr *init) {
    LOCKED();
    MAY_FAIL(fail);
    struct qp *qp = OUTER(ibv, struct qp, ibv);
    WRITE_WHOLE(attr, qp->attr);
    WRITE_WHOLE(init, qp->init);
    attr->cur_qp_state = attr->qp_state;
    /* The driver puts its latest event's data here, not the access flags. */
    attr->qp_access_flags = 0;
    if (mask & IBV_QP_STATE)
        ibv->state = attr->qp_state;
    return 0;
}

EXPORT int hbldv_query_qp(struct ibv_qp *ibv, struct hbldv_query_qp_attr *attr) {
    LOCKED();
    if (!device_of(ibv->context->device))
        return fail(EOPNOTSUPP);
    MAY_FAIL(fail);
    WRITE_WHOLE(attr, OUTER(ibv, struct qp, ibv)->hardware);
    return 0;
}

/* Unmaps before it can fail. */
EXPORT int hlibv_destroy_qp(struct ibv_qp *ibv) {
    LOCKED();
    struct qp *qp = OUTER(ibv, struct qp, ibv);
    if (qp->hardware.swq_cpu_addr) {
        munmap(qp->hardware.swq_cpu_addr, qp->queue_bytes);
        munmap(qp->hardware.rwq_cpu_addr, qp->queue_bytes);
        qp->hardware.swq_cpu_addr = qp->hardware.rwq_cpu_addr = NULL;
    }
    MAY_FAIL(fail);
    reset_qp(qp);
    count_users(ibv, -1);
    free_child(context_of(ibv->context), qp);
    return 0;
}
