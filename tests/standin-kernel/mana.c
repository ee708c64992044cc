/* Microsoft's mana, as in Linux 6.12. */
#include "kernel.h"

void driver_device(struct ib_uverbs_ex_query_device_resp *device)
{
    device->base.vendor_id = device->base.vendor_part_id = 0;
}

void driver_port(struct ib_uverbs_query_port_resp *port)
{
    port->max_msg_sz = 0;
}

/* The driver leaves the capacities as they were asked for, the inline size among them. */
int driver_qp(struct ib_uverbs_create_qp_resp *qp, const void *request, void *response,
              struct rings *rings)
{
    enum { SEND_REQUESTER, SEND_RESPONDER, RECV_REQUESTER, RECV_RESPONDER, QUEUES };
    const void *const *queue_buf = request;
    uint32_t *queue_id = response;
    *rings = (struct rings){queue_buf[SEND_REQUESTER], queue_buf[RECV_RESPONDER]};
    for (int queue = 0; queue < QUEUES; queue++)
        queue_id[queue] = qp->qpn;
    return 0;
}

static const char *doorbells;

void driver_mapped(uint64_t offset, void *memory)
{
    doorbells = memory;
}

/* The `prod_idx` of the latest receive doorbell: the bytes of the queue that it announces. */
uint32_t standin_announced_receives(void)
{
    enum { DOORBELL_OFFSET_RQ = 0x400 };
    return ((const uint32_t *)(doorbells + DOORBELL_OFFSET_RQ))[1];
}
