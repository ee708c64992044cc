/* Encapsulations. */
#include <stdio.h>

#include "standin.h"

struct encap {
    struct hbldv_encap dv;
    struct context *context;
    uint32_t port, number;
};

/* Copies the tunnel header, as the kernel does, and records it as four little-endian words. */
static void read_header(const struct hbldv_encap_attr *in) {
    uint64_t words[MAX_TUNNEL_HEADER / 8] = {0};
    copy_whole(words, (const void *)(uintptr_t)in->tnl_hdr_ptr, in->tnl_hdr_size);
    for (int i = 0; i < MAX_TUNNEL_HEADER / 8; i++) {
        char name[24];
        snprintf(name, sizeof name, "tnl_hdr[%d]", i);
        record(name, words[i]);
    }
}

EXPORT struct hbldv_encap *hbldv_create_encap(struct ibv_context *ibv,
                                              struct hbldv_encap_attr *attr) {
    LOCKED();
    if (!device_of(ibv->device))
        return fail_null(EOPNOTSUPP);
    if (!attr)
        return fail_null(EINVAL);
    MAY_FAIL(fail_null);
    struct context *context = context_of(ibv);
    struct hbldv_encap_attr in;
    READ_WHOLE(in, attr);
    RECORD(in, port_num);
    RECORD(in, tnl_hdr_size);
    RECORD(in, ipv4_addr);
    RECORD(in, udp_dst_port);
    RECORD(in, ip_proto);
    RECORD(in, encap_type);
    int error = check_port_is_set(context, in.port_num);
    if (error)
        return fail_null(error);
    if (in.encap_type > ENCAP_UDP)
        return fail_null(EINVAL);
    if (in.encap_type != ENCAP_NONE) {
        if (in.tnl_hdr_size > MAX_TUNNEL_HEADER)
            return fail_null(EINVAL);
        if (in.tnl_hdr_size && !in.tnl_hdr_ptr)
            return fail_null(EFAULT);
        read_header(&in);
    }
    int number = take_number(&context->ports[in.port_num].encaps, 0, ENCAPS_PER_PORT - 1);
    if (number < 0)
        return fail_null(EINVAL);

    struct encap *encap = new_child(context, sizeof *encap);
    encap->context = context;
    encap->port = in.port_num;
    encap->dv.encap_num = encap->number = (uint32_t)number;
    return &encap->dv;
}

/* Frees even when it fails. The number then stays taken, as it would in the kernel. */
EXPORT int hbldv_destroy_encap(struct hbldv_encap *dv) {
    LOCKED();
    struct encap *encap = OUTER(dv, struct encap, dv);
    struct port *port = &encap->context->ports[encap->port];
    int error = injected(__func__);
    if (port->encap_users[encap->number])
        misuse(encap->context->device, "an encapsulation was destroyed before its QP");
    if (!error)
        release_number(&port->encaps, encap->number);
    free_child(encap->context, encap);
    return error ? fail(error) : 0;
}
