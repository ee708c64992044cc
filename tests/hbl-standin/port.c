/* Port set-up, and the port, GID and P_Key queries. */
#include <stdio.h>

#include "standin.h"

static bool exists(uint32_t port) {
    return port >= 1 && port <= PORTS;
}

static bool is_down(const struct context *context, uint32_t port) {
    return context->device->ports_down >> port & 1;
}

int check_port(const struct context *context, uint32_t port) {
    if (!exists(port) || !(context->ports_mask >> port & 1))
        return EINVAL;
    return is_down(context, port) ? ENODEV : 0;
}

int check_port_is_set(const struct context *context, uint32_t port) {
    int error = check_port(context, port);
    return error ? error : context->ports[port].is_set ? 0 : EPERM;
}

static bool is_valid(const struct hbldv_wq_array_attr *queues) {
    uint32_t entries = queues->max_num_of_wqes_in_wq;
    return queues->max_num_of_wqs >= 2 && queues->max_num_of_wqs <= MAX_QP_NUM + 1 &&
           is_power_of_two(entries) && entries >= MIN_WQ_ENTRIES && entries <= MAX_WQ_ENTRIES &&
           (queues->mem_id == MEM_HOST || queues->mem_id == MEM_DEVICE) &&
           queues->swq_granularity <= SWQE_64B;
}

static void record_port(const struct hbldv_port_ex_attr *in) {
    RECORD(*in, port_num);
    RECORD(*in, caps);
    RECORD(in->wq_arr_attr[WQ_ARRAY_GENERIC], max_num_of_wqs);
    RECORD(in->wq_arr_attr[WQ_ARRAY_GENERIC], max_num_of_wqes_in_wq);
    RECORD(in->wq_arr_attr[WQ_ARRAY_GENERIC], mem_id);
    RECORD(in->wq_arr_attr[WQ_ARRAY_GENERIC], swq_granularity);
    for (int i = 0; i < 16; i++) {
        char name[32];
        snprintf(name, sizeof name, "qp_wq_bp_offs[%d]", i);
        record(name, in->qp_wq_bp_offs[i]);
    }
}

EXPORT int hbldv_set_port_ex(struct ibv_context *ibv, struct hbldv_port_ex_attr *attr) {
    LOCKED();
    if (!device_of(ibv->device))
        return fail(EOPNOTSUPP);
    if (!attr)
        return fail(EINVAL);
    MAY_FAIL(fail);
    struct context *context = context_of(ibv);
    struct hbldv_port_ex_attr in;
    READ_WHOLE(in, attr);
    record_port(&in);
    int error = check_port(context, in.port_num);
    if (error)
        return fail(error);

    struct port *port = &context->ports[in.port_num];
    const struct hbldv_wq_array_attr *queues = &in.wq_arr_attr[WQ_ARRAY_GENERIC];
    bool skipped = !queues->max_num_of_wqs || !queues->max_num_of_wqes_in_wq;
    if (port->is_set || (!skipped && !is_valid(queues)))
        return fail(EINVAL);
    port->is_set = true;
    port->advanced = in.caps & PORT_CAP_ADVANCED;
    if (!skipped)
        port->queues = *queues;
    return 0;
}

static uint32_t highest_qp_num(const struct port *port) {
    uint32_t number = MAX_QP_NUM;
    while (number && !(port->qps[number / 64] >> number % 64 & 1))
        number--;
    return number;
}

EXPORT int hbldv_query_port(struct ibv_context *ibv, uint32_t number,
                            struct hbldv_query_port_attr *attr) {
    LOCKED();
    if (!device_of(ibv->device))
        return fail(EOPNOTSUPP);
    if (!attr)
        return fail(EINVAL);
    MAY_FAIL(fail);
    struct context *context = context_of(ibv);
    int error = check_port(context, number);
    if (error)
        return fail(error);
    const struct port *port = &context->ports[number];
    struct hbldv_query_port_attr out = {
        .max_num_of_qps = MAX_QP_NUM + 1,
        .num_allocated_qps = port->qp_count,
        .max_allocated_qp_num = highest_qp_num(port),
        .max_cq_size = MAX_CQ_ENTRIES,
        .max_num_of_scale_out_coll_qps = 64,
        .max_num_of_coll_qps = 128,
        .base_scale_out_coll_qp_num = MAX_QP_NUM + 1 + 128,
        .base_coll_qp_num = MAX_QP_NUM + 1,
        .coll_qps_offset = number,
        .advanced = port->advanced,
        .max_num_of_cqs = CQS_PER_PORT,
        .max_num_of_usr_fifos = FIFOS_PER_PORT,
        .max_num_of_encaps = ENCAPS_PER_PORT,
        .nic_macro_idx = (uint8_t)((number - 1) / 2),
        .nic_phys_port_idx = (uint8_t)((number - 1) % 2),
    };
    WRITE_WHOLE(attr, out);
    return 0;
}

