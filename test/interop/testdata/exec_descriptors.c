// exec_descriptors checks how a device's descriptors behave, and that other descriptors are
// left alone. Its argument names the check.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(x) do { if (!(x)) { fprintf(stderr, "line %d: %s: %s\n", __LINE__, #x, strerror(errno)); exit(3); } } while (0)

enum { PATIENCE = 60000, TICKS = 60 };

static struct sockaddr_in addr = { .sin_family = AF_INET };
static volatile sig_atomic_t ticks;

static void tick(int sig) { ticks++; }

static void start_timer(int flags)
{
	MUST(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = tick, .sa_flags = flags }, NULL));
	MUST(!setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 10000 }, { 0, 10000 } }, NULL));
}

static void ready(void) { puts("ready"), fflush(stdout); }

static int readable(int fd, int ms) { return poll(&(struct pollfd){ fd, POLLIN }, 1, ms) == 1; }

static struct rdma_event_channel *new_channel(void)
{
	struct rdma_event_channel *ch = rdma_create_event_channel();

	MUST(ch);
	return ch;
}

// resolving returns an ID that is about to have an event.
static struct rdma_cm_id *resolving(struct rdma_event_channel *ch)
{
	struct rdma_cm_id *id;

	MUST(!rdma_create_id(ch, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(id, NULL, (void *)&addr, PATIENCE));
	return id;
}

static struct rdma_cm_id *expect(struct rdma_event_channel *ch, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *e;

	MUST(!rdma_get_cm_event(ch, &e));
	MUST(e->event == type);
	struct rdma_cm_id *id = e->id;
	rdma_ack_cm_event(e);
	return id;
}

static struct ibv_context *open_device(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_context *ctx;

	MUST(list && list[0] && (ctx = ibv_open_device(list[0])));
	ibv_free_device_list(list);
	return ctx;
}

#ifndef STATIC
// No device: ordinary calls succeed at every descriptor number.
static void ordinary(void)
{
	struct rlimit limit;
	struct stat st;
	int file = open("log", O_WRONLY | O_CREAT | O_TRUNC, 0600), rounds = 0;

	MUST(!getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max;
	MUST(!setrlimit(RLIMIT_NOFILE, &limit));
	ready();
	for (start_timer(0); ticks < TICKS || !rounds; rounds++) {
		for (int fd = 20; fd < limit.rlim_max; fd++)
			MUST(dup2(file, fd) == fd && write(fd, "x", 1) == 1 && !fstat(fd, &st) && !close(fd));
		for (int i = 0; i < 20; i++) {
			void *library = dlopen("libm.so.6", RTLD_NOW), *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
			MUST(library && !dlclose(library) && !munmap(page, 4096));
			MUST(!stat("log", &st) && !close(open("log", O_RDWR)));
		}
	}
	MUST(st.st_size == rounds * (limit.rlim_max - 20));
}
#endif

// No call that does not wait fails with EINTR.
static void interrupted(void)
{
	struct rdma_cm_id *id;
	struct ibv_pd *pd;

	rdma_destroy_event_channel(new_channel());
	ready();
	for (start_timer(0); ticks < TICKS;) {
		struct ibv_context *ctx = open_device();
		struct rdma_event_channel *ch = new_channel();
		for (int i = 0; i < 5; i++) {
			MUST((pd = ibv_alloc_pd(ctx)) && !ibv_dealloc_pd(pd));
			MUST(!rdma_create_id(ch, &id, NULL, RDMA_PS_TCP) && !rdma_destroy_id(id));
		}
		rdma_destroy_event_channel(ch);
		MUST(!ibv_close_device(ctx));
	}
}

static void *await_event(void *ch) { return expect(ch, RDMA_CM_EVENT_ADDR_RESOLVED); }

static void *resolve_later(void *ch)
{
	while (ticks < 10)
		usleep(1000);
	return resolving(ch);
}

static void set_flag(void *flag) { *(int *)flag = 1; }

static int cleaned;

static void *await_cancellation(void *ch)
{
	pthread_cleanup_push(set_flag, &cleaned);
	await_event(ch);
	pthread_cleanup_pop(0);
	return NULL;
}

// A thread that waits for an event wakes for one, for a signal and for its cancellation.
static void waiting(void)
{
	struct rdma_event_channel *ch = new_channel();
	struct rdma_cm_event *e;
	pthread_t threads[8];
	sigset_t alarm;
	void *result;

	for (int i = 0; i < 8; i++)
		MUST(!pthread_create(&threads[i], NULL, await_event, ch));
	for (int i = 0; i < 8; i++)
		resolving(ch);
	for (int i = 0; i < 8; i++)
		MUST(!pthread_join(threads[i], NULL));
	MUST(!readable(ch->fd, 0));

	MUST(!pthread_create(threads, NULL, await_cancellation, ch));
	usleep(100000);
	MUST(!pthread_cancel(threads[0]) && !pthread_join(threads[0], &result) && result == PTHREAD_CANCELED && cleaned);

	sigemptyset(&alarm), sigaddset(&alarm, SIGALRM);
	pthread_sigmask(SIG_BLOCK, &alarm, NULL);
	MUST(!pthread_create(threads, NULL, resolve_later, ch));
	pthread_sigmask(SIG_UNBLOCK, &alarm, NULL);
	start_timer(SA_RESTART);
	await_event(ch);
	start_timer(0);
	MUST(rdma_get_cm_event(ch, &e) == -1 && errno == EINTR);
	MUST(!sigprocmask(SIG_BLOCK, &alarm, NULL) && !fcntl(ch->fd, F_SETFL, O_NONBLOCK));
	MUST(rdma_get_cm_event(ch, &e) == -1 && errno == EAGAIN);
}

// Descriptors are the lowest that are free, and a copy is the same device.
static void numbers(void)
{
	struct stat st;

	rdma_destroy_event_channel(new_channel());
	int lowest = dup(0);
	close(lowest);
	struct rdma_event_channel *ch = new_channel();
	struct ibv_context *ctx = open_device();
	MUST(ch->fd == lowest && ctx->cmd_fd < 64);
	MUST((ch->fd = dup(ch->fd)) >= 0 && !close(lowest));
	resolving(ch);
	await_event(ch);
	MUST(!ibv_import_device(dup(ctx->cmd_fd)) && errno == EOPNOTSUPP);
	MUST(!fstat(0, &st));

	pid_t child = fork();
	if (!child) {
		struct rdma_event_channel *own = new_channel();
		MUST(own->fd < 64);
		resolving(own);
		await_event(own);
		execl("/proc/self/exe", "exec_descriptors", "edges", NULL);
	}
	int status;
	MUST(waitpid(child, &status, 0) == child && status == 0);
}

static void many(void)
{
	enum { N = 1000 };
	static struct rdma_event_channel *ch[N];

	for (int i = 0; i < N; i++)
		resolving(ch[i] = new_channel());
	for (int i = 0; i < N; i++) {
		MUST(!rdma_destroy_id(await_event(ch[i])) && !readable(ch[i]->fd, 0));
		rdma_destroy_event_channel(ch[i]);
	}
}

static int watch_edges(int fd)
{
	int epoll = epoll_create1(0);

	MUST(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){ EPOLLIN | EPOLLET }));
	return epoll;
}

