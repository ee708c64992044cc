/* AMD's ionic on a Pollara NIC. */
#include "kernel.h"

struct ionic_qdesc {
    const void *addr;
    uint32_t size;
    uint16_t mask;
    uint8_t depth_log2, stride_log2;
};

void driver_context(void *response)
{
    struct ionic_ctx_resp {
        uint32_t rsvd, page_shift;
        uint64_t dbell_offset;
        uint16_t version;
        uint8_t qp_opcodes, admin_opcodes, sq_qtype, rq_qtype, cq_qtype, admin_qtype;
        uint8_t max_stride, max_spec, udma_count;
    };
    *(struct ionic_ctx_resp *)response = (struct ionic_ctx_resp){
        .page_shift = 12,
        .version = 2,
        .qp_opcodes = 32,
        .sq_qtype = 3,
        .rq_qtype = 4,
        .cq_qtype = 5,
        .max_stride = 9,
        .max_spec = 8,
        .udma_count = 1,
    };
}

void driver_device(struct ib_uverbs_ex_query_device_resp *device)
{
    enum { ATOMIC_GLOB = 2 };
    device->base.atomic_cap = ATOMIC_GLOB;
    device->base.max_sge = device->base.max_sge_rd = 8;
    device->base.max_qp_wr = 0xffff;
}

void driver_cq(struct ib_uverbs_create_cq_resp *cq, const void *request, void *response)
{
    struct ionic_cq_resp {
        uint32_t cqid[2];
        uint8_t udma_mask;
    } *answer = response;
    answer->udma_mask = 1;
}

int driver_qp(struct ib_uverbs_create_qp_resp *qp, const void *request, void *response,
              struct rings *rings)
{
    const struct ionic_qp_req {
        struct ionic_qdesc sq, rq;
    } *asked = request;
    struct ionic_qp_resp {
        uint32_t qpid;
    } *answer = response;
    *rings = (struct rings){asked->sq.addr, asked->rq.addr};
    answer->qpid = qp->qpn;
    return 0;
}
