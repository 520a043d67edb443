// exec_memory changes the memory under its registrations, and prints what a peer can
// still reach. Its first argument names the part to run.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(x) do { if (!(x)) { fprintf(stderr, "line %d: %s: %s\n", __LINE__, #x, strerror(errno)); exit(3); } } while (0)
#define RW (PROT_READ | PROT_WRITE)
#define ANON (MAP_PRIVATE | MAP_ANONYMOUS)
#define WRITES (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)
#define ODP IBV_ACCESS_ON_DEMAND

static struct ibv_context *ctx;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *own;
static char own_byte;
static size_t page;

static void open_device(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	MUST(list && list[0] && (ctx = ibv_open_device(list[0])));
	ibv_free_device_list(list);
	MUST((pd = ibv_alloc_pd(ctx)) && (cq = ibv_create_cq(ctx, 15, NULL, NULL, 0)));
	MUST(own = ibv_reg_mr(pd, &own_byte, 1, IBV_ACCESS_LOCAL_WRITE));
}

static struct ibv_qp *new_qp(void)
{
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .sq_sig_all = 1, .cap = { 1, 1, 1, 1 } };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);

	MUST(qp);
	return qp;
}

static void connect_qp(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_qp_attr a = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = WRITES | ODP, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp_num, .timeout = 18, .retry_cnt = 7, .max_rd_atomic = 1, .max_dest_rd_atomic = 1,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = 1, .hop_limit = 64 } },
	};

	MUST(!ibv_query_gid(ctx, 1, 1, &a.ah_attr.grh.dgid));
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	a.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	a.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
				    IBV_QP_MAX_QP_RD_ATOMIC));
}

// moved reports whether a new pair of QPs can move own_byte to or from addr.
static int moved(enum ibv_wr_opcode op, struct ibv_mr *mr, char *addr)
{
	struct ibv_qp *a = new_qp(), *b = new_qp();
	struct ibv_sge sge = { (uintptr_t)&own_byte, 1, own->lkey };
	struct ibv_send_wr wr = { .opcode = op, .sg_list = &sge, .num_sge = 1, .wr.rdma = { (uintptr_t)addr, mr->rkey } }, *bad;
	struct ibv_wc wc;

	connect_qp(a, b);
	connect_qp(b, a);
	MUST(!ibv_post_send(a, &wr, &bad));
	while (!ibv_poll_cq(cq, 1, &wc))
		usleep(100);
	MUST(!ibv_destroy_qp(a) && !ibv_destroy_qp(b));
	return wc.status == IBV_WC_SUCCESS;
}

// report prints a character for each of a region's three pages, and deregisters it:
// "." if the key reaches what the program has there, and "x" if it is refused.
static void report(const char *name, struct ibv_mr *mr, char *p)
{
	printf("%s ", name);
	for (char *at = p; at < p + 3 * page; at += page) {
		*at = 's';
		own_byte = 0;
		int read = moved(IBV_WR_RDMA_READ, mr, at), seen = own_byte == 's';
		own_byte = 'w';
		int written = moved(IBV_WR_RDMA_WRITE, mr, at), changed = *at == 'w';
		putchar("x???."[read + seen + written + changed]);
	}
	putchar('\n');
	MUST(!ibv_dereg_mr(mr));
}

static char *map(char *at, size_t pages, int flags, int fd)
{
	char *p = mmap(at, pages * page, RW, flags, fd, 0);

	MUST(p != MAP_FAILED && (!at || p == at));
	return p;
}

// refill maps new memory into a hole, as the next allocation would.
static void refill(char *at, size_t pages) { map(at, pages, ANON | MAP_FIXED_NOREPLACE, -1); }

static int new_file(size_t size)
{
	int fd = memfd_create("test", 0);

	MUST(fd >= 0 && !ftruncate(fd, size));
	return fd;
}

static struct ibv_mr *reg(char *p, int access)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, p, 3 * page, access);

	MUST(mr);
	return mr;
}

static char *attach(char *at, size_t pages, int flags)
{
	int id = shmget(IPC_PRIVATE, pages * page, 0600);
	char *p = shmat(id, at, flags);

	MUST(p != (char *)-1 && !shmctl(id, IPC_RMID, NULL));
	return p;
}

#define CASE(name, memory, change) do { char *p = memory; struct ibv_mr *mr = reg(p, WRITES); change; report(name, mr, p); } while (0)
#define PRIVATE map(NULL, 3, ANON, -1)
#define SHARED map(NULL, 3, MAP_SHARED, file)

