// exec_user is a verbs program with the habits that the tests of gorxe exec need.
// Its argument names one.
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#define MUST(x) do { if (!(x)) { fprintf(stderr, "line %d: %s: %s\n", __LINE__, #x, strerror(errno)); exit(3); } } while (0)

static struct ibv_context *ctx;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_srq *srq;
static char buf[4096];

static void open_device(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	MUST(list && list[0]);
	MUST(ctx = ibv_open_device(list[0]));
	ibv_free_device_list(list);
	MUST(pd = ibv_alloc_pd(ctx));
	MUST(cq = ibv_create_cq(ctx, 15, NULL, NULL, 0));
	MUST(mr = ibv_reg_mr(pd, buf, sizeof(buf), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
}

static void close_device(void)
{
	MUST(!ibv_dereg_mr(mr) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd) && !ibv_close_device(ctx));
}

// looped_qp returns an RC QP that is connected to itself.
static struct ibv_qp *looped_qp(void)
{
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.cap = { .max_send_wr = 7, .max_recv_wr = 7, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	MUST(qp);
	struct ibv_qp_attr a = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .min_rnr_timer = 12,
		.timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = 1, .hop_limit = 64 } },
	};
	MUST(!ibv_query_gid(ctx, 1, 1, &a.ah_attr.grh.dgid));
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	a.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	a.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				    IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
	return qp;
}

static void post_recv(struct ibv_qp *qp, uint64_t id)
{
	struct ibv_sge sge = { (uintptr_t)buf + 2048, 2048, mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *bad;

	MUST(!(srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)));
}

static int post_send(struct ibv_qp *qp, uint64_t id)
{
	struct ibv_sge sge = { (uintptr_t)buf, 6, mr->lkey };
	struct ibv_send_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND }, *bad;

	return ibv_post_send(qp, &wr, &bad);
}

static struct ibv_wc poll_one(void)
{
	struct ibv_wc wc;

	while (ibv_poll_cq(cq, 1, &wc) == 0)
		usleep(200);
	return wc;
}

static void expect(uint64_t id, enum ibv_wc_status status)
{
	struct ibv_wc wc = poll_one();

	if (wc.wr_id != id || wc.status != status) {
		fprintf(stderr, "request %lu: %s; expected request %lu: %s\n", wc.wr_id, ibv_wc_status_str(wc.status),
			id, ibv_wc_status_str(status));
		exit(3);
	}
}

static void exchange(void)
{
	struct ibv_qp *qp = looped_qp();

	strcpy(buf, "hello");
	buf[2048] = 0;
	post_recv(qp, 1);
	MUST(!post_send(qp, 2));
	expect(1, IBV_WC_SUCCESS);
	expect(2, IBV_WC_SUCCESS);
	MUST(!strcmp(buf + 2048, "hello"));
	MUST(!ibv_destroy_qp(qp));
}

static void flush(int drain)
{
	struct ibv_qp *qp = looped_qp();
	struct ibv_qp_attr error = { .qp_state = IBV_QPS_ERR };

	post_recv(qp, 1);
	MUST(!ibv_modify_qp(qp, &error, IBV_QP_STATE));
	if (drain) {
		post_recv(qp, 2); // makes no system call, and is flushed all the same
		expect(1, IBV_WC_WR_FLUSH_ERR);
		expect(2, IBV_WC_WR_FLUSH_ERR);
	}
	MUST(!ibv_destroy_qp(qp));
	if (!drain)
		expect(1, IBV_WC_WR_FLUSH_ERR);
}

static volatile sig_atomic_t interrupts;

static void count(int sig) { interrupts += sig == SIGINT; }

static void clean_up_on_interrupt(void)
{
	signal(SIGINT, count);
	puts("ready");
	while (!interrupts)
		usleep(1000);
	usleep(300000); // a second copy of the signal would come by now
	exchange();
	printf("cleaned up after %d\n", interrupts);
}

