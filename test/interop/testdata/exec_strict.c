// exec_strict MODE: one use of two looped RC QPs. It ends with status 0 whether the use is
// right or wrong, as it would on kernel rxe, and prints what it saw.
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum { DEPTH = 5, SIZE = 100, PAGE = 4096 };

#define NEED(condition)                                         \
	do {                                                    \
		if (!(condition)) {                             \
			printf("%s: %s\n", #condition, strerrorname_np(errno)); \
			exit(3);                                \
		}                                               \
	} while (0)

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_qp *sender, *receiver;
static struct ibv_qp_cap granted;
static struct {
	char out[SIZE], in[SIZE];
} buffers;

static struct ibv_qp *make_qp(void)
{
	struct ibv_qp_init_attr attr = {
		.qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq,
		.cap = { .max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct ibv_qp *qp;
	NEED(qp = ibv_create_qp(pd, &attr));
	granted = attr.cap;
	return qp;
}

static void move(struct ibv_qp *qp, struct ibv_qp_attr *attr, enum ibv_qp_state state, int mask)
{
	attr->qp_state = state;
	NEED(!(errno = ibv_modify_qp(qp, attr, IBV_QP_STATE | mask)));
}

static void connect_qp(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .path_mtu = IBV_MTU_512, .dest_qp_num = peer->qp_num, .min_rnr_timer = 16,
		.timeout = 16, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh.sgid_index = 1 },
	};
	NEED(!ibv_query_gid(context, 1, 1, &attr.ah_attr.grh.dgid));
	move(qp, &attr, IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS);
	move(qp, &attr, IBV_QPS_RTR,
	     IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_PATH_MTU | IBV_QP_RQ_PSN | IBV_QP_MIN_RNR_TIMER | IBV_QP_MAX_DEST_RD_ATOMIC);
	move(qp, &attr, IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

static int post_receive(void)
{
	struct ibv_sge sge = { (uintptr_t)buffers.in, SIZE, mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *refused;
	return ibv_post_recv(receiver, &wr, &refused);
}

static int post_send(unsigned flags)
{
	struct ibv_sge sge = { (uintptr_t)buffers.out, SIZE, mr->lkey };
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND, .send_flags = flags, .sg_list = &sge, .num_sge = 1 }, *refused;
	return ibv_post_send(sender, &wr, &refused);
}

static void await(int completions)
{
	for (struct ibv_wc wc; completions > 0; usleep(100))
		if (ibv_poll_cq(cq, 1, &wc) == 1) {
			completions--;
			if (wc.status)
				printf("completion: %s\n", ibv_wc_status_str(wc.status));
		}
}

// stream sends messages one by one, and signals every nth unless that is 0.
static void stream(int nth)
{
	int sent = 0;
	for (; sent < 10 * DEPTH; sent++) {
		int signalled = nth && (sent + 1) % nth == 0;
		NEED(!post_receive());
		if (post_send(signalled ? IBV_SEND_SIGNALED : 0))
			break;
		await(1 + signalled);
	}
	printf("sent %d\n", sent);
}

static void send_text(const char *after_post)
{
	strcpy(buffers.out, "posted");
	NEED(!post_receive() && !post_send(IBV_SEND_SIGNALED));
	if (after_post)
		strcpy(buffers.out, after_post);
	await(2);
	printf("received %s\n", buffers.in);
}

static void count_slots(void)
{
	struct ibv_srq_init_attr shared = { .attr = { .max_wr = DEPTH, .max_sge = 1 } };
	struct ibv_recv_wr empty = { 0 }, *refused;
	struct ibv_srq *srq;
	int sends = 0, receives = 0, in_srq = 0;
	NEED(srq = ibv_create_srq(pd, &shared));
	while (!ibv_post_srq_recv(srq, &empty, &refused))
		in_srq++;
	while (!post_receive())
		receives++;
	// Nothing completes while the QP is drained.
	move(sender, &(struct ibv_qp_attr){ 0 }, IBV_QPS_SQD, 0);
	while (!post_send(IBV_SEND_SIGNALED))
		sends++;
	printf("granted %d %d %d, inline %d, cq %d; took %d %d %d\n", granted.max_send_wr, granted.max_recv_wr,
	       shared.attr.max_wr, granted.max_inline_data, cq->cqe, sends, receives, in_srq);
	ibv_destroy_srq(srq);
}

static void pass_memlock(void)
{
	char *pages = mmap(NULL, 16 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct rlimit limit = { 16 * PAGE, 16 * PAGE };
	struct ibv_mr *first, *second, *on_demand;
	NEED(!setrlimit(RLIMIT_MEMLOCK, &limit) && (first = ibv_reg_mr(pd, pages, 10 * PAGE, 0)));
	if ((second = ibv_reg_mr(pd, pages, 10 * PAGE, 0)))
		ibv_dereg_mr(second);
	else
		printf("second region: %s\n", strerrorname_np(errno));
	NEED(on_demand = ibv_reg_mr(pd, pages, 10 * PAGE, IBV_ACCESS_ON_DEMAND));
	NEED(!ibv_dereg_mr(first) && (second = ibv_reg_mr(pd, pages, 10 * PAGE, 0)));
	ibv_dereg_mr(second);
	ibv_dereg_mr(on_demand);
}

// register_often prints a mark for each of six registrations.
static void register_often(void)
{
	for (int i = 0; i < 6; i++) {
		struct ibv_mr *extra = ibv_reg_mr(pd, &buffers, 1, 0);
		printf("%s ", extra ? "ok" : strerrorname_np(errno));
		if (extra)
			ibv_dereg_mr(extra);
	}
	printf("\n");
}

static void await_fatal_event(void)
{
	struct ibv_async_event event;
	NEED(!post_receive());
	printf("ready\n");
	fflush(stdout);
	NEED(!ibv_get_async_event(context, &event));
	printf("event: %s\n", ibv_event_type_str(event.event_type));
	ibv_ack_async_event(&event);
	await(1);
}

// other_calls makes calls that the supervisor answers in ways of their own.
static void other_calls(void)
{
	struct sockaddr_in server = { AF_INET, htons(7471), { htonl(INADDR_LOOPBACK) } };
	struct ibv_comp_channel *completions;
	struct rdma_event_channel *channel;
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;
	NEED(completions = ibv_create_comp_channel(context));
	NEED(!(errno = ibv_req_notify_cq(cq, 0)));
	NEED(channel = rdma_create_event_channel());
	NEED(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	NEED(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&server, 60000));
	NEED(!rdma_get_cm_event(channel, &event));
	rdma_ack_cm_event(event);
	NEED(!rdma_resolve_route(id, 60000));
	rdma_destroy_id(id);
	rdma_destroy_event_channel(channel);
	ibv_destroy_comp_channel(completions);
}

int main(int argc, char **argv)
{
	const char *mode = argc > 1 ? argv[1] : "";
	struct ibv_device **devices;
	NEED((devices = ibv_get_device_list(NULL)) && devices[0]);
	NEED(context = ibv_open_device(devices[0]));
	NEED(pd = ibv_alloc_pd(context));
	NEED(cq = ibv_create_cq(context, 4 * DEPTH, NULL, NULL, 0));
	NEED(mr = ibv_reg_mr(pd, &buffers, sizeof(buffers), IBV_ACCESS_LOCAL_WRITE));
	sender = make_qp();
	receiver = make_qp();
	connect_qp(sender, receiver);
	connect_qp(receiver, sender);

	if (!strcmp(mode, "right")) {
		send_text(NULL);
		stream(DEPTH);
	} else if (!strcmp(mode, "overwrite")) {
		send_text("changed");
	} else if (!strcmp(mode, "never-signal")) {
		stream(0);
	} else if (!strcmp(mode, "no-receive")) {
		NEED(!post_send(IBV_SEND_SIGNALED));
		sleep(1);
	} else if (!strcmp(mode, "poll-after-destroy")) {
		NEED(!post_receive());
		move(receiver, &(struct ibv_qp_attr){ 0 }, IBV_QPS_ERR, 0);
		ibv_destroy_qp(receiver);
		receiver = NULL;
		await(1);
	} else if (!strcmp(mode, "slots")) {
		count_slots();
	} else if (!strcmp(mode, "memlock")) {
		pass_memlock();
	} else if (!strcmp(mode, "register")) {
		register_often();
	} else if (!strcmp(mode, "fatal")) {
		await_fatal_event();
	} else if (!strcmp(mode, "calls")) {
		other_calls();
	} else {
		return 2;
	}

	if (receiver)
		ibv_destroy_qp(receiver);
	ibv_destroy_qp(sender);
	ibv_dereg_mr(mr);
	ibv_destroy_cq(cq);
	ibv_dealloc_pd(pd);
	ibv_close_device(context);
	ibv_free_device_list(devices);
	return 0;
}