// unmapping has the cases that UCX 1.13 and valgrind can run too.
static void unmapping(void)
{
	int file = new_file(3 * page);

	CASE("munmap", PRIVATE, MUST(!munmap(p + page, page)); refill(p + page, 1));
	CASE("failed munmap", PRIVATE, MUST(munmap(p + 1, page) && errno == EINVAL));
	CASE("syscall", PRIVATE, MUST(!syscall(SYS_munmap, p, page)); refill(p, 1));
	CASE("MAP_FIXED", PRIVATE, map(p + page, 2, ANON | MAP_FIXED, -1));
	CASE("MAP_FIXED of the same pages", SHARED, map(p, 3, MAP_SHARED | MAP_FIXED, file));
	CASE("mremap moves", map(NULL, 4, ANON, -1), MUST(mremap(p, page, 9 * page, MREMAP_MAYMOVE) != MAP_FAILED); refill(p, 1));
	CASE("mremap shrinks", PRIVATE, MUST(mremap(p, 3 * page, page, 0) == p); refill(p + page, 2));
	CASE("mremap grows", map(NULL, 4, ANON, -1),
	     MUST(!munmap(p + 3 * page, page) && mremap(p, 3 * page, 4 * page, MREMAP_MAYMOVE) == p));
	CASE("shmdt", attach(NULL, 3, 0), MUST(!shmdt(p)); refill(p, 3));
	CASE("SHM_REMAP", PRIVATE, attach(p + page, 1, SHM_REMAP));
	CASE("MADV_DONTNEED", PRIVATE, MUST(!madvise(p, page, MADV_DONTNEED)));
	CASE("MADV_DONTNEED of shared pages", SHARED, MUST(!madvise(p, page, MADV_DONTNEED)));
	CASE("MADV_REMOVE", SHARED, MUST(!madvise(p, page, MADV_REMOVE)));
}

// heap moves the break, through free and by itself.
static void heap(void)
{
	const size_t size = 16 << 20;

	MUST(mallopt(M_MMAP_THRESHOLD, 2 * size) && mallopt(M_TRIM_THRESHOLD, size / 2));
	char *volatile room = malloc(size / 8), *volatile block = malloc(size);
	free(room); // for the MR, which would hold up the heap's end
	CASE("free trims the heap", block + size / 2 - (uintptr_t)block % page, free(block); MUST((char *)sbrk(0) < p); block = malloc(size));

	char *start = sbrk(4 * page), *first = start + page - (uintptr_t)start % page, *end = sbrk(0);
	CASE("brk", first, MUST(!brk(p + page + 1) && !brk(end)));
	CASE("heap grows", first, MUST(sbrk(page) == end));
}

static void changes(void)
{
	int file = new_file(3 * page), status;
	char *const args[] = { "true", NULL }, *volatile block = malloc(64 << 20);
	char *inside = block + page - (uintptr_t)block % page, *elsewhere = PRIVATE;
	pid_t child;

	unmapping();
	CASE("free", inside, free(block); refill(p, 3));
	heap();
	CASE("mremap replaces", PRIVATE, MUST(mremap(elsewhere, page, page, MREMAP_MAYMOVE | MREMAP_FIXED, p + page) == p + page));
	CASE("remap_file_pages", SHARED, MUST(!remap_file_pages(p, page, 0, 2, 0)));
	CASE("failed execve", PRIVATE, MUST(execv("/", args) && syscall(SYS_execveat, AT_FDCWD, "/", args, environ, 0)));
	CASE("posix_spawn", PRIVATE, MUST(!posix_spawnp(&child, args[0], NULL, NULL, args, environ) && wait(&status) == child && !status));
	CASE("child unmaps", PRIVATE, if (!(child = fork())) _exit(munmap(p, page)); MUST(wait(&status) == child && !status));

	char *p = PRIVATE;
	struct ibv_mr *mr = reg(p, WRITES | ODP);
	map(p, 3, ANON | MAP_FIXED, -1);
	report("on demand", mr, p);
	MUST(mr = ibv_reg_mr(pd, NULL, SIZE_MAX, WRITES | ODP));
	report("implicit", mr, PRIVATE);

	if (!fork()) { // which has the hooks already
		open_device();
		CASE("in a child", PRIVATE, MUST(!munmap(p, page)); refill(p, 1));
		exit(0);
	}
	MUST(wait(&status) > 0 && !status);
}

static volatile int ucx_events;

static void count_ucx_event(int type, void *event, void *arg) { ucx_events++; }

