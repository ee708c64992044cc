/* Alibaba's erdma. */
#include "kernel.h"

/* The kernel reports the smaller of the send and receive limits. */
void driver_device(struct ib_uverbs_ex_query_device_resp *device)
{
    device->base.max_sge = device->base.max_sge_rd = 1;
}

void driver_port(struct ib_uverbs_query_port_resp *port)
{
    port->max_msg_sz = -1;
}

void driver_cq(struct ib_uverbs_create_cq_resp *cq, const void *request, void *response)
{
    struct erdma_uresp_create_cq {
        uint32_t cq_id, num_cqe;
    } *answer = response;
    answer->num_cqe = cq->cqe;
}

int driver_qp(struct ib_uverbs_create_qp_resp *qp, const void *request, void *response,
              struct rings *rings)
{
    enum { WQEBBS_PER_SQE = 4, WQEBB = 32 };
    const struct erdma_ureq_create_qp {
        const char *db_record_va, *qbuf_va;
    } *asked = request;
    struct erdma_uresp_create_qp {
        uint32_t qp_id, num_sqe, num_rqe, rq_offset;
    } *answer = response;
    if (!qp->max_send_wr || !qp->max_recv_wr)
        return EINVAL;
    answer->qp_id = qp->qpn;
    answer->num_sqe = power_of_two_from(qp->max_send_wr * WQEBBS_PER_SQE);
    answer->num_rqe = power_of_two_from(qp->max_recv_wr);
    answer->rq_offset = (answer->num_sqe * WQEBB + PAGE - 1) / PAGE * PAGE;
    *rings = (struct rings){asked->qbuf_va, asked->qbuf_va + answer->rq_offset};
    return 0;
}
