/* The workloads with mlx5's rings written by hand, on x86-64: the floor for any library. libmlx5 only
 * creates the queues. It has libmlx5's barriers, checks no argument, and stops at the first failure. */

#include "workload.h"
#include <endian.h>

#define to_device_barrier() asm volatile("" ::: "memory")
#define from_device_barrier() asm volatile("lfence" ::: "memory")
#define register_barrier() asm volatile("sfence" ::: "memory")

/* A read or a write of one SGE. */
struct wqe {
    struct mlx5_wqe_ctrl_seg ctrl;
    struct mlx5_wqe_raddr_seg raddr;
    struct mlx5_wqe_data_seg data;
} __attribute__((aligned(MLX5_SEND_WQE_BB)));

struct rig {
    struct mlx5dv_qp qp;
    struct mlx5dv_cq cq;
    uint32_t sent, received, polled, register_half;
    /* The id of the signalled request that ends at each block. */
    uint64_t *ids;
    uint64_t near, far;
    uint32_t qp_num, lkey, rkey, batch;
    uint32_t local[MAX_BATCH], remote[MAX_BATCH];
};

INLINE uint64_t post(struct rig *rig, uint8_t opcode)
{
    const uint64_t near = rig->near, far = rig->far, batch = rig->batch;
    const uint32_t mask = rig->qp.sq.wqe_cnt - 1, sent = rig->sent + batch;
    const uint64_t rkey = htobe32(rig->rkey), len_lkey = htobe64((uint64_t)PAYLOAD << 32 | rig->lkey);
    struct wqe *ring = rig->qp.sq.buf, *end = ring + mask + 1, *next = &ring[rig->sent & mask], *wqe = next;
    /* The control segment's first two fields: the counter, the opcode, the QP and three segments. */
    uint64_t heading = (uint64_t)(rig->sent & 0xffff) << 40 | (uint64_t)opcode << 32 | rig->qp_num << 8 | 3;

    for (uint64_t i = 0; i < batch; i++, heading += 1ull << 40) {
        const uint32_t imm = opcode == MLX5_OPCODE_RDMA_WRITE_IMM ? htobe32(i + 1) : 0;
        const uint64_t first = htobe64(heading), flags_imm = (uint64_t)imm << 32;
        wqe = next++;
        memcpy(wqe, &first, 8);
        memcpy((char *)wqe + offsetof(struct wqe, ctrl.signature), &flags_imm, 8);
        wqe->raddr.raddr = htobe64(far + (uint64_t)rig->remote[i] * PAYLOAD);
        memcpy((char *)wqe + offsetof(struct wqe, raddr.rkey), &rkey, 8);
        memcpy((char *)wqe + offsetof(struct wqe, data.byte_count), &len_lkey, 8);
        wqe->data.addr = htobe64(near + (uint64_t)rig->local[i] * PAYLOAD);
        /* The 16-bit counter wraps only where the ring does. */
        if (unlikely(next == end)) {
            next = ring;
            heading -= (heading >> 40) == 0xffff ? 1ull << 56 : 0;
        }
    }
    wqe->ctrl.fm_ce_se = MLX5_WQE_CTRL_CQ_UPDATE;
    rig->ids[(sent - 1) & mask] = batch;
    rig->sent = sent;

    uint64_t doorbell;
    memcpy(&doorbell, wqe, sizeof doorbell);
    to_device_barrier();
    rig->qp.dbrec[MLX5_SND_DBR] = htobe32(sent & 0xffff);
    register_barrier();
    *(volatile uint64_t *)((char *)rig->qp.bf.reg + rig->register_half) = doorbell;
    register_barrier();
    rig->register_half ^= rig->qp.bf.size;
    return 0;
}

/* The CQE at `index`, if the device has written it. */
INLINE struct mlx5_cqe64 *cqe_at(struct mlx5_cqe64 *ring, uint32_t entries, uint32_t index)
{
    struct mlx5_cqe64 *cqe = &ring[index & (entries - 1)];
    const uint8_t op_own = *(volatile uint8_t *)&cqe->op_own;

    if (op_own >> 4 == MLX5_CQE_INVALID || (op_own & MLX5_CQE_OWNER_MASK) != !!(index & entries))
        return NULL;
    from_device_barrier();
    return cqe;
}

INLINE void consumed(struct rig *rig, uint32_t polled)
{
    rig->polled = polled;
    to_device_barrier();
    rig->cq.dbrec[0] = htobe32(polled & 0xffffff);
}

