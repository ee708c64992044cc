/* Asynchronous events, and completion channels, on which nothing ever arrives. */
#include <sys/eventfd.h>
#include <unistd.h>

#include "standin.h"

EXPORT int standin_raise_port_event(unsigned device, int type, int port) {
    LOCKED();
    struct context *context = device_at(device)->context;
    struct ibv_async_event event;
    if (!context)
        return ENODEV;
    memset(&event, 0, sizeof event);
    event.element.port_num = port;
    event.event_type = (enum ibv_event_type)type;
    return write(context->event_writer, &event, sizeof event) < 0 ? errno : 0;
}

EXPORT int hlibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    MAY_FAIL(fail_minus_one);
    return read(context->async_fd, event, sizeof *event) == sizeof *event ? 0 : -1;
}

/* Only events of a CQ, QP or SRQ are counted when acknowledged, and none of those is raised. */
EXPORT void hlibv_ack_async_event(struct ibv_async_event *event) {
    (void)event;
}

EXPORT struct ibv_comp_channel *hlibv_create_comp_channel(struct ibv_context *context) {
    LOCKED();
    MAY_FAIL(fail_null);
    int fd = eventfd(0, EFD_CLOEXEC);
    if (fd < 0)
        return NULL;
    struct ibv_comp_channel *channel = new_child(context_of(context), sizeof *channel);
    *channel = (struct ibv_comp_channel){.context = context, .fd = fd};
    return channel;
}

EXPORT int hlibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    LOCKED();
    MAY_FAIL(fail);
    if (channel->refcnt)
        return fail(EBUSY);
    close(channel->fd);
    free_child(context_of(channel->context), channel);
    return 0;
}

/* No CQ can be armed, so this blocks, or fails with EAGAIN on a non-blocking channel. */
EXPORT int hlibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) {
    (void)cq, (void)user;
    eventfd_t count;
    return eventfd_read(channel->fd, &count) ? -1 : fail_minus_one(EIO);
}

EXPORT void hlibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {
    LOCKED();
    if (count)
        misuse(context_of(cq->context)->device, "a CQ event was acknowledged but never raised");
}