static int edge(int epoll) { return epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, PATIENCE) == 1; }

// Each event of each kind gives an edge, although the earlier ones are unread.
static void edges(void)
{
	struct rdma_event_channel *ch = new_channel();
	struct rdma_cm_id *ids[3];
	int cm = watch_edges(ch->fd);

	for (int i = 0; i < 3; i++) {
		ids[i] = resolving(ch);
		MUST(edge(cm));
	}
	for (int i = 0; i < 3; i++)
		MUST(readable(ch->fd, 0) && !rdma_destroy_id(ids[i]));
	MUST(!readable(ch->fd, 0));

	struct ibv_context *ctx = open_device();
	struct ibv_pd *pd = ibv_alloc_pd(ctx);
	struct ibv_comp_channel *completions = ibv_create_comp_channel(ctx);
	struct ibv_cq *cq = ibv_create_cq(ctx, 8, NULL, completions, 0);
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 8, 1 } });
	struct ibv_qp *qps[6];
	int flushes = watch_edges(completions->fd), async = watch_edges(ctx->async_fd);
	for (int i = 0; i < 6; i++) {
		// In the error state a QP flushes its receive, or reports that it has left its SRQ.
		struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .srq = i % 2 ? srq : NULL, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_UD };
		struct ibv_qp_attr a = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
		struct ibv_recv_wr *bad;
		MUST((qps[i] = ibv_create_qp(pd, &init)) && !ibv_modify_qp(qps[i], &a, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY));
		MUST(init.srq || (!ibv_post_recv(qps[i], &(struct ibv_recv_wr){ 0 }, &bad) && !ibv_req_notify_cq(cq, 0)));
		a.qp_state = IBV_QPS_ERR;
		MUST(!ibv_modify_qp(qps[i], &a, IBV_QP_STATE) && edge(init.srq ? async : flushes));
	}
	for (int i = 0; i < 6; i++)
		MUST(!ibv_destroy_qp(qps[i]));
	MUST(!ibv_destroy_cq(cq) && !readable(ctx->async_fd, 0) && !readable(completions->fd, 0));
}

