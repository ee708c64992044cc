/* Chelsio's iw_cxgb4 on a T6. The kernel allocates its rings, and the library maps them. */
#include "kernel.h"

enum { STATUS_PAGE = PAGE, SEND_RING = 2 * PAGE, RECV_RING = 3 * PAGE, OTHER = 4 * PAGE };
enum { SEND_WQE = 320, RECV_WQE = 128, CQE = 64 };

static struct rings *latest;

void driver_mapped(uint64_t offset, void *memory)
{
    struct t4_dev_status_page {
        uint8_t db_off, write_cmpl_supported;
        uint64_t qp_start, qp_size, cq_start, cq_size;
    };
    if (offset == STATUS_PAGE)
        *(struct t4_dev_status_page *)memory = (struct t4_dev_status_page){
            .write_cmpl_supported = 1,
            .qp_size = MAX_OBJECTS,
            .cq_size = MAX_OBJECTS,
        };
    else if (offset == SEND_RING)
        latest->send = memory;
    else if (offset == RECV_RING)
        latest->recv = memory;
}

void driver_context(void *response)
{
    struct c4iw_alloc_ucontext_resp {
        uint64_t status_page_key;
        uint32_t status_page_size;
    } *answer = response;
    answer->status_page_key = STATUS_PAGE;
    answer->status_page_size = PAGE;
}

void driver_device(struct ib_uverbs_ex_query_device_resp *device)
{
    device->base.max_sge = 4;
    device->base.max_sge_rd = 1;
}

void driver_port(struct ib_uverbs_query_port_resp *port)
{
    port->max_msg_sz = -1;
}

void driver_cq(struct ib_uverbs_create_cq_resp *cq, const void *request, void *response)
{
    enum { C4IW_64B_CQE = 1 };
    static uint32_t last_id;
    struct c4iw_create_cq_resp {
        uint64_t key, gts_key, memsize;
        uint32_t cqid, size, qid_mask, flags;
    };
    uint32_t size = 2 * (cq->cqe + 2);
    *(struct c4iw_create_cq_resp *)response = (struct c4iw_create_cq_resp){
        .key = OTHER,
        .gts_key = OTHER,
        .memsize = (size + 1) * CQE,
        .cqid = ++last_id,
        .size = size,
        .flags = C4IW_64B_CQE,
    };
}

int driver_qp(struct ib_uverbs_create_qp_resp *qp, const void *request, void *response,
              struct rings *rings)
{
    enum { T4_MAX_SEND_INLINE = 280, WRITE_W_IMM = 2 };
    struct c4iw_create_qp_resp {
        uint64_t ma_sync_key, sq_key, rq_key, sq_db_gts_key, rq_db_gts_key, sq_memsize, rq_memsize;
        uint32_t sqid, rqid, sq_size, rq_size, qid_mask, flags;
    };
    *(struct c4iw_create_qp_resp *)response = (struct c4iw_create_qp_resp){
        .sq_key = SEND_RING,
        .rq_key = RECV_RING,
        .sq_db_gts_key = OTHER,
        .rq_db_gts_key = OTHER,
        .sq_memsize = (qp->max_send_wr + 2) * SEND_WQE,
        .rq_memsize = (qp->max_recv_wr + 2) * RECV_WQE,
        .sqid = qp->qpn,
        .sq_size = qp->max_send_wr + 1,
        .rq_size = qp->max_recv_wr + 1,
        .flags = WRITE_W_IMM,
    };
    qp->max_inline_data = T4_MAX_SEND_INLINE;
    latest = rings;
    return 0;
}
