/* A library and a provider that do nothing but write down how they are called. */

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "provider.h"

static char journal[1 << 16];
static size_t written;

__attribute__((format(printf, 1, 2))) static void say(const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	written += vsnprintf(journal + written, sizeof(journal) - written, format, arguments);
	va_end(arguments);
	if (written >= sizeof(journal))
		abort();
}

void note(const char *name, uint64_t value) { say("%s = %#lx\n", name, value); }

const char *take_journal(void)
{
	journal[written] = 0;
	written = 0;
	return journal;
}

static void say_pieces(size_t count, const struct ibv_sge *pieces)
{
	for (size_t i = 0; i < count; i++)
		say("  piece %#lx %u %#x\n", pieces[i].addr, pieces[i].length, pieces[i].lkey);
}

/* Classic posting and polling. */

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	for (; wr; wr = wr->next) {
		say("post_send %p: id %lu opcode %d flags %#x imm %#x\n", qp, wr->wr_id, wr->opcode,
		    wr->send_flags, wr->imm_data);
		if (qp->qp_type == IBV_QPT_UD)
			say("  to %p %u %#x\n", wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
		else if (wr->opcode >= IBV_WR_ATOMIC_CMP_AND_SWP)
			say("  at %#lx %#x: %lu %lu\n", wr->wr.atomic.remote_addr, wr->wr.atomic.rkey,
			    wr->wr.atomic.compare_add, wr->wr.atomic.swap);
		else
			say("  at %#lx %#x\n", wr->wr.rdma.remote_addr, wr->wr.rdma.rkey);
		say_pieces(wr->num_sge, wr->sg_list);
	}
	return 0;
}

/* It refuses the third of a list. */
static int receive(const char *verb, void *queue, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	for (int i = 0; wr && i < 2; wr = wr->next, i++) {
		say("%s %p: id %lu\n", verb, queue, wr->wr_id);
		say_pieces(wr->num_sge, wr->sg_list);
	}
	*bad = wr;
	return wr ? ENOMEM : 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) { return receive("post_recv", qp, wr, bad); }
static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) { return receive("post_srq_recv", srq, wr, bad); }
static int req_notify_cq(struct ibv_cq *cq, int solicited) { say("req_notify_cq %p %d\n", cq, solicited); return 0; }

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	say("poll_cq %p %d\n", cq, room);
	for (int i = 0; i < 2; i++)
		wc[i] = (struct ibv_wc){ .wr_id = 20 + i, .opcode = IBV_WC_RECV, .vendor_err = 22, .byte_len = 23,
			.imm_data = 24, .qp_num = 25, .src_qp = 26, .wc_flags = IBV_WC_WITH_IMM, .slid = 27, .sl = 28 };
	return 2;
}

/* Extended polling. Each poll finds two completions. */

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr) { say("start_poll %p %u\n", cq, attr->comp_mask); cq->wr_id = 30; return 0; }
static int next_poll(struct ibv_cq_ex *cq) { say("next_poll %p\n", cq); return ++cq->wr_id > 31 ? ENOENT : 0; }
static void end_poll(struct ibv_cq_ex *cq) { say("end_poll %p\n", cq); }

#define READERS(X) \
	X(opcode, enum ibv_wc_opcode, IBV_WC_RECV) X(vendor_err, uint32_t, 32) X(byte_len, uint32_t, 33) \
	X(imm_data, __be32, 34) X(qp_num, uint32_t, 35) X(src_qp, uint32_t, 36) \
	X(wc_flags, unsigned int, IBV_WC_WITH_IMM) X(slid, uint32_t, 37) X(sl, uint8_t, 38) \
	X(completion_ts, uint64_t, 39ull << 32) X(completion_wallclock_ns, uint64_t, 40ull << 32)
#define DEFINE_READER(name, type, value) static type read_##name(struct ibv_cq_ex *cq) { return value; }
#define SET_READER(name, type, value) .read_##name = read_##name,
READERS(DEFINE_READER)

/* Extended posting. */

#define BUILD(format, ...) say("%s %p: id %lu flags %#x " format "\n", __func__, qp, qp->wr_id, qp->wr_flags, ##__VA_ARGS__)
static void wr_start(struct ibv_qp_ex *qp) { say("wr_start %p\n", qp); }
static int wr_complete(struct ibv_qp_ex *qp) { say("wr_complete %p\n", qp); return 0; }
static void wr_abort(struct ibv_qp_ex *qp) { say("wr_abort %p\n", qp); }
static void wr_send(struct ibv_qp_ex *qp) { BUILD(""); }
static void wr_send_imm(struct ibv_qp_ex *qp, __be32 imm) { BUILD("%#x", imm); }
static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t key, uint64_t at) { BUILD("%#x %#lx", key, at); }
static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t key, uint64_t at, __be32 imm) { BUILD("%#x %#lx %#x", key, at, imm); }
static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t key, uint64_t at) { BUILD("%#x %#lx", key, at); }
static void wr_atomic_cmp_swp(struct ibv_qp_ex *qp, uint32_t key, uint64_t at, uint64_t compare, uint64_t swap) { BUILD("%#x %#lx %lu %lu", key, at, compare, swap); }
static void wr_atomic_fetch_add(struct ibv_qp_ex *qp, uint32_t key, uint64_t at, uint64_t add) { BUILD("%#x %#lx %lu", key, at, add); }
static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t number, uint32_t key) { BUILD("%p %u %#x", ah, number, key); }
static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t key, uint64_t at, uint32_t length) { BUILD("%#x %#lx %u", key, at, length); }
static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list) { BUILD(""); say_pieces(count, list); }
static void wr_set_inline_data(struct ibv_qp_ex *qp, void *bytes, size_t length) { BUILD("%.*s", (int)length, (char *)bytes); }