static void start_ucx(void)
{
	const int unmapped = 1 << 17;
	void *library = dlopen("libucs.so.0", RTLD_NOW | RTLD_GLOBAL);
	int (*set_handler)(int, int, void (*)(int, void *, void *), void *) = dlsym(library, "ucm_set_event_handler");

	MUST(library && set_handler && !set_handler(unmapped, 0, count_ucx_event, NULL));
}

static int own_munmap(void *addr, size_t length) { return syscall(SYS_munmap, addr, length); }

static long own_mmap(void *addr, size_t length, int prot, int flags, int fd, off_t offset)
{
	return syscall(SYS_mmap, addr, length, prot, flags, fd, offset);
}

// A jump to the address that is stored at JUMP_TARGET.
#ifdef __aarch64__
static const char jump[16] = "\x51\x00\x00\x58\x20\x02\x1f\xd6"; // ldr x17, target; br x17
#define JUMP_TARGET 8
#else
static const char jump[13] = "\x49\xbb        \x41\xff\xe3"; // mov r11, target; jmp r11
#define JUMP_TARGET 2
#endif

// unhooked does what Open MPI and libfabric do: they overwrite functions, and may restore them when they finish.
static void unhooked(void)
{
	char *entries[] = { (char *)munmap, (char *)mmap }, originals[2][sizeof jump];
	void *replacements[] = { own_munmap, own_mmap };

	for (int i = 0; i < 2; i++) {
		MUST(!mprotect(entries[i] - (uintptr_t)entries[i] % page, 2 * page, RW | PROT_EXEC));
		memcpy(originals[i], entries[i], sizeof jump);
		memcpy(entries[i], jump, sizeof jump);
		memcpy(entries[i] + JUMP_TARGET, &replacements[i], 8);
		__builtin___clear_cache(entries[i], entries[i] + sizeof jump);
	}
	open_device();
	unmapping();
	for (int i = 0; i < 2; i++) {
		memcpy(entries[i], originals[i], sizeof jump);
		__builtin___clear_cache(entries[i], entries[i] + sizeof jump);
	}
	unmapping();
}

// rings prints how many mappings 200 QPs add.
static void rings(void)
{
	int lines[2] = { 0 };

	for (int i = 0; i < 2; i++) {
		FILE *maps = fopen("/proc/self/maps", "r");
		for (int c; (c = getc(maps)) != EOF;)
			lines[i] += c == '\n';
		for (int n = 0; n < 200; n++)
			new_qp();
	}
	printf("%s than 20 mappings\n", lines[1] - lines[0] < 20 ? "fewer" : "no fewer");
}

static atomic_int stop, unmaps;

static void ignore(int sig) {}

static void *churn(void *arg)
{
	for (; !stop; unmaps++)
		MUST(!munmap(PRIVATE, 3 * page) && syscall(SYS_getpid) == getpid());
	return NULL;
}

// busy has threads unmap memory while they are hooked, under signals that do not restart calls.
static void busy(void)
{
	struct itimerval often = { { 0, 200 }, { 0, 200 } };
	pthread_t threads[2];
	sigset_t alarm;

	for (int i = 0; i < 2; i++)
		MUST(!pthread_create(&threads[i], NULL, churn, NULL));
	sigemptyset(&alarm);
	sigaddset(&alarm, SIGALRM);
	MUST(!pthread_sigmask(SIG_BLOCK, &alarm, NULL) && !sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL));
	MUST(!setitimer(ITIMER_REAL, &often, NULL));
	open_device();
	for (int until = unmaps + 3000; unmaps < until;)
		usleep(1000);
	stop = 1;
	for (int i = 0; i < 2; i++)
		MUST(!pthread_join(threads[i], NULL));

	int refused = 0;
	for (int i = 0; i < 100; i++) {
		char *p = PRIVATE;
		struct ibv_mr *mr = reg(p, WRITES);

		MUST(!pthread_sigmask(SIG_UNBLOCK, &alarm, NULL));
		map(p, 1, ANON | MAP_FIXED, -1);
		MUST(mremap(p + page, 2 * page, 2 * page, MREMAP_MAYMOVE) == p + page && !pthread_sigmask(SIG_BLOCK, &alarm, NULL));
		refused += !moved(IBV_WR_RDMA_WRITE, mr, p);
		MUST(moved(IBV_WR_RDMA_WRITE, mr, p + page) && !ibv_dereg_mr(mr));
	}
	printf("%d of 100 refused\n", refused);
}

static void *discard(void *p)
{
	for (; !stop; unmaps++)
		MUST(!madvise(p, 3 * page, MADV_DONTNEED));
	return NULL;
}

