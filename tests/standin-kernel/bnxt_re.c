/* Broadcom's bnxt_re on a Thor NIC. */
#include "kernel.h"

void driver_context(void *response)
{
    enum { HAVE_CCTX = 0x01, HAVE_MODE = 0x02, WQE_MODE_STATIC = 0 };
    struct bnxt_re_uctx_resp {
        uint32_t dev_id, max_qp, pg_size, cqe_sz, max_cqd, rsvd;
        uint64_t comp_mask;
        uint32_t chip_id0, chip_id1, mode, rsvd1;
    };
    *(struct bnxt_re_uctx_resp *)response = (struct bnxt_re_uctx_resp){
        .comp_mask = HAVE_CCTX | HAVE_MODE,
        .max_qp = MAX_OBJECTS,
        .pg_size = PAGE,
        .cqe_sz = 32,
        .max_cqd = 1 << 15,
        .chip_id0 = PCI_DEVICE,
        .mode = WQE_MODE_STATIC,
    };
}

void driver_device(struct ib_uverbs_ex_query_device_resp *device)
{
    enum { ATOMIC_GLOB = 2 };
    device->base.atomic_cap = ATOMIC_GLOB;
    device->base.max_srq = MAX_OBJECTS;
    device->base.max_srq_wr = 4096;
    device->base.max_srq_sge = 6;
}

/* The driver reports its whole ring, which from rdma-core 51 the library asks for at twice the size. */
void driver_cq(struct ib_uverbs_create_cq_resp *cq, const void *request, void *response)
{
    struct bnxt_re_cq_resp {
        uint32_t cqid, tail, phase;
    } *answer = response;
    cq->cqe = power_of_two_from(cq->cqe + 1);
    answer->phase = 1;
}

int driver_qp(struct ib_uverbs_create_qp_resp *qp, const void *request, void *response,
              struct rings *rings)
{
    const struct bnxt_re_qp_req {
        const void *qpsva, *qprva;
    } *asked = request;
    struct bnxt_re_qp_resp {
        uint32_t qpid;
    } *answer = response;
    *rings = (struct rings){asked->qpsva, asked->qprva};
    answer->qpid = qp->qpn;
    return 0;
}