static void open_sockets(void)
{
	struct rlimit limit;

	MUST(!getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max;
	MUST(!setrlimit(RLIMIT_NOFILE, &limit));
	for (int i = 0; i < 1000; i++) {
		int pair[2];
		char c;

		MUST(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
		MUST(write(pair[0], "x", 1) == 1 && read(pair[1], &c, 1) == 1);
	}
}

// resize moves a CQ and an SRQ to new rings while both hold entries.
static void resize(void)
{
	struct ibv_srq_init_attr init = { .attr = { .max_wr = 3, .max_sge = 1 } };
	struct ibv_srq_attr larger = { .max_wr = 100, .srq_limit = 2 };
	struct ibv_async_event event;

	MUST(srq = ibv_create_srq(pd, &init));
	struct ibv_qp *qp = looped_qp();
	for (int i = 1; i <= 3; i++)
		post_recv(qp, i);
	MUST(!post_send(qp, 11));
	expect(1, IBV_WC_SUCCESS);
	MUST(!ibv_modify_srq(srq, &larger, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT));
	MUST(!post_send(qp, 12));
	MUST(!ibv_get_async_event(ctx, &event) && event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element.srq == srq);
	ibv_ack_async_event(&event);
	MUST(!ibv_resize_cq(cq, 1000) && cq->cqe >= 1000);
	expect(11, IBV_WC_SUCCESS);
	expect(2, IBV_WC_SUCCESS);
	expect(12, IBV_WC_SUCCESS);
	MUST(!ibv_destroy_qp(qp) && !ibv_destroy_srq(srq));
}

// scribble fills every ring, header and all, with noise, and rings the doorbell.
static void scribble(void)
{
	for (int round = 0; round < 100; round++) {
		struct ibv_qp *qp = looped_qp();
		FILE *maps = fopen("/proc/self/maps", "r");
		unsigned long from, to;
		char line[512];
		int rings = 0;

		MUST(maps);
		post_send(qp, 0);
		while (fgets(line, sizeof(line), maps))
			if (strstr(line, "gorxe-uverbs") && sscanf(line, "%lx-%lx", &from, &to) == 2 && ++rings)
				for (uint32_t *p = (uint32_t *)from; p < (uint32_t *)to; p++)
					*p = round % 2 ? (uint32_t)random() : (uint32_t)random() % 4;
		fclose(maps);
		MUST(rings);
		uint64_t reply;
		uint32_t doorbell[8] = { 28, 8 | 1 << 16, (uintptr_t)&reply, (uintptr_t)&reply >> 32, qp->handle };
		MUST(write(ctx->cmd_fd, doorbell, sizeof(doorbell)) > 0 || errno == EINVAL || errno == ENOMEM);
		MUST(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq));
		MUST(cq = ibv_create_cq(ctx, 15, NULL, NULL, 0));
	}
	exchange();
}

// survive holds requests that cannot complete, and sees the device fail.
static void survive(void)
{
	struct ibv_qp *qp = looped_qp(), *idle = looped_qp();
	struct ibv_async_event event;
	int seen = 0;

	post_recv(idle, 1);
	MUST(!post_send(qp, 2));
	puts("ready");
	for (int i = 0; i < 2; i++) {
		struct ibv_wc wc = poll_one();

		MUST(wc.status == IBV_WC_WR_FLUSH_ERR);
		seen |= wc.wr_id;
	}
	MUST(seen == 3);
	do {
		MUST(!ibv_get_async_event(ctx, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != IBV_EVENT_DEVICE_FATAL);
	post_recv(qp, 3);
	expect(3, IBV_WC_WR_FLUSH_ERR);
	MUST(!ibv_alloc_pd(ctx) && errno == EIO);
	MUST(!ibv_destroy_qp(qp) && !ibv_destroy_qp(idle));
}

// load keeps SENDs in flight, asleep between completions, until one fails. Each must complete once.
static void load(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(ctx);
	uint64_t posted = 0, done[2] = { 0, 0 };
	int failed = 0;

	MUST(channel && !ibv_destroy_cq(cq) && (cq = ibv_create_cq(ctx, 15, NULL, channel, 0)));
	struct ibv_qp *qp = looped_qp();
	while (!failed || done[0] < posted || done[1] < posted) {
		struct ibv_wc wc;
		struct ibv_cq *woken;
		void *unused;

		for (; !failed && posted < done[0] + 4 && posted < done[1] + 4; posted++) {
			post_recv(qp, 2 * posted);
			MUST(!post_send(qp, 2 * posted + 1));
			if (posted == 20)
				puts("ready");
		}
		MUST(!ibv_req_notify_cq(cq, 0));
		if (ibv_poll_cq(cq, 1, &wc) == 1) {
			MUST(wc.wr_id / 2 == done[wc.wr_id % 2]++);
			failed |= wc.status;
			continue;
		}
		MUST(!ibv_get_cq_event(channel, &woken, &unused));
		ibv_ack_cq_events(woken, 1);
	}
	MUST(!ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }) && !ibv_destroy_qp(qp));
}

static void protections(void)
{
	char *page = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *readable;

	MUST(page != MAP_FAILED && !munmap(page + 4096, 4096));
	MUST(!ibv_reg_mr(pd, page, 4096, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
	MUST(!ibv_reg_mr(pd, page, 4097, 0) && errno == EFAULT);
	MUST(readable = ibv_reg_mr(pd, page, 4096, 0));
	MUST(!ibv_dereg_mr(readable));
}

int main(int argc, char **argv)
{
	const char *habit = argc > 1 ? argv[1] : "exchange";

	setvbuf(stdout, NULL, _IOLBF, 0);
	if (!strcmp(habit, "sockets"))
		open_sockets();
	open_device();
	if (!strcmp(habit, "exchange") || !strcmp(habit, "sockets"))
		exchange();
	else if (!strcmp(habit, "stale-flush") || !strcmp(habit, "drain"))
		flush(!strcmp(habit, "drain"));
	else if (!strcmp(habit, "interrupt"))
		clean_up_on_interrupt();
	else if (!strcmp(habit, "resize"))
		resize();
	else if (!strcmp(habit, "scribble"))
		scribble();
	else if (!strcmp(habit, "survive"))
		survive();
	else if (!strcmp(habit, "load"))
		load();
	else if (!strcmp(habit, "protections"))
		protections();
	else
		MUST(!"a known habit");
	close_device();
	puts("done");
	return 0;
}