static struct rdma_cm_id *connecting(struct rdma_event_channel *ch)
{
	struct rdma_cm_id *id = resolving(ch);

	await_event(ch);
	MUST(!rdma_resolve_route(id, PATIENCE));
	expect(ch, RDMA_CM_EVENT_ROUTE_RESOLVED);
	MUST(!rdma_connect(id, &(struct rdma_conn_param){ .qp_num = 100 + rand() % 1000000 }));
	return id;
}

// A request stays in its channel when the client gives up, and its end is no event.
static void withdrawn(void)
{
	struct rdma_event_channel *server = new_channel(), *client = new_channel();
	struct rdma_cm_id *listener, *request;

	MUST(!rdma_create_id(server, &listener, NULL, RDMA_PS_TCP) && !rdma_bind_addr(listener, (void *)&addr) && !rdma_listen(listener, 8));
	MUST(!fcntl(server->fd, F_SETFL, O_NONBLOCK));
	for (int taken = 0; taken < 2; taken++) {
		addr.sin_port = rdma_get_src_port(listener);
		struct rdma_cm_id *id = connecting(client);
		MUST(readable(server->fd, PATIENCE));
		if (taken)
			request = expect(server, RDMA_CM_EVENT_CONNECT_REQUEST);
		MUST(!rdma_destroy_id(id));
		// The refusal of a later request shows that the client's reject has arrived.
		addr.sin_port = htons(9);
		connecting(client);
		expect(client, RDMA_CM_EVENT_REJECTED);
		if (!taken) {
			MUST(readable(server->fd, 0));
			request = expect(server, RDMA_CM_EVENT_CONNECT_REQUEST);
		}
		MUST(!readable(server->fd, 0));
		MUST(rdma_accept(request, &(struct rdma_conn_param){ .qp_num = 77 }) == -1 && errno == EINVAL);
		MUST(!rdma_destroy_id(request) && !readable(server->fd, 0));
	}
}

static void block(void)
{
	struct rdma_event_channel *ch = new_channel();

	ready();
	await_event(ch);
}

static void spin(void)
{
	struct ibv_cq *cq = ibv_create_cq(open_device(), 1, NULL, NULL, 0);

	ready();
	while (ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }) == 0)
		usleep(1000);
}

static void register_page(struct ibv_context *ctx)
{
	static char page[4096];
	struct ibv_pd *pd = ibv_alloc_pd(ctx);

	MUST(pd && ibv_reg_mr(pd, page, sizeof(page), 0));
}

// detach goes on in a child with the device that it has opened, as a daemon does.
static void detach(void)
{
	struct ibv_context *ctx = open_device();

	MUST(!daemon(1, 1));
	register_page(ctx);
	printf("ready %d\n", getpid());
	fflush(stdout);
	sleep(PATIENCE / 1000);
}

static void limit_files(void)
{
	struct ibv_context *ctx = open_device();

	MUST(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 1 << 30, 1 << 30 }));
	register_page(ctx);
}

static void linger(void)
{
	MUST(!ibv_close_device(open_device()));
	ready();
	while (access("go", F_OK))
		usleep(1000);
}

int main(int argc, char **argv)
{
#define CHECK(f) { #f, f }
	static const struct { const char *name; void (*run)(void); } checks[] = {
#ifndef STATIC
		CHECK(ordinary),
#endif
		CHECK(interrupted), CHECK(waiting), CHECK(numbers), CHECK(many), CHECK(edges), CHECK(withdrawn),
		CHECK(block), CHECK(spin), CHECK(linger), CHECK(detach), CHECK(limit_files),
	};

	MUST(inet_pton(AF_INET, getenv("ADDRESS") ?: "127.0.0.1", &addr.sin_addr));
	for (int i = 0; argc == 2 && i < sizeof(checks) / sizeof(*checks); i++)
		if (!strcmp(argv[1], checks[i].name)) {
			checks[i].run();
			printf("%s done\n", argv[1]);
			return 0;
		}
	return 2;
}