INLINE uint64_t take_send(struct rig *rig)
{
    struct mlx5_cqe64 *cqe = cqe_at(rig->cq.buf, rig->cq.cqe_cnt, rig->polled);

    if (unlikely(!cqe || mlx5dv_get_cqe_opcode(cqe) != MLX5_CQE_REQ))
        return FAILED;
    const uint64_t id = rig->ids[be16toh(cqe->wqe_counter) & (rig->qp.sq.wqe_cnt - 1)];
    consumed(rig, rig->polled + 1);
    return id;
}

/* The receives fill their queue and complete in order, so moving the record posts them again. */
INLINE uint64_t take_messages(struct rig *rig)
{
    struct mlx5_cqe64 *ring = rig->cq.buf;
    const uint32_t entries = rig->cq.cqe_cnt, end = rig->polled + rig->batch;
    const char *buffers = (char *)rig->near;
    uint64_t sum = 0;

    for (uint32_t polled = rig->polled; polled != end; polled++) {
        struct mlx5_cqe64 *cqe = cqe_at(ring, entries, polled);
        if (unlikely(!cqe || mlx5dv_get_cqe_opcode(cqe) != MLX5_CQE_RESP_SEND))
            return FAILED;
        const void *data = buffers + be16toh(cqe->wqe_counter) % RECV_DEPTH * PAYLOAD;
        if (cqe->op_own & MLX5_INLINE_SCATTER_32)
            data = cqe;
        sum += be32toh(cqe->byte_cnt) + *(const uint64_t *)data;
    }
    consumed(rig, end);
    rig->received += rig->batch;
    rig->qp.dbrec[MLX5_RCV_DBR] = htobe32((rig->received + RECV_DEPTH) & 0xffff);
    return sum;
}

#define DEFINE(name, first_half, second_half)                                     \
    static void name(void *state, size_t first, size_t count, pause_fn *pause)    \
    {                                                                             \
        struct rig *rig = state;                                                  \
        for ((void)first; count; count--) {                                       \
            pause(first_half);                                                    \
            pause(second_half);                                                   \
        }                                                                         \
    }
DEFINE(run_writes, post(rig, MLX5_OPCODE_RDMA_WRITE), take_send(rig))
DEFINE(run_writes_with_imm, post(rig, MLX5_OPCODE_RDMA_WRITE_IMM), take_send(rig))
DEFINE(run_reads, post(rig, MLX5_OPCODE_RDMA_READ), take_send(rig))
DEFINE(run_ring, 0, take_messages(rig))
DEFINE(run_empty_poll, 0, cqe_at(rig->cq.buf, rig->cq.cqe_cnt, rig->polled) ? FAILED : 0)

bool workload_open(const struct task *task, struct offer *offer)
{
    static run_fn *const runs[SRQ_RECV + 1] = {
        [PAGES] = run_writes, [PAGE_READS] = run_reads, [REGION_WRITE] = run_writes,
        [WRITE_IMM] = run_writes_with_imm, [RING] = run_ring, [EMPTY_POLL] = run_empty_poll,
    };
    struct queues queues = {0};
    struct rig *rig;

    NEED(!task->efa && open_queues(&queues, task, offer));
    NEED(offer->rig = rig = calloc(1, sizeof *rig));
    struct mlx5dv_obj objects = {
        .qp = {queues.qp, &rig->qp},
        .cq = {ibv_cq_ex_to_cq(queues.host.cq), &rig->cq},
    };
    NEED(!mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
    NEED(rig->cq.cqe_size == sizeof(struct mlx5_cqe64));
    NEED(rig->qp.rq.wqe_cnt == RECV_DEPTH && rig->qp.rq.stride == sizeof(struct mlx5_wqe_data_seg));
    NEED(rig->ids = calloc(rig->qp.sq.wqe_cnt, sizeof *rig->ids));
    rig->near = (uintptr_t)offer->near;
    rig->far = task->far;
    rig->qp_num = queues.qp->qp_num;
    rig->lkey = queues.near->lkey;
    rig->rkey = task->rkey;
    rig->batch = task->batch;
    if (task->work == RING) {
        struct mlx5_wqe_data_seg *receives = rig->qp.rq.buf;
        for (uint32_t i = 0; i < RECV_DEPTH; i++)
            mlx5dv_set_data_seg(&receives[i], PAYLOAD, rig->lkey, rig->near + i * PAYLOAD);
        to_device_barrier();
        rig->qp.dbrec[MLX5_RCV_DBR] = htobe32(RECV_DEPTH);
    }
    offer->local = rig->local;
    offer->remote = rig->remote;
    return (offer->run = runs[task->work]);
}
