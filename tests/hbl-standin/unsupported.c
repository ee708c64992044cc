/* The verbs that the provider lacks. Each is counted and answers EOPNOTSUPP. */
#include "standin.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static int refuse(struct ibv_context *context) {
    LOCKED();
    context_of(context)->device->data_path_calls++;
    return EOPNOTSUPP;
}

static void *refuse_null(struct ibv_context *context) {
    return fail_null(refuse(context));
}

/* Returns +95, which reads as 95 completions. */
static int poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions) {
    return refuse(cq->context);
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
    return refuse(cq->context);
}

/* The posts leave `bad` unset. */
static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    return refuse(qp->context);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    return refuse(qp->context);
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type) {
    return refuse_null(pd->context);
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context,
                                      struct ibv_cq_init_attr_ex *attr) {
    return refuse_null(context);
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr) {
    return refuse_null(context);
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context,
                                          struct ibv_parent_domain_init_attr *attr) {
    return refuse_null(context);
}

void install_unsupported(struct verbs_context *verbs) {
    verbs->context.ops.poll_cq = poll_cq;
    verbs->context.ops.req_notify_cq = req_notify_cq;
    verbs->context.ops.post_send = post_send;
    verbs->context.ops.post_recv = post_recv;
    verbs->context.ops.alloc_mw = alloc_mw;
    verbs->create_cq_ex = create_cq_ex;
    verbs->alloc_td = alloc_td;
    verbs->alloc_parent_domain = alloc_parent_domain;
}

EXPORT struct ibv_mr *hlibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access) {
    return refuse_null(pd->context);
}

EXPORT struct ibv_mr *hlibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length,
                                         uint64_t iova, unsigned access) {
    return refuse_null(pd->context);
}

EXPORT struct ibv_mr *hlibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                          uint64_t iova, int fd, int access) {
    return refuse_null(pd->context);
}

EXPORT int hlibv_dereg_mr(struct ibv_mr *mr) {
    return refuse(mr->context);
}

EXPORT int hlibv_resize_cq(struct ibv_cq *cq, int entries) {
    return refuse(cq->context);
}

EXPORT struct ibv_ah *hlibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) {
    return refuse_null(pd->context);
}

EXPORT struct ibv_ah *hlibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc,
                                              struct ibv_grh *grh, uint8_t port) {
    return refuse_null(pd->context);
}

EXPORT int hlibv_destroy_ah(struct ibv_ah *ah) {
    return refuse(ah->context);
}

EXPORT struct ibv_srq *hlibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr) {
    return refuse_null(pd->context);
}

EXPORT int hlibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask) {
    return refuse(srq->context);
}

EXPORT int hlibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr) {
    return refuse(srq->context);
}

EXPORT int hlibv_destroy_srq(struct ibv_srq *srq) {
    return refuse(srq->context);
}

EXPORT int hlibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid) {
    return refuse(qp->context);
}

EXPORT int hlibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid) {
    return refuse(qp->context);
}
