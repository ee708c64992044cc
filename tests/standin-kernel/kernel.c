/*
 * A stand-in for the kernel under a vendor's real library, for LD_PRELOAD. It answers the commands
 * that make objects, with the help of one driver's file. There is no NIC behind it: nothing is sent,
 * but a test can read what the library has written into a ring.
 *
 * The device's node is /dev/null, which refuses every ioctl, so libibverbs falls back to write().
 */
#define _GNU_SOURCE
#include "kernel.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))
#define WEAK __attribute__((weak))

WEAK void driver_context(void *response) {}
WEAK void driver_device(struct ib_uverbs_ex_query_device_resp *device) {}
WEAK void driver_port(struct ib_uverbs_query_port_resp *port) {}
WEAK void driver_cq(struct ib_uverbs_create_cq_resp *cq, const void *request, void *response) {}
WEAK void driver_registered(const void *request) {}
WEAK void driver_mapped(uint64_t offset, void *memory) {}

static struct rings rings[MAX_OBJECTS];

/* For the tests. */
const struct rings *standin_rings(uint32_t qp_num)
{
    return &rings[qp_num % MAX_OBJECTS];
}

/* The commands. */

static struct ib_uverbs_ex_query_device_resp query_device(void)
{
    struct ib_uverbs_ex_query_device_resp device = {
        .base = {
            .vendor_id = PCI_VENDOR,
            .vendor_part_id = PCI_DEVICE,
            .max_qp = MAX_OBJECTS,
            .max_cq = MAX_OBJECTS,
            .max_pd = MAX_OBJECTS,
            .max_mr = MAX_OBJECTS,
            .max_mr_size = 1ull << 40,
            .max_qp_wr = 4096,
            .max_sge = 6,
            .max_sge_rd = 6,
            .max_cqe = 1 << 15,
            .max_qp_rd_atom = 16,
            .max_qp_init_rd_atom = 16,
            .phys_port_cnt = 1,
        },
        .response_length = sizeof device,
    };
    driver_device(&device);
    return device;
}

static void query_port(struct ib_uverbs_query_port_resp *port)
{
    enum { ACTIVE = 4, MTU_1024 = 3, ETHERNET = 2 };
    port->state = ACTIVE;
    port->max_mtu = port->active_mtu = MTU_1024;
    port->link_layer = ETHERNET;
    port->gid_tbl_len = port->pkey_tbl_len = 1;
    port->max_msg_sz = 1u << 31;
    driver_port(port);
}

static int create_qp(const struct ib_uverbs_create_qp *asked, struct ib_uverbs_create_qp_resp *qp)
{
    /* libmana keeps the two low bits of a queue's number for its type. */
    static uint32_t last_qp_num;
    if (last_qp_num + 4 >= MAX_OBJECTS)
        return ENOMEM;
    qp->qpn = last_qp_num += 4;
    qp->max_send_wr = asked->max_send_wr;
    qp->max_recv_wr = asked->max_recv_wr;
    qp->max_send_sge = asked->max_send_sge;
    qp->max_recv_sge = asked->max_recv_sge;
    qp->max_inline_data = asked->max_inline_data;
    return driver_qp(qp, asked->driver_data, qp->driver_data, &rings[qp->qpn]);
}

/* Returns 0 or an errno. A command that is not listed succeeds, and answers with zeros. */
static int answer(int command, const void *request, void *response)
{
    static uint32_t last_key;

    switch (command) {
    case IB_USER_VERBS_CMD_GET_CONTEXT: {
        struct ib_uverbs_get_context_resp *context = response;
        context->async_fd = eventfd(0, EFD_CLOEXEC);
        context->num_comp_vectors = 1;
        driver_context(context->driver_data);
        return 0;
    }
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
        *(struct ib_uverbs_query_device_resp *)response = query_device().base;
        return 0;
    case IB_USER_VERBS_CMD_QUERY_PORT:
        query_port(response);
        return 0;
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
        ((struct ib_uverbs_create_comp_channel_resp *)response)->fd = eventfd(0, EFD_CLOEXEC);
        return 0;
    case IB_USER_VERBS_CMD_REG_MR: {
        struct ib_uverbs_reg_mr_resp *mr = response;
        mr->lkey = mr->rkey = ++last_key << 8;
        driver_registered(((const struct ib_uverbs_reg_mr *)request)->driver_data);
        return 0;
    }
    case IB_USER_VERBS_CMD_CREATE_CQ: {
        const struct ib_uverbs_create_cq *asked = request;
        struct ib_uverbs_create_cq_resp *cq = response;
        cq->cqe = asked->cqe;
        driver_cq(cq, asked->driver_data, cq->driver_data);
        return 0;
    }
    case IB_USER_VERBS_CMD_CREATE_SRQ: {
        const struct ib_uverbs_create_srq *asked = request;
        struct ib_uverbs_create_srq_resp *srq = response;
        srq->max_wr = asked->max_wr;
        srq->max_sge = asked->max_sge;
        return 0;
    }
    case IB_USER_VERBS_CMD_CREATE_QP:
        return create_qp(request, response);
    }
    return 0;
}