// harmless writes to shared pages, and arms its CQ, while a thread makes calls that leave those in place.
static void harmless(void)
{
	char *p = map(NULL, 3, MAP_SHARED, new_file(3 * page));
	struct ibv_qp *qp = new_qp();
	struct ibv_mr *mr = reg(p, WRITES);
	struct ibv_sge sge = { (uintptr_t)p + page, 1, mr->lkey };
	struct ibv_send_wr wr = { .opcode = IBV_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1, .wr.rdma = { (uintptr_t)p, mr->rkey } }, *bad;
	struct ibv_wc wc = { 0 };
	pthread_t thread;

	connect_qp(qp, qp);
	MUST(!pthread_create(&thread, NULL, discard, p));
	for (int i = 0; (i < 300 || unmaps < 300) && wc.status == IBV_WC_SUCCESS; i++) {
		MUST(!ibv_post_send(qp, &wr, &bad));
		do
			MUST(!ibv_req_notify_cq(cq, 1));
		while (!ibv_poll_cq(cq, 1, &wc));
	}
	puts(ibv_wc_status_str(wc.status));
}

static void *outlive(void *main_thread)
{
	MUST(!pthread_join((pthread_t)main_thread, NULL));
	CASE("without the main thread", PRIVATE, MUST(!munmap(p, page)); refill(p, 1));
	exit(0);
}

// forking reads a registered page in a child, which MADV_DONTFORK would keep from it.
static void forking(void)
{
	char *p = PRIVATE;
	struct ibv_mr *mr = reg(p, WRITES);
	int status;

	*p = 'p';
	if (!fork())
		_exit(*p != 'p');
	MUST(wait(&status) > 0);
	printf("the child's status is %d\n", status);
	report("after fork", mr, p);
}

// orphaned kills its supervisor and dies with it. Its child, which has the hooks, lives on.
static void orphaned(void)
{
	char *p = PRIVATE;
	pid_t parent = getpid();

	if (fork()) {
		MUST(!kill(getppid(), SIGKILL));
		pause();
	}
	while (getppid() == parent)
		usleep(1000);
	map(p, 1, ANON | MAP_FIXED, -1);
	MUST(mremap(p + page, 2 * page, page, 0) == p + page && !munmap(p, 2 * page));
	puts("unmapped without a supervisor");
}

static const char *outcome(int error) { return error ? strerrorname_np(error) : "ok"; }

static void try(const char *name, void *addr, size_t length, int access)
{
	struct ibv_mr *mr = ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);

	printf("%s: %s\n", name, outcome(mr ? ibv_dereg_mr(mr) : errno));
}

static void advise(const char *name, struct ibv_mr *mr, int advice, int flags, char *addr, size_t length)
{
	struct ibv_sge sge = { (uintptr_t)addr, length, mr->lkey };

	printf("advice %d, flags %d, %s: %s\n", advice, flags, name, outcome(ibv_advise_mr(pd, advice, flags, &sge, 1)));
}

