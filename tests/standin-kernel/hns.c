/* HiSilicon's hns on a HIP09. */
#include "kernel.h"

void driver_context(void *response)
{
    struct hns_roce_ib_alloc_ucontext_resp {
        uint32_t qp_tab_size, cqe_size;
    } *answer = response;
    answer->qp_tab_size = MAX_OBJECTS;
    answer->cqe_size = 64;
}

void driver_device(struct ib_uverbs_ex_query_device_resp *device)
{
    enum { ATOMIC_HCA = 1, HW_VER3 = 0x130 };
    device->base.atomic_cap = ATOMIC_HCA;
    device->base.hw_ver = HW_VER3;
}

int driver_qp(struct ib_uverbs_create_qp_resp *qp, const void *request, void *response,
              struct rings *rings)
{
    const struct hns_roce_ib_create_qp {
        const void *buf_addr;
    } *asked = request;
    rings->send = asked->buf_addr;
    return 0;
}