int query_port(struct ibv_context *ibv, uint8_t port, struct ibv_port_attr *attr, size_t size) {
    LOCKED();
    int error = injected("hlibv_query_port");
    if (error || !exists(port))
        return fail(error ? error : EINVAL);
    bool down = is_down(context_of(ibv), port);
    struct ibv_port_attr out = {
        .state = down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = GIDS_PER_PORT,
        .max_msg_sz = 1 << 30,
        .pkey_tbl_len = 1,
        .active_width = 2,
        .active_speed = 32,
        .phys_state = down ? 3 : 5,
        .link_layer = IBV_LINK_LAYER_ETHERNET,
    };
    memset(attr, 0, size);
    memcpy(attr, &out, size < sizeof out ? size : sizeof out);
    return 0;
}

/* The exported function fills only the fields that the struct had when its symbol was fixed. */
EXPORT int hlibv_query_port(struct ibv_context *ibv, uint8_t port, struct ibv_port_attr *attr) {
    return query_port(ibv, port, attr, offsetof(struct ibv_port_attr, port_cap_flags2));
}

/* Each port has one link-local address, as a RoCE v1 and as a RoCE v2 entry. */
static int gid_entry(struct ibv_context *ibv, uint32_t port, uint32_t index,
                     struct ibv_gid_entry *entry) {
    if (!exists(port) || index >= GIDS_PER_PORT)
        return fail(EINVAL);
    uint8_t device = (uint8_t)context_of(ibv)->device->index;
    *entry = (struct ibv_gid_entry){
        .gid.raw = {0xfe, 0x80, [11] = 0xff, 0xfe, 0, device, (uint8_t)port},
        .gid_index = index,
        .port_num = port,
        .gid_type = index ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1,
    };
    return 0;
}

EXPORT int hlibv_query_gid(struct ibv_context *ibv, uint8_t port, int index, union ibv_gid *gid) {
    MAY_FAIL(fail_minus_one);
    struct ibv_gid_entry entry;
    if (gid_entry(ibv, port, (uint32_t)index, &entry))
        return -1;
    *gid = entry.gid;
    return 0;
}

/* `type` is numbered as in sysfs: 0 for RoCE v1, 1 for RoCE v2. */
EXPORT int hlibv_query_gid_type(struct ibv_context *ibv, uint8_t port, unsigned index, int *type) {
    MAY_FAIL(fail_minus_one);
    struct ibv_gid_entry entry;
    if (gid_entry(ibv, port, index, &entry))
        return -1;
    *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    return 0;
}

EXPORT int _hlibv_query_gid_ex(struct ibv_context *ibv, uint32_t port, uint32_t index,
                               struct ibv_gid_entry *entry, uint32_t flags, size_t size) {
    MAY_FAIL(fail);
    return flags || size < sizeof *entry ? fail(EINVAL) : gid_entry(ibv, port, index, entry);
}

EXPORT ssize_t _hlibv_query_gid_table(struct ibv_context *ibv, struct ibv_gid_entry *entries,
                                      size_t capacity, uint32_t flags, size_t size) {
    MAY_FAIL(-fail);
    if (flags || size != sizeof *entries || capacity < PORTS * GIDS_PER_PORT)
        return -EINVAL;
    for (uint32_t i = 0; i < PORTS * GIDS_PER_PORT; i++)
        gid_entry(ibv, i / GIDS_PER_PORT + 1, i % GIDS_PER_PORT, &entries[i]);
    return PORTS * GIDS_PER_PORT;
}

EXPORT int hlibv_query_pkey(struct ibv_context *ibv, uint8_t port, int index, __be16 *pkey) {
    (void)ibv;
    MAY_FAIL(fail_minus_one);
    if (!exists(port) || index)
        return fail_minus_one(EINVAL);
    *pkey = 0xffff;
    return 0;
}

EXPORT int hlibv_get_pkey_index(struct ibv_context *ibv, uint8_t port, __be16 pkey) {
    (void)ibv;
    MAY_FAIL(fail_minus_one);
    return exists(port) && pkey == 0xffff ? 0 : fail_minus_one(ENOENT);
}
