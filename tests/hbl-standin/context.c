/* Opening and closing a device, and its one protection domain. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <unistd.h>

#include "standin.h"

/* The context that was opened last. If it is a plain one, any later plain open returns it. */
static struct context *cached;

static struct context *open_context(struct device *device, uint64_t ports_mask) {
    int events[2];
    if (ports_mask & ~ALL_PORTS)
        return fail_null(EINVAL);
    if (device->context)
        return fail_null(EBUSY);
    if (pipe2(events, O_CLOEXEC))
        return NULL;

    struct context *context = allocate(sizeof *context);
    context->device = device;
    context->references = 1;
    context->capabilities = device->capabilities;
    context->ports_mask = ports_mask ? ports_mask : ALL_PORTS;
    context->event_writer = events[1];

    struct verbs_context *verbs = &context->verbs;
    verbs->sz = sizeof *verbs;
    verbs->query_device_ex = query_device_ex;
    verbs->query_port = query_port;
    verbs->create_qp_ex = create_qp_ex;
    install_unsupported(verbs);
    verbs->context.device = &device->ibv;
    verbs->context.cmd_fd = -1;
    verbs->context.async_fd = events[0];
    verbs->context.num_comp_vectors = 1;
    verbs->context.abi_compat = __VERBS_ABI_IS_EXTENDED;

    device->live_objects++;
    return cached = device->context = context;
}

static struct ibv_context *open_plain(struct device *device) {
    if (cached && cached->is_plain) {
        cached->references++;
        return &cached->verbs.context;
    }
    struct context *context = open_context(device, 0);
    if (!context)
        return NULL;
    context->is_plain = true;
    for (int port = 1; port <= PORTS; port++) {
        context->ports[port].is_set = true;
        context->ports[port].queues = (struct hbldv_wq_array_attr){128, 256, MEM_HOST, SWQE_32B};
    }
    return &context->verbs.context;
}

EXPORT struct ibv_context *hlibv_open_device(struct ibv_device *device) {
    LOCKED();
    MAY_FAIL(fail_null);
    return device_of(device) ? open_plain(device_of(device)) : fail_null(EOPNOTSUPP);
}

EXPORT struct ibv_context *hbldv_open_device(struct ibv_device *ibv,
                                             struct hbldv_ucontext_attr *attr) {
    LOCKED();
    struct device *device = device_of(ibv);
    if (!device)
        return fail_null(EOPNOTSUPP);
    MAY_FAIL(fail_null);
    if (!attr)
        return open_plain(device);

    struct hbldv_ucontext_attr in;
    struct stat core_file;
    READ_WHOLE(in, attr);
    RECORD(in, ports_mask);
    RECORD(in, core_fd);
    if (fstat(in.core_fd, &core_file))
        return NULL;
    if ((fcntl(in.core_fd, F_GETFL) & O_ACCMODE) != O_RDWR)
        return fail_null(EINVAL);
    struct context *context = open_context(device, in.ports_mask);
    if (!context)
        return NULL;
    context->core_fd = in.core_fd;
    context->core_file = core_file;
    return &context->verbs.context;
}

static bool core_fd_is_open(const struct context *context) {
    struct stat now;
    return !fstat(context->core_fd, &now) && now.st_dev == context->core_file.st_dev &&
           now.st_ino == context->core_file.st_ino;
}

EXPORT int hlibv_close_device(struct ibv_context *ibv) {
    LOCKED();
    MAY_FAIL(fail_minus_one);
    struct context *context = context_of(ibv);
    struct device *device = context->device;
    if (--context->references)
        return 0;
    if (!context->is_plain && !core_fd_is_open(context))
        misuse(device, "the accelerator's fd was closed before the context");
    if (context->children)
        misuse(device, "the context was closed before its objects");
    close(ibv->async_fd);
    close(context->event_writer);
    cached = device->context = NULL;
    device->live_objects--;
    free(context);
    return 0;
}

EXPORT struct ibv_pd *hlibv_alloc_pd(struct ibv_context *ibv) {
    LOCKED();
    MAY_FAIL(fail_null);
    struct context *context = context_of(ibv);
    if (context->has_pd)
        return fail_null(ESRCH);
    struct pd *pd = new_child(context, sizeof *pd);
    pd->ibv = (struct ibv_pd){.context = ibv, .handle = context->next_handle++};
    context->has_pd = true;
    return &pd->ibv;
}

EXPORT int hlibv_dealloc_pd(struct ibv_pd *ibv) {
    LOCKED();
    MAY_FAIL(fail);
    struct pd *pd = OUTER(ibv, struct pd, ibv);
    struct context *context = context_of(ibv->context);
    if (pd->users)
        return fail(EBUSY);
    context->has_pd = false;
    free_child(context, pd);
    return 0;
}

/* No memory is ever registered, so a fork needs no care. */
EXPORT int hlibv_fork_init(void) {
    return 0;
}

EXPORT enum ibv_fork_status hlibv_is_fork_initialized(void) {
    return IBV_FORK_UNNEEDED;
}