// rules prints only what is the same on Linux 7.3.
static void rules(void)
{
	// Its pages are writable, read-only, write-only, inaccessible, a file's, past that file's end, and unmapped.
	char *p = map(NULL, 8, ANON, -1);
	struct ibv_device_attr_ex attr;

	MUST(!mprotect(p + page, page, PROT_READ) && !mprotect(p + 2 * page, page, PROT_WRITE) && !mprotect(p + 3 * page, page, PROT_NONE));
	map(p + 4 * page, 2, MAP_SHARED | MAP_FIXED, new_file(1));
	MUST(!munmap(p + 6 * page, page));
	const int accesses[] = { 0, WRITES, IBV_ACCESS_MW_BIND, WRITES | ODP };
	for (int a = 0; a < 4; a++) {
		printf("access %#x\n", accesses[a]);
		for (int i = 0; i < 7; i++) {
			printf("page %d\n", i);
			try("whole", p + i * page, page, accesses[a]);
			try("and a byte", p + i * page, page + 1, accesses[a]);
			try("empty", p + i * page, 0, accesses[a]);
			try("empty inside", p + i * page + 16, 0, accesses[a]);
		}
		try("wrapping", p, -page, accesses[a]);
	}
	try("enormous", p, 1UL << 46, 0);
	try("everything", NULL, SIZE_MAX, 0);
	for (int bit = 0; bit < 20; bit++) {
		printf("flag %d\n", bit);
		try("mapped", p, page, 1 << bit);
		try("unmapped", p + 6 * page, page, 1 << bit);
	}

	struct ibv_mr *pinned = ibv_reg_mr(pd, p, page, WRITES), *paged = ibv_reg_mr(pd, p, 7 * page, WRITES | ODP);
	struct ibv_mr *read_only = ibv_reg_mr(pd, p, page, ODP);
	MUST(pinned && paged && read_only);
	for (int advice = 0; advice < 4; advice++) {
		for (int flags = 0; flags < 3; flags++) {
			advise("pinned", pinned, advice, flags, p, page);
			advise("read-only key", read_only, advice, flags, p, page);
			advise("writable", paged, advice, flags, p, page);
			advise("read-only", paged, advice, flags, p, page + 1);
			advise("past the file", paged, advice, flags, p + 5 * page, page);
			advise("unmapped", paged, advice, flags, p + 6 * page, page);
			advise("outside", paged, advice, flags, p + 7 * page, page);
		}
	}
	MUST(!mprotect(p, page, PROT_NONE));
	own_byte = 'w';
	printf("protected, pinned: %d\n", moved(IBV_WR_RDMA_WRITE, pinned, p));
	printf("protected, on demand: %d\n", moved(IBV_WR_RDMA_WRITE, paged, p));
	MUST(!mprotect(p, page, RW));
	printf("the page holds %c\n", *p);

	MUST(!ibv_query_device_ex(ctx, NULL, &attr));
	printf("on demand %#lx, RC %#x, UC %#x, UD %#x; FLUSH and ATOMIC WRITE %#lx\n",
	       attr.odp_caps.general_caps & ~IBV_ODP_SUPPORT_IMPLICIT, attr.odp_caps.per_transport_caps.rc_odp_caps,
	       attr.odp_caps.per_transport_caps.uc_odp_caps, attr.odp_caps.per_transport_caps.ud_odp_caps, attr.device_cap_flags_ex >> 38);
}

static double now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

// cost prints the median microseconds of four calls, beside that many QPs and as many MRs.
static void cost(int count)
{
	enum { ROUNDS = 401 };
	static double times[4][ROUNDS];
	char *old = map(NULL, count + 3, ANON, -1); // which /proc/PID/maps lists after all the rings
	struct ibv_qp **qps = calloc(count, sizeof(*qps));

	for (int i = 0; i < count; i++) {
		qps[i] = new_qp();
		reg(old + i * page, WRITES);
	}
	for (int i = 0; i < ROUNDS; i++) {
		double t[5] = { now() };
		struct ibv_mr *mr = reg(old, WRITES);
		t[1] = now();
		MUST(!ibv_dereg_mr(mr));
		t[2] = now();
		MUST(!ibv_destroy_qp(qps[i % count]));
		t[3] = now();
		qps[i % count] = new_qp();
		t[4] = now();
		for (int call = 0; call < 4; call++)
			times[call][i] = t[call + 1] - t[call];
	}
	for (int call = 0; call < 4; call++) {
		qsort(times[call], ROUNDS, sizeof(double), ascending);
		printf("%.1f ", times[call][ROUNDS / 2]);
	}
}

int main(int argc, char **argv)
{
	const char *part = argv[1];
	pthread_t thread;

	page = sysconf(_SC_PAGESIZE);
	setvbuf(stdout, NULL, _IOLBF, 0);
	if (!strcmp(part, "busy"))
		return busy(), 0;
	if (!strcmp(part, "unhooked"))
		return unhooked(), 0;
	if (!strcmp(part, "ucx-first"))
		start_ucx();
	if (!strcmp(part, "fork-init"))
		MUST(!ibv_fork_init());
	open_device();
	if (!strcmp(part, "ucx-later"))
		start_ucx();
	if (!strncmp(part, "ucx", 3)) {
		unmapping();
		ucx_events = 0;
		MUST(!munmap(PRIVATE, page) && ucx_events > 0);
	} else if (!strcmp(part, "unmapping")) {
		unmapping();
	} else if (!strcmp(part, "changes")) {
		changes();
	} else if (!strncmp(part, "fork", 4)) {
		forking();
	} else if (!strcmp(part, "outlive")) {
		MUST(!pthread_create(&thread, NULL, outlive, (void *)pthread_self()));
		pthread_exit(NULL);
	} else if (!strcmp(part, "orphaned")) {
		orphaned();
	} else if (!strcmp(part, "harmless")) {
		harmless();
	} else if (!strcmp(part, "rings")) {
		rings();
	} else if (!strcmp(part, "rules")) {
		rules();
	} else {
		MUST(!strcmp(part, "cost") && argc == 3);
		cost(atoi(argv[2]));
	}
	return 0;
}
