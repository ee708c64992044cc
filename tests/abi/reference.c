/* The calls of calls.rs, made through the header's own inline functions. */

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <string.h>

#include "provider.h"

static void made(const void *object)
{
	note("errno", object ? 0 : errno);
	errno = 0;
}

void control(struct ibv_context *context, struct ibv_pd *pd, struct ibv_td *td)
{
	struct ibv_qp_init_attr_ex qp = { .qp_type = IBV_QPT_UD, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd };
	struct ibv_device_attr_ex device;
	struct ibv_port_attr port;

	made(ibv_alloc_td(context, &(struct ibv_td_init_attr){}));
	note("status", ibv_dealloc_td(td));
	note("status", ibv_advise_mr(pd, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, IBV_ADVISE_MR_FLAG_FLUSH, NULL, 3));
	made(ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){ .pd = pd }));
	made(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ .cqe = 5 }));
	made(ibv_create_qp_ex(context, &qp));
	qp.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	made(ibv_create_qp_ex(context, &qp));
	note("status", ibv_query_rt_values_ex(context, &(struct ibv_values_ex){ .comp_mask = 1 }));

	memset(&device, 0xff, sizeof(device));
	note("status", ibv_query_device_ex(context, NULL, &device));
	note("max_cqe", device.orig_attr.max_cqe);
	note("timestamp_mask", device.completion_timestamp_mask);
	memset(&port, 0xff, sizeof(port));
	note("status", ibv_query_port(context, 3, &port));
	note("lid", port.lid);
	note("port_cap_flags2", port.port_cap_flags2);
}

#define AT 0x1122334455667788
#define KEY 0x99aabbcc
#define IMM htonl(0x01020304)

static struct ibv_sge pieces[] = { { 0x1000, 8, 0x11 }, { 0x2000, 9, 0x22 } };

static void post_lists(struct ibv_qp *rc, struct ibv_qp *ud, struct ibv_ah *ah, struct ibv_srq *srq)
{
#define WR(id, kind, count, ...) { .wr_id = id, .next = id < 6 ? &sends[id + 1] : NULL, .opcode = IBV_WR_##kind, \
	.sg_list = pieces, .num_sge = count, .send_flags = id ? IBV_SEND_SIGNALED : IBV_SEND_FENCE, __VA_ARGS__ }
	struct ibv_send_wr *bad_send, sends[8] = {
		WR(0, SEND, 2),
		WR(1, SEND_WITH_IMM, 1, .imm_data = IMM),
		WR(2, RDMA_WRITE, 1, .wr.rdma = { AT, KEY }),
		WR(3, RDMA_WRITE_WITH_IMM, 1, .imm_data = IMM, .wr.rdma = { AT, KEY }),
		WR(4, RDMA_READ, 1, .wr.rdma = { AT, KEY }),
		WR(5, ATOMIC_CMP_AND_SWP, 1, .wr.atomic = { AT, 50, 51, KEY }),
		WR(6, ATOMIC_FETCH_AND_ADD, 1, .wr.atomic = { AT, 60, 0, KEY }),
		{ 7, NULL, pieces, 1, IBV_WR_SEND, IBV_SEND_SIGNALED, .wr.ud = { ah, 70, 71 } },
	};
	struct ibv_recv_wr *bad, receives[3] = { { 0, &receives[1], pieces, 2 }, { 1, &receives[2], pieces, 2 }, { 2, NULL, pieces, 2 } };

	ibv_post_send(rc, sends, &bad_send);
	ibv_post_send(ud, &sends[7], &bad_send);
	note("errno", ibv_post_recv(rc, receives, &bad));
	note("posted", bad - receives);
	note("errno", ibv_post_srq_recv(srq, receives, &bad));
	note("posted", bad - receives);
}

static void post_batches(struct ibv_qp_ex *rc, struct ibv_qp_ex *ud, struct ibv_ah *ah)
{
#define ONE(qp, id, ...) (qp->wr_id = id, qp->wr_flags = IBV_SEND_SIGNALED, __VA_ARGS__, ibv_wr_set_sge(qp, 0x11, 0x1000, 8))
	ibv_wr_start(rc);
	rc->wr_id = 0;
	rc->wr_flags = IBV_SEND_FENCE;
	ibv_wr_send(rc);
	ibv_wr_set_sge_list(rc, 2, pieces);
	ONE(rc, 1, ibv_wr_send_imm(rc, IMM));
	ONE(rc, 2, ibv_wr_rdma_write(rc, KEY, AT));
	ONE(rc, 3, ibv_wr_rdma_write_imm(rc, KEY, AT, IMM));
	ONE(rc, 4, ibv_wr_rdma_read(rc, KEY, AT));
	ONE(rc, 5, ibv_wr_atomic_cmp_swp(rc, KEY, AT, 50, 51));
	ONE(rc, 6, ibv_wr_atomic_fetch_add(rc, KEY, AT, 60));
	ibv_wr_complete(rc);

	ibv_wr_start(ud);
	ONE(ud, 7, ibv_wr_send(ud), ibv_wr_set_ud_addr(ud, ah, 70, 71));
	ud->wr_id = 8;
	ud->wr_flags = IBV_SEND_INLINE;
	ibv_wr_send(ud);
	ibv_wr_set_ud_addr(ud, ah, 70, 71);
	ibv_wr_set_inline_data(ud, "inline", 6);
	ibv_wr_abort(ud);
}

static void completion(const uint64_t fields[11])
{
	for (int i = 0; i < 11; i++)
		note("field", fields[i]);
}

static void poll(struct ibv_cq_ex *cq)
{
	struct ibv_wc all[4];

	ibv_req_notify_cq(ibv_cq_ex_to_cq(cq), 0);
	ibv_req_notify_cq(ibv_cq_ex_to_cq(cq), 1);
	for (struct ibv_wc *wc = all, *end = all + ibv_poll_cq(ibv_cq_ex_to_cq(cq), 4, all); wc < end; wc++)
		completion((uint64_t[]){ wc->wr_id, wc->status, wc->opcode, wc->vendor_err, wc->byte_len,
			ntohl(wc->imm_data), wc->qp_num, wc->src_qp, wc->wc_flags, wc->slid, wc->sl });

	for (int over = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}); !over; over = ibv_next_poll(cq)) {
		completion((uint64_t[]){ cq->wr_id, cq->status, ibv_wc_read_opcode(cq), ibv_wc_read_vendor_err(cq),
			ibv_wc_read_byte_len(cq), ntohl(ibv_wc_read_imm_data(cq)), ibv_wc_read_qp_num(cq),
			ibv_wc_read_src_qp(cq), ibv_wc_read_wc_flags(cq), ibv_wc_read_slid(cq), ibv_wc_read_sl(cq) });
		note("ticks", ibv_wc_read_completion_ts(cq));
		note("nanoseconds", ibv_wc_read_completion_wallclock_ns(cq));
	}
	ibv_end_poll(cq);
}

void data(struct ibv_qp *rc, struct ibv_qp *ud, struct ibv_ah *ah, struct ibv_srq *srq, struct ibv_cq_ex *cq)
{
	post_lists(rc, ud, ah, srq);
	post_batches(ibv_qp_to_qp_ex(rc), ibv_qp_to_qp_ex(ud), ah);
	poll(cq);
}
