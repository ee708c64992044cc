/* The stand-in's state and the helpers that its files share. Nothing here is exported. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "abi.h"

#define EXPORT __attribute__((visibility("default")))
#define OUTER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* Gaudi2's limits. */
enum {
    DEVICES = 8,
    PORTS = 24,
    MAX_QP_NUM = 8191,
    MIN_WQ_ENTRIES = 16,
    MAX_WQ_ENTRIES = 32768,
    MIN_CQ_ENTRIES = 4,
    MAX_CQ_ENTRIES = 8192,
    CQS_PER_PORT = 14,
    FIFOS_PER_PORT = 30,
    ENCAPS_PER_PORT = 2,
    MAX_TUNNEL_HEADER = 32,
    GIDS_PER_PORT = 2,
};
#define ALL_PORTS (((UINT64_C(1) << PORTS) - 1) << 1)

/* The bits of standin_set_capabilities. */
enum { CAP_REGISTERS = 1, CAP_CONGESTION = 2, CAP_COLLECTIVE = 4, CAP_ALL = 7 };

struct device {
    struct ibv_device ibv;
    unsigned index, capabilities;
    uint64_t ports_down;
    struct context *context;
    long live_objects, data_path_calls, misuses;
};

struct port {
    bool is_set, advanced;
    struct hbldv_wq_array_attr queues;
    uint32_t qp_count, encap_users[ENCAPS_PER_PORT];
    /* Bit n is set while number n is taken. */
    uint64_t cqs, congestion_cqs, fifos, encaps, qps[(MAX_QP_NUM + 1) / 64];
};

struct context {
    struct device *device;
    unsigned references, capabilities, children, next_handle, collective_qps;
    bool is_plain, has_pd;
    int core_fd, event_writer;
    struct stat core_file;
    uint64_t ports_mask;
    struct port ports[PORTS + 1];
    struct verbs_context verbs;
};

struct pd {
    struct ibv_pd ibv;
    unsigned users;
};

struct cq {
    struct ibv_cq ibv;
    struct hbldv_query_cq_attr attr;
    unsigned users;
    bool unmapped;
    /* The CQ's number on each port that it spans, else -1. */
    int numbers[PORTS + 1];
};

struct qp {
    struct ibv_qp ibv;
    struct ibv_qp_init_attr init;
    /* The state and attributes that the driver holds; `ibv.state` is the library's copy. */
    struct ibv_qp_attr attr;
    struct hbldv_query_qp_attr hardware;
    size_t queue_bytes;
    uint32_t granularity;
    /* The encapsulation in use, else -1. */
    int encap;
};

static inline struct context *context_of(struct ibv_context *ibv) {
    return OUTER(ibv, struct context, verbs.context);
}

static inline bool is_power_of_two(uint32_t n) {
    return n && !(n & (n - 1));
}

/* control.c */
int enter(void);
void leave(int *guard);
/* Holds the library's one lock until the end of the enclosing block. */
#define LOCKED() __attribute__((cleanup(leave), unused)) int guard = enter()
/* The errno that a test has ordered for this call of `function`, else 0. */
int injected(const char *function);
/* Returns from an exported function, by way of `how`, if a test has ordered it to fail. */
#define MAY_FAIL(how)                                                                              \
    for (int ordered = injected(__func__); ordered;)                                               \
    return how(ordered)
void record(const char *field, uint64_t value);
/* Keeps an argument's field for standin_last_field. */
#define RECORD(attr, field) record(#field, (uint64_t)(attr).field)
void misuse(struct device *device, const char *what);

/* support.c */
int fail(int error);
void *fail_null(int error);
int fail_minus_one(int error);
void copy_whole(void *to, const void *from, size_t size);
/* Touch every byte of the caller's struct, so that memcheck sees one that is too short. */
#define READ_WHOLE(local, pointer) copy_whole(&(local), (pointer), sizeof(local))
#define WRITE_WHOLE(pointer, local) copy_whole((pointer), &(local), sizeof(local))
void *allocate(size_t size);
void *map(size_t size);
size_t page_size(void);
int take_number(uint64_t *taken, unsigned first, unsigned last);
void release_number(uint64_t *taken, unsigned number);
void *new_child(struct context *context, size_t size);
void free_child(struct context *context, void *child);

/* device.c */
struct device *device_at(unsigned index);
struct device *device_of(struct ibv_device *ibv);
int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                    struct ibv_device_attr_ex *attr, size_t size);

/* port.c */
int check_port(const struct context *context, uint32_t port);
int check_port_is_set(const struct context *context, uint32_t port);
int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size);

/* qp.c */
struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr);

/* qp_states.c */
void reset_qp(struct qp *qp);

/* unsupported.c */
void install_unsupported(struct verbs_context *verbs);
