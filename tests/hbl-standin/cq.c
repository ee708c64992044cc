/* Completion queues: on one port (the direct verb) or on all of them (the plain one). */
#include <sys/mman.h>

#include "standin.h"

enum { CQE_BYTES = 16 };

static uint64_t *numbers_of(struct port *port, uint32_t type) {
    return type == CQ_CC ? &port->congestion_cqs : &port->cqs;
}

static void release(struct context *context, struct cq *cq) {
    for (int port = 1; port <= PORTS; port++)
        if (cq->numbers[port] >= 0)
            release_number(numbers_of(&context->ports[port], cq->attr.cq_type),
                           (unsigned)cq->numbers[port]);
    free_child(context, cq);
}

static struct cq *create(struct context *context, int wanted, struct ibv_comp_channel *channel,
                         int vector, uint64_t ports_mask, uint32_t type) {
    if (wanted <= 0 || wanted > MAX_CQ_ENTRIES || vector != 0 || type > CQ_CC)
        return fail_null(EINVAL);
    if (type == CQ_CC && !(context->capabilities & CAP_CONGESTION))
        return fail_null(EINVAL);

    struct cq *cq = new_child(context, sizeof *cq);
    memset(cq->numbers, -1, sizeof cq->numbers);
    cq->attr.ibvcq = &cq->ibv;
    cq->attr.cq_type = type;
    for (uint32_t port = 1; port <= PORTS; port++) {
        if (!(ports_mask >> port & 1))
            continue;
        int error = check_port_is_set(context, port);
        if (!error) {
            unsigned last = type == CQ_CC ? 0 : CQS_PER_PORT - 1;
            cq->numbers[port] = take_number(numbers_of(&context->ports[port], type), 0, last);
        }
        if (cq->numbers[port] < 0) {
            release(context, cq);
            return fail_null(error ? error : EINVAL);
        }
    }

    cq->ibv.context = &context->verbs.context;
    cq->ibv.handle = context->next_handle++;
    for (cq->ibv.cqe = MIN_CQ_ENTRIES; cq->ibv.cqe < wanted;)
        cq->ibv.cqe *= 2;
    cq->ibv.channel = channel;
    return cq;
}

EXPORT struct ibv_cq *hlibv_create_cq(struct ibv_context *ibv, int entries, void *user,
                                      struct ibv_comp_channel *channel, int vector) {
    LOCKED();
    MAY_FAIL(fail_null);
    struct context *context = context_of(ibv);
    struct cq *cq = create(context, entries, channel, vector, context->ports_mask, CQ_QP);
    if (!cq)
        return NULL;
    cq->ibv.cq_context = user;
    if (channel)
        channel->refcnt++;
    return &cq->ibv;
}

/* As in the public library, the direct verb neither keeps nor counts its channel. */
EXPORT struct ibv_cq *hbldv_create_cq(struct ibv_context *ibv, int entries,
                                      struct ibv_comp_channel *channel, int vector,
                                      struct hbldv_cq_attr *attr) {
    (void)channel;
    LOCKED();
    if (!device_of(ibv->device))
        return fail_null(EOPNOTSUPP);
    MAY_FAIL(fail_null);
    struct context *context = context_of(ibv);
    struct hbldv_cq_attr in;
    READ_WHOLE(in, attr);
    RECORD(in, port_num);
    RECORD(in, cq_type);
    int error = check_port(context, in.port_num);
    if (error)
        return fail_null(error);
    struct cq *cq = create(context, entries, NULL, vector, UINT64_C(1) << in.port_num, in.cq_type);
    if (!cq)
        return NULL;
    cq->attr.cq_num = (uint32_t)cq->numbers[in.port_num];
    cq->attr.cq_size = (uint32_t)cq->ibv.cqe * CQE_BYTES;
    cq->attr.mem_cpu_addr = map(cq->attr.cq_size);
    cq->attr.pi_cpu_addr = map(page_size());
    if (context->capabilities & CAP_REGISTERS) {
        cq->attr.regs_cpu_addr = map(page_size());
        cq->attr.regs_offset = 0x180;
    }
    return &cq->ibv;
}

EXPORT int hbldv_query_cq(struct ibv_cq *ibv, struct hbldv_query_cq_attr *attr) {
    LOCKED();
    if (!device_of(ibv->context->device))
        return fail(EOPNOTSUPP);
    MAY_FAIL(fail);
    WRITE_WHOLE(attr, OUTER(ibv, struct cq, ibv)->attr);
    return 0;
}

/* Unmaps before it can fail, and goes on reporting the addresses. */
EXPORT int hlibv_destroy_cq(struct ibv_cq *ibv) {
    LOCKED();
    struct cq *cq = OUTER(ibv, struct cq, ibv);
    struct context *context = context_of(ibv->context);
    if (cq->unmapped) {
        misuse(context->device, "a failed CQ destroy was retried, which unmaps twice");
    } else if (cq->attr.mem_cpu_addr) {
        munmap(cq->attr.mem_cpu_addr, cq->attr.cq_size);
        munmap(cq->attr.pi_cpu_addr, page_size());
        if (cq->attr.regs_cpu_addr)
            munmap(cq->attr.regs_cpu_addr, page_size());
    }
    cq->unmapped = true;
    MAY_FAIL(fail);
    if (cq->users)
        return fail(EBUSY);
    if (ibv->channel)
        ibv->channel->refcnt--;
    release(context, cq);
    return 0;
}