static int answer_extended(int command, const struct ib_uverbs_cmd_hdr *header)
{
    const struct ib_uverbs_ex_cmd_hdr *extension = (const void *)(header + 1);
    const uint64_t *request = (const void *)(extension + 1);
    uint64_t *response = (void *)extension->response;
    if (response)
        memset(response, 0, (header->out_words + extension->provider_out_words) * 8);

    switch (command) {
    case IB_USER_VERBS_EX_CMD_QUERY_DEVICE: {
        struct ib_uverbs_ex_query_device_resp device = query_device();
        size_t room = header->out_words * 8;
        device.response_length = room < sizeof device ? room : sizeof device;
        memcpy(response, &device, device.response_length);
        return 0;
    }
    case IB_USER_VERBS_EX_CMD_CREATE_CQ: {
        struct ib_uverbs_ex_create_cq_resp *cq = (void *)response;
        cq->base.cqe = ((const struct ib_uverbs_ex_create_cq *)request)->cqe;
        driver_cq(&cq->base, request + header->in_words, response + header->out_words);
        return 0;
    }
    case IB_USER_VERBS_EX_CMD_MODIFY_QP:
        return 0;
    }
    return EOPNOTSUPP;
}

/* The system calls. */

static int device_fd = -1;

static bool is_node(const char *path)
{
    return strncmp(path, "/dev/infiniband/", strlen("/dev/infiniband/")) == 0;
}

ssize_t write(int fd, const void *bytes, size_t length)
{
    if (fd < 0 || fd != device_fd)
        return REAL(write)(fd, bytes, length);

    const struct ib_uverbs_cmd_hdr *header = bytes;
    int command = header->command & IB_USER_VERBS_CMD_COMMAND_MASK, error = 0;
    if (header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED) {
        error = answer_extended(command, header);
    } else if (header->out_words) {
        /* A request that has a response starts with its address. */
        void *response = *(void *const *)(header + 1);
        memset(response, 0, header->out_words * 4);
        error = answer(command, header + 1, response);
    }
    if (!error)
        return length;
    errno = error;
    return -1;
}

int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if (is_node(path))
        return device_fd = openat(AT_FDCWD, "/dev/null", flags);
    return openat(AT_FDCWD, path, flags, mode);
}
int open64(const char *, int, ...) __attribute__((alias("open")));

int close(int fd)
{
    if (fd == device_fd)
        device_fd = -1;
    return REAL(close)(fd);
}

int stat(const char *path, struct stat *result)
{
    return fstatat(AT_FDCWD, is_node(path) ? "/dev/null" : path, result, 0);
}

/* What libraries that were built for an older glibc call. */
int __xstat(int version, const char *path, struct stat *result)
{
    return stat(path, result);
}
int __xstat64(int, const char *, struct stat *) __attribute__((alias("__xstat")));

/* Doorbell pages are plain memory. */
void *mmap(void *at, size_t length, int rights, int flags, int fd, off_t offset)
{
    if (fd < 0 || fd != device_fd)
        return REAL(mmap)(at, length, rights, flags, fd, offset);
    at = REAL(mmap)(at, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (at != MAP_FAILED)
        driver_mapped(offset, at);
    return at;
}
void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

/* Without netlink, libibverbs lists the devices of the test's sysfs and not the machine's. */
int socket(int domain, int type, int protocol)
{
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA) {
        errno = EPROTONOSUPPORT;
        return -1;
    }
    return REAL(socket)(domain, type, protocol);
}

/*
 * libionic and libmana know their devices only by a driver id, which takes netlink. So the provider
 * under test is made to accept any device. This is `struct verbs_device_ops` of rdma-core 65.
 */
struct provider {
    const char *name;
    uint32_t abi_versions[2];
    const void *match_table, *static_providers;
    bool (*match_device)(void *device);
    void *functions[4];
};

static bool match_any(void *device)
{
    return true;
}

void verbs_register_driver_65(const struct provider *provider)
{
    static struct provider under_test;
    if (strcmp(provider->name, PROVIDER) == 0 && !provider->match_device) {
        under_test = *provider;
        under_test.match_device = match_any;
        provider = &under_test;
    }
    /* It was loaded privately, so RTLD_NEXT does not reach it. */
    void *libibverbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
    ((__typeof__(&verbs_register_driver_65))dlsym(libibverbs, __func__))(provider);
}
