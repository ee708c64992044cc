/* User FIFOs. */
#include <sys/mman.h>

#include "standin.h"

struct fifo {
    struct hbldv_usr_fifo dv;
    struct context *context;
    uint32_t port, number;
};

EXPORT struct hbldv_usr_fifo *hbldv_create_usr_fifo(struct ibv_context *ibv,
                                                    struct hbldv_usr_fifo_attr *attr) {
    LOCKED();
    if (!device_of(ibv->device))
        return fail_null(EOPNOTSUPP);
    MAY_FAIL(fail_null);
    struct context *context = context_of(ibv);
    struct hbldv_usr_fifo_attr in;
    READ_WHOLE(in, attr);
    RECORD(in, port_num);
    RECORD(in, usr_fifo_num_hint);
    RECORD(in, usr_fifo_type);
    int error = check_port_is_set(context, in.port_num);
    if (error)
        return fail_null(error);

    uint32_t hint = in.usr_fifo_num_hint;
    unsigned needed = in.usr_fifo_type == FIFO_DB   ? 0
                      : in.usr_fifo_type == FIFO_CC ? CAP_CONGESTION
                                                    : CAP_COLLECTIVE;
    if (in.usr_fifo_type > FIFO_LAST || hint > FIFOS_PER_PORT || needed & ~context->capabilities)
        return fail_null(EINVAL);
    uint64_t *taken = &context->ports[in.port_num].fifos;
    int number = hint ? take_number(taken, hint, hint) : take_number(taken, 1, FIFOS_PER_PORT);
    if (number < 0)
        return fail_null(EINVAL);

    struct fifo *fifo = new_child(context, sizeof *fifo);
    fifo->context = context;
    fifo->port = in.port_num;
    fifo->number = (uint32_t)number;
    fifo->dv = (struct hbldv_usr_fifo){
        .ci_cpu_addr = map(page_size()),
        .regs_cpu_addr = context->capabilities & CAP_REGISTERS ? map(page_size()) : MAP_FAILED,
        .regs_offset = fifo->number % 2 * 0x80,
        .usr_fifo_num = fifo->number,
        .size = 256,
        .bp_thresh = 128,
    };
    return &fifo->dv;
}

/* Frees even when it fails. The number then stays taken, as it would in the kernel. */
EXPORT int hbldv_destroy_usr_fifo(struct hbldv_usr_fifo *dv) {
    LOCKED();
    struct fifo *fifo = OUTER(dv, struct fifo, dv);
    int error = injected(__func__);
    munmap(dv->ci_cpu_addr, page_size());
    if (dv->regs_cpu_addr != MAP_FAILED)
        munmap(dv->regs_cpu_addr, page_size());
    if (!error)
        release_number(&fifo->context->ports[fifo->port].fifos, fifo->number);
    free_child(fifo->context, fifo);
    return error ? fail(error) : 0;
}
