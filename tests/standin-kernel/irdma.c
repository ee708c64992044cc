/* Intel's irdma, on an E810 or, with GENERATION 3, on an IPU. */
#include "kernel.h"

#ifndef GENERATION
#define GENERATION 2
#endif

enum { MAX_FRAGS = 13, MAX_QUANTA = 32768, SQ_RSVD = 258 };

void driver_context(void *response)
{
    struct irdma_alloc_ucontext_resp {
        uint32_t max_pds, max_qps, wq_size;
        uint8_t kernel_ver, rsvd[3];
        uint64_t feature_flags, db_mmap_key;
        uint32_t max_hw_wq_frags, max_hw_read_sges, max_hw_inline, max_hw_rq_quanta;
        uint32_t max_hw_wq_quanta, min_hw_cq_size, max_hw_cq_size;
        uint16_t max_hw_sq_chunk;
        uint8_t hw_rev, rsvd2;
    };
    *(struct irdma_alloc_ucontext_resp *)response = (struct irdma_alloc_ucontext_resp){
        .kernel_ver = 5,
        .max_hw_wq_frags = MAX_FRAGS,
        .max_hw_read_sges = MAX_FRAGS,
        .max_hw_inline = 101,
        .max_hw_rq_quanta = MAX_QUANTA,
        .max_hw_wq_quanta = MAX_QUANTA,
        .min_hw_cq_size = 1,
        .max_hw_cq_size = (1 << 20) - 1,
        .max_hw_sq_chunk = 8,
        .hw_rev = GENERATION,
    };
}

void driver_device(struct ib_uverbs_ex_query_device_resp *device)
{
    device->base.max_sge = device->base.max_sge_rd = MAX_FRAGS;
    device->base.max_qp_wr = (MAX_QUANTA - SQ_RSVD) / 8;
    device->timestamp_mask = GENERATION >= 3 ? 0x1f : 0;
}

/* The library registers a queue pair's rings just before it creates that. */
static uint32_t sq_pages;

void driver_registered(const void *request)
{
    const struct irdma_mem_reg_req {
        uint16_t reg_type, cq_pages, rq_pages, sq_pages;
    } *asked = request;
    sq_pages = asked->sq_pages;
}

/* The entries that follow those written so far, in the latest CQ. */
static uint64_t *next_cqe;

void driver_cq(struct ib_uverbs_create_cq_resp *cq, const void *request, void *response)
{
    const struct irdma_create_cq_req {
        uint64_t *user_cq_buf;
    } *asked = request;
    next_cqe = asked->user_cq_buf;
}

static uint64_t completion_contexts[MAX_OBJECTS];

int driver_qp(struct ib_uverbs_create_qp_resp *qp, const void *request, void *response,
              struct rings *rings)
{
    enum { WRITE_WITH_IMM = 1, SEND_WITH_IMM = 2, ROCE = 4 };
    const struct irdma_create_qp_req {
        const char *user_wqe_bufs;
        uint64_t user_compl_ctx;
    } *asked = request;
    struct irdma_create_qp_resp {
        uint32_t qp_id, actual_sq_size, actual_rq_size, irdma_drv_opt;
        uint16_t push_idx;
        uint8_t lsmm, rsvd;
        uint32_t qp_caps;
    };
    *(struct irdma_create_qp_resp *)response = (struct irdma_create_qp_resp){
        .qp_id = qp->qpn,
        .actual_sq_size = qp->max_send_wr,
        .actual_rq_size = qp->max_recv_wr,
        .qp_caps = WRITE_WITH_IMM | SEND_WITH_IMM | ROCE,
    };
    *rings = (struct rings){asked->user_wqe_bufs, asked->user_wqe_bufs + sq_pages * PAGE};
    completion_contexts[qp->qpn] = asked->user_compl_ctx;
    return 0;
}

/*
 * For the tests: completes receive `index` of a queue pair of one SGE, in the latest CQ, as a write
 * with an immediate value does. The entry is laid out as libirdma reads it.
 */
void standin_receive_write(uint32_t qp_num, uint32_t index, uint32_t length, uint32_t imm)
{
    const uint64_t VALID = 1ull << 63, EXTCQE = 1ull << 50, IMMVALID = 1ull << 62;
    enum { OP_TYPE_RDMA_WRITE = 0x00, RDMA_WRITE_ONLY_WITH_IMMEDIATE = 0x0b };
    uint64_t op = GENERATION >= 3 ? OP_TYPE_RDMA_WRITE : RDMA_WRITE_ONLY_WITH_IMMEDIATE;
    uint64_t entries[8] = {
        length, completion_contexts[qp_num], (uint64_t)qp_num << 32,
        VALID | EXTCQE | op << 56 | (uint64_t)index << 32,
        imm, 0, 0, VALID | IMMVALID,
    };
    for (int word = 0; word < 8; word++)
        *next_cqe++ = entries[word];
}
