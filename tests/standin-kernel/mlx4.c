/* NVIDIA's mlx4 on a ConnectX-3. */
#include "kernel.h"

void driver_context(void *response)
{
    struct mlx4_ib_alloc_ucontext_resp {
        uint32_t dev_caps, qp_tab_size;
    } *answer = response;
    answer->qp_tab_size = MAX_OBJECTS;
}

void driver_device(struct ib_uverbs_ex_query_device_resp *device)
{
    device->base.max_srq = MAX_OBJECTS;
    device->base.max_srq_wr = 4096;
    device->base.max_srq_sge = 6;
    device->timestamp_mask = (1ull << 48) - 1;
}

enum { CQE_SIZE = 32, OWNED_BY_HARDWARE = 0x80 };

/* The entries that follow those written so far, in the latest CQ. */
static uint8_t *next_cqe;

void driver_cq(struct ib_uverbs_create_cq_resp *cq, const void *request, void *response)
{
    const struct mlx4_ib_create_cq {
        uint8_t *buf_addr;
    } *asked = request;
    next_cqe = asked->buf_addr;
    for (uint32_t entry = 0; entry <= cq->cqe; entry++)
        next_cqe[entry * CQE_SIZE + CQE_SIZE - 1] = OWNED_BY_HARDWARE;
}

/* The ring with the larger WQEs comes first, and that is the send ring unless `recv_sge` is large. */
int driver_qp(struct ib_uverbs_create_qp_resp *qp, const void *request, void *response,
              struct rings *rings)
{
    const struct mlx4_ib_create_qp {
        const void *buf_addr;
    } *asked = request;
    rings->send = asked->buf_addr;
    return 0;
}

/* For the tests: completes a queue pair's next receive, as a write with an immediate value does. */
void standin_receive_write(uint32_t qp_num, uint32_t index, uint32_t length, uint32_t imm)
{
    enum { RECV_OPCODE_RDMA_WRITE_IMM = 0 };
    struct mlx4_cqe {
        uint32_t vlan_my_qpn, immed_rss_invalid, g_mlpath_rqpn, timestamp, status, byte_cnt;
        uint16_t wqe_index, checksum;
        uint8_t reserved[3], owner_sr_opcode;
    };
    *(struct mlx4_cqe *)next_cqe = (struct mlx4_cqe){
        .vlan_my_qpn = __builtin_bswap32(qp_num),
        .immed_rss_invalid = __builtin_bswap32(imm),
        .byte_cnt = __builtin_bswap32(length),
        .owner_sr_opcode = RECV_OPCODE_RDMA_WRITE_IMM,
    };
    next_cqe += CQE_SIZE;
}
