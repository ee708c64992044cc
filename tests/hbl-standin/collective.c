/*
 * The verbs that only the shipped library has. Their signatures are public but their rules are
 * not, so they check little: they are here for their symbols and for the sizes of their structs.
 */
#include "standin.h"

static int check_collective(struct ibv_context *ibv) {
    bool capable = device_of(ibv->device) && context_of(ibv)->capabilities & CAP_COLLECTIVE;
    return capable ? 0 : fail(EOPNOTSUPP);
}

EXPORT int hbldv_reserve_coll_qps(struct ibv_pd *pd, struct hbldv_coll_qp_attr *attr,
                                  struct hbldv_coll_qp *qp) {
    LOCKED();
    if (check_collective(pd->context))
        return errno;
    MAY_FAIL(fail);
    struct hbldv_coll_qp_attr in;
    READ_WHOLE(in, attr);
    RECORD(in, is_scale_out);
    qp->qp_num = MAX_QP_NUM + 1 + context_of(pd->context)->collective_qps++;
    return 0;
}

EXPORT int hbldv_reserve_coll_sched_resources(struct ibv_context *context,
                                              struct hbldv_coll_sched_resources *resources) {
    static const struct hbldv_coll_sched_resources none;
    LOCKED();
    if (check_collective(context))
        return errno;
    MAY_FAIL(fail);
    WRITE_WHOLE(resources, none);
    return 0;
}

#if HBL_RELEASE == 119
EXPORT int hbldv_migrate_qp(struct ibv_qp *qp, struct ibv_qp *successor) {
    MAY_FAIL(fail);
    return qp->state == IBV_QPS_RTS && successor->context == qp->context ? 0 : fail(EINVAL);
}
#elif HBL_RELEASE > 119
EXPORT int hbldv_migrate_qp(struct ibv_qp *qp) {
    MAY_FAIL(fail);
    return qp->state == IBV_QPS_RTS ? 0 : fail(EINVAL);
}
#endif
