/*
 * What the stand-in kernel asks of a driver. A driver's file defines those functions that it needs.
 * `request` and `response` are the driver's own parts of a command, as in its rdma/NAME-abi.h, and
 * the response starts as zeros.
 */
#include <errno.h>
#include <rdma/ib_user_verbs.h>
#include <stdint.h>

#define MAX_OBJECTS 1024
#define PAGE 4096

/* Where a queue pair's rings are, for the tests to read. */
struct rings {
    const void *send, *recv;
};

void driver_context(void *response);

/* These correct an answer that the common code has filled in. */
void driver_device(struct ib_uverbs_ex_query_device_resp *device);
void driver_port(struct ib_uverbs_query_port_resp *port);
void driver_cq(struct ib_uverbs_create_cq_resp *cq, const void *request, void *response);
/* It returns 0 or an errno. */
int driver_qp(struct ib_uverbs_create_qp_resp *qp, const void *request, void *response,
              struct rings *rings);

void driver_registered(const void *request);
/* The library has mapped this offset of the device, and got zeroed memory. */
void driver_mapped(uint64_t offset, void *memory);

static inline uint32_t power_of_two_from(uint32_t least)
{
    uint32_t power = 1;
    while (power < least)
        power *= 2;
    return power;
}
