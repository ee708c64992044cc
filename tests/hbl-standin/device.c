/* The device list and the device queries. */
#include <endian.h>
#include <stdio.h>

#include "standin.h"

/* Hardware ports 8, 22 and 23 leave the box. */
#define EXTERNAL_PORTS (UINT64_C(1) << 9 | UINT64_C(1) << 23 | UINT64_C(1) << 24)

static struct device devices[DEVICES];

__attribute__((constructor)) static void name_devices(void) {
    for (unsigned i = 0; i < DEVICES; i++) {
        struct ibv_device *ibv = &devices[i].ibv;
        devices[i].index = i;
        devices[i].capabilities = CAP_ALL;
        ibv->node_type = IBV_NODE_UNSPECIFIED;
        ibv->transport_type = IBV_TRANSPORT_UNSPECIFIED;
        snprintf(ibv->name, sizeof ibv->name, "hbl_%u", i);
        snprintf(ibv->dev_name, sizeof ibv->dev_name, "uverbs%u", i);
        /* It has nothing in sysfs. An empty path would send readers to the working directory. */
        snprintf(ibv->ibdev_path, sizeof ibv->ibdev_path, "/dev/null/hbl_%u", i);
    }
}

struct device *device_at(unsigned index) {
    if (index >= DEVICES) {
        fprintf(stderr, "hbl stand-in: there is no device %u\n", index);
        abort();
    }
    return &devices[index];
}

/* NULL for a device of another library. */
struct device *device_of(struct ibv_device *ibv) {
    for (unsigned i = 0; i < DEVICES; i++)
        if (ibv == &devices[i].ibv)
            return &devices[i];
    return NULL;
}

static __be64 guid(const struct device *device) {
    return htobe64(UINT64_C(0x02000000001da300) + device->index);
}

EXPORT struct ibv_device **hlibv_get_device_list(int *count) {
    MAY_FAIL(fail_null);
    struct ibv_device **list = allocate((DEVICES + 1) * sizeof *list);
    for (unsigned i = 0; i < DEVICES; i++)
        list[i] = &devices[i].ibv;
    if (count)
        *count = DEVICES;
    return list;
}

EXPORT void hlibv_free_device_list(struct ibv_device **list) {
    free(list);
}

EXPORT const char *hlibv_get_device_name(struct ibv_device *device) {
    return device->name;
}

EXPORT int hlibv_get_device_index(struct ibv_device *device) {
    return (int)device_of(device)->index;
}

EXPORT __be64 hlibv_get_device_guid(struct ibv_device *device) {
    return guid(device_of(device));
}

EXPORT bool hbldv_is_supported(struct ibv_device *device) {
    return device_of(device) != NULL;
}

EXPORT int hlibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    MAY_FAIL(fail);
    struct ibv_device_attr out = {
        .fw_ver = "stand-in",
        .node_guid = guid(context_of(context)->device),
        .vendor_id = 0x1da3,
        .vendor_part_id = 0x1020,
        .max_qp = MAX_QP_NUM,
        .max_qp_wr = MAX_WQ_ENTRIES,
        .max_sge = 1,
        .max_cq = CQS_PER_PORT,
        .max_cqe = MAX_CQ_ENTRIES,
        .max_pd = 1,
        .max_pkeys = 1,
        .phys_port_cnt = PORTS,
    };
    WRITE_WHOLE(attr, out);
    return 0;
}

int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                    struct ibv_device_attr_ex *attr, size_t size) {
    if ((input && input->comp_mask) || size < sizeof attr->orig_attr)
        return fail(EINVAL);
    memset(attr, 0, size);
    return hlibv_query_device(context, &attr->orig_attr);
}

static uint64_t direct_capabilities(const struct context *context) {
    return (context->capabilities & CAP_CONGESTION ? DEVICE_CAP_CC : 0) |
           (context->capabilities & CAP_COLLECTIVE ? DEVICE_CAP_COLL : 0);
}

EXPORT int hbldv_query_device(struct ibv_context *ibv, struct hbldv_device_attr *attr) {
    if (!device_of(ibv->device))
        return fail(EOPNOTSUPP);
    MAY_FAIL(fail);
    struct context *context = context_of(ibv);
    struct hbldv_device_attr out;
    memset(&out, 0, sizeof out);
    out.caps = direct_capabilities(context);
#if HBL_RELEASE >= 120
    out.num_ports = PORTS;
#else
    out.ports_mask = context->ports_mask;
#endif
#if HBL_RELEASE >= 117
    out.ext_ports_mask = EXTERNAL_PORTS;
#endif
#if HBL_RELEASE >= 118
    out.hw_ports_mask = ALL_PORTS >> 1;
#endif
    WRITE_WHOLE(attr, out);
    return 0;
}

#if HBL_RELEASE == 119
EXPORT int hbldv_query_device_temp(struct ibv_context *ibv, struct hbldv_device_attr_temp *attr) {
    if (!device_of(ibv->device))
        return fail(EOPNOTSUPP);
    MAY_FAIL(fail);
    struct hbldv_device_attr_temp out;
    memset(&out, 0, sizeof out);
    out.caps = direct_capabilities(context_of(ibv));
    out.num_ports = PORTS;
    out.ext_ports_mask = EXTERNAL_PORTS;
    out.hw_ports_mask = ALL_PORTS >> 1;
    WRITE_WHOLE(attr, out);
    return 0;
}
#endif