/* The slots of the extended context. Objects are never freed. */

#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){ __VA_ARGS__ }, sizeof(type))

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr) { say("alloc_td %p %u\n", context, attr->comp_mask); return NEW(struct ibv_td, .context = context); }
static int dealloc_td(struct ibv_td *td) { say("dealloc_td %p\n", td->context); return EBUSY; }
static struct ibv_pd *alloc_parent_domain(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr) { say("alloc_parent_domain %p %p\n", context, attr->pd); return attr->pd; }
static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *list, uint32_t count) { say("advise_mr %p %d %u %p %u\n", pd, advice, flags, list, count); return ENOENT; }
static int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values) { say("query_rt_values %p %u\n", context, values->comp_mask); return EIO; }

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	say("create_cq_ex %p %u\n", context, attr->cqe);
	return NEW(struct ibv_cq_ex, .context = context, .cqe = attr->cqe, READERS(SET_READER)
		   .start_poll = start_poll, .next_poll = next_poll, .end_poll = end_poll);
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
#define SET(name) .name = name
	say("create_qp_ex %p %#x\n", context, attr->comp_mask);
	return NEW(struct ibv_qp_ex, .qp_base = { .context = context, .qp_type = attr->qp_type },
		   SET(wr_start), SET(wr_complete), SET(wr_abort), SET(wr_send), SET(wr_send_imm),
		   SET(wr_rdma_write), SET(wr_rdma_write_imm), SET(wr_rdma_read), SET(wr_atomic_cmp_swp),
		   SET(wr_atomic_fetch_add), SET(wr_set_ud_addr), SET(wr_set_sge), SET(wr_set_sge_list),
		   SET(wr_set_inline_data));
}

static enum age age;

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *attr, size_t size)
{
	say("query_device_ex %p %p, has room: %d\n", context, input, size >= sizeof(*attr));
	*attr = (struct ibv_device_attr_ex){ .completion_timestamp_mask = ~0ull, .orig_attr = {
		.phys_port_cnt = 1, .max_cqe = 99, .max_qp_wr = 999, .max_sge = 9, .max_srq = 9,
		.max_srq_wr = 99, .max_srq_sge = 9, .atomic_cap = IBV_ATOMIC_HCA } };
	return age == OLD_KERNEL ? ENOSYS : 0;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size)
{
	say("query_port %p %u, has room: %d\n", context, port, size >= sizeof(*attr));
	*attr = (struct ibv_port_attr){ .state = IBV_PORT_ACTIVE, .lid = 7, .port_cap_flags2 = 8 };
	return 0;
}

struct ibv_context *context_of_age(enum age wanted)
{
	struct verbs_context *whole = NEW(struct verbs_context, SET(alloc_td), SET(dealloc_td),
		SET(alloc_parent_domain), SET(query_rt_values), SET(create_cq_ex), SET(create_qp_ex),
		SET(advise_mr), SET(query_device_ex), SET(query_port), .sz = sizeof(*whole),
		.context = { .abi_compat = __VERBS_ABI_IS_EXTENDED, .async_fd = eventfd(0, EFD_CLOEXEC),
			     .ops = { SET(post_send), SET(post_recv), SET(post_srq_recv), SET(poll_cq), SET(req_notify_cq) } });
	age = wanted;
	/* A slot that is cut off keeps its function, so a call that ignores the size shows. */
	if (age == NOT_EXTENDED)
		whole->context.abi_compat = NULL;
	if (age == UP_TO_CQ_EX || age == JUST_SHORT_OF_CQ_EX)
		whole->sz -= offsetof(struct verbs_context, create_cq_ex) + (age == JUST_SHORT_OF_CQ_EX);
	if (age == EMPTY_SLOTS)
		memset(whole, 0, offsetof(struct verbs_context, sz));
	return &whole->context;
}

/* What libibverbs exports. */

static struct ibv_device device = { .name = "journal" }, *devices[] = { &device, NULL };

struct ibv_device **(ibv_get_device_list)(int *count) { *count = 1; return devices; }
struct ibv_context *ibv_open_device(struct ibv_device *device) { return context_of_age(CURRENT); }
int ibv_close_device(struct ibv_context *context) { return close(context->async_fd); }
int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) { say("ibv_query_device %p\n", context); attr->max_cqe = 55; return 0; }
int (ibv_query_port)(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr) { say("ibv_query_port %p %u\n", context, port); ((struct ibv_port_attr *)attr)->lid = 6; return 0; }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return NEW(struct ibv_pd, .context = context); }
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) { return NEW(struct ibv_comp_channel, .fd = context->async_fd); }
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) { say("ibv_create_qp %p %d\n", pd, attr->qp_type); return NEW(struct ibv_qp); }
struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp) { return (struct ibv_qp_ex *)qp; }
struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr) { return NEW(struct ibv_srq, .context = pd->context); }
struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) { return NEW(struct ibv_ah, .context = pd->context); }
int ibv_dealloc_pd(struct ibv_pd *pd) { return 0; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return 0; }
int ibv_destroy_cq(struct ibv_cq *cq) { return 0; }
int ibv_destroy_qp(struct ibv_qp *qp) { return 0; }
int ibv_destroy_srq(struct ibv_srq *srq) { return 0; }
int ibv_destroy_ah(struct ibv_ah *ah) { return 0; }
