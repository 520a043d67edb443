// Seeded calls of libibverbs, valid and invalid. See differential.h.
#include "differential.h"
#include <sys/mman.h>

enum { page = 4096, buffer_size = 4 * page, qkey = 0x1234, empty_slot = 9, unknown_handle = 5000 };
enum { remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };
enum { all_access = remote | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND };

static struct ibv_context *context;
static struct ibv_device_attr limits;
static struct ibv_pd *pd;
static struct ibv_ah_attr own_path = {.is_global = 1, .port_num = 1, .grh.hop_limit = 64};

static const char *const type_names[] = {"0", "1", "RC", "UC", "UD", "5", "6", "7", "RAW_PACKET"};
static const char *const state_names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR", "UNKNOWN"};

static const char *made(const void *object) { return error_name(object ? 0 : errno); }

static union ibv_gid gid_of(const char *text)
{
	union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};
	need(inet_pton(AF_INET, text, gid.raw + 12) || inet_pton(AF_INET6, text, gid.raw));
	return gid;
}

static void start(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	need(list && list[0] && (context = ibv_open_device(list[0])) && (pd = ibv_alloc_pd(context)));
	need(ibv_query_device(context, &limits) == 0 && fcntl(context->async_fd, F_SETFL, O_NONBLOCK) == 0);
	own_path.grh.dgid = gid_of(own_ipv4);
	for (union ibv_gid gid = {}; memcmp(&gid, &own_path.grh.dgid, sizeof gid);)
		need(++own_path.grh.sgid_index < empty_slot && ibv_query_gid(context, 1, own_path.grh.sgid_index, &gid) == 0);
}

static void *map(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	need(memory != MAP_FAILED);
	return memory;
}

static void queries(void)
{
	struct ibv_port_attr attr;
	start();
	need(ibv_query_port(context, 1, &attr) == 0);
	printf("query_port -> ok state=%d phys_state=%d mtu=%d/%d layer=%d message=%#x pkeys=%d gids=%d\n", attr.state, attr.phys_state,
		attr.active_mtu, attr.max_mtu, attr.link_layer, attr.max_msg_sz, attr.pkey_tbl_len, attr.gid_tbl_len);
	for (int port = 0; port < 3; port++) {
		printf("query_port %d -> %s\n", port, outcome(ibv_query_port(context, port, &(struct ibv_port_attr){})));
		for (int i = 0; i < 4; i++) {
			int index = (int[]){0, empty_slot, attr.gid_tbl_len - 1, attr.gid_tbl_len}[i];
			const char *slot = (const char *[]){"first", "empty", "last", "beyond"}[i];
			struct ibv_gid_entry entry = {};
			__be16 pkey = 0;
			printf("query_gid %d %s -> %s", port, slot, ibv_query_gid(context, port, index, &entry.gid) ? "failed" : "ok");
			printf(" first_byte=%#x\n", entry.gid.raw[0]);
			printf("query_gid_ex %d %s -> %s", port, slot, outcome(ibv_query_gid_ex(context, port, index, &entry, 0)));
			printf(" type=%d\n", entry.ndev_ifindex ? entry.gid_type : 0);
			printf("query_pkey %d %d -> %s", port, i, outcome(ibv_query_pkey(context, port, i, &pkey)));
			printf(" pkey=%#x\n", pkey);
		}
	}
	for (int room = 0; room <= 16; room = room * 4 ?: 1) {
		struct ibv_gid_entry table[16];
		ssize_t n = ibv_query_gid_table(context, table, room, 0);
		printf("query_gid_table %d -> %s entries=%zd\n", room, error_name(n < 0 ? n : 0), n < 0 ? 0 : n);
	}
}

// Paths.

enum path_fault { good_path, not_global, port_0, port_2, empty_gid, last_gid, other_family, no_route, zero_gid, group_gid, long_flow_label,
	absent_neighbour };

static const char *const path_names[] = {"good", "not_global", "port_0", "port_2", "empty_gid", "last_gid", "other_family", "no_route",
	"zero_gid", "group_gid", "long_flow_label", "absent_neighbour"};

static struct ibv_ah_attr path_with(enum path_fault fault)
{
	const char *gids[] = {[other_family] = own_ipv6, "198.51.100.1", "::", "239.1.2.3", [absent_neighbour] = "192.0.2.99"};
	struct ibv_ah_attr a = own_path;
	printf(" path=%s", path_names[fault]);
	a.is_global = fault != not_global;
	a.port_num = fault == port_0 ? 0 : fault == port_2 ? 2 : 1;
	a.grh.flow_label = fault == long_flow_label ? 1 << 20 | 5 : 5;
	if (fault == empty_gid || fault == last_gid)
		a.grh.sgid_index = fault == last_gid ? 255 : empty_slot;
	if (gids[fault])
		a.grh.dgid = gid_of(gids[fault]);
	return a;
}

// paths tries each fault on an address handle.
static void paths(void)
{
	start();
	for (size_t fault = 0; fault < COUNT(path_names); fault++) {
		printf("create_ah");
		struct ibv_ah_attr a = path_with(fault);
		printf(" -> %s\n", made(ibv_create_ah(pd, &a)));
	}
}

// Objects.

static struct ibv_cq *cq;
static struct ibv_srq *srq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct ibv_mw *mw;
static struct ibv_ah *ah;
static struct ibv_comp_channel *channel;
static uint8_t *memory;

// forged is the one handle that is wrong for the length of a call.
static uint32_t *forged, genuine;

// sometimes_forge replaces a handle by one that names nothing, or an object of another kind.
static void sometimes_forge(uint32_t *handle, const char *what)
{
	if (forged || !one_in(8))
		return;
	bool unknown = one_in(2) || handle == &pd->handle;
	printf(" %s=%s", what, unknown ? "unknown" : "wrong_kind");
	forged = handle, genuine = *handle;
	*handle = unknown ? unknown_handle : pd->handle;
}

// size returns a small size or, at times, one more than the device's limit.
static int size(const char *name, int limit)
{
	int n = mostly(8, any_of(1, 2, 3, 4, 7, 16), 0, -1);
	printf(n < 0 ? " %s=too_many" : " %s=%d", name, n);
	return n < 0 ? limit + 1 : n;
}

#define destroy(object, call) \
	do { \
		printf(#call); \
		sometimes_forge(&object->handle, "handle"); \
		errno = 0; \
		int result = ibv_##call(object); \
		printf(" -> %s errno=%s\n", outcome(result), error_name(errno)); \
		if (result == 0) \
			object = NULL, forged = NULL; \
	} while (0)

static void use_channel(void)
{
	if (!channel) {
		printf("create_comp_channel -> %s\n", made(channel = ibv_create_comp_channel(context)));
		return;
	}
	int result = ibv_destroy_comp_channel(channel);
	printf("destroy_comp_channel -> %s\n", outcome(result));
	channel = result ? channel : NULL;
}

static void use_cq(void)
{
	if (!cq) {
		int vector = mostly(8, 0, -1, 1 << 20);
		printf("create_cq vector=%d", vector);
		cq = ibv_create_cq(context, size("cqe", limits.max_cqe), NULL, channel, vector);
		printf(" -> %s", made(cq));
		printf(" cqe=%d\n", cq ? cq->cqe : 0);
	} else if (one_in(2)) {
		printf("resize_cq");
		int entries = size("cqe", limits.max_cqe);
		if (entries)
			sometimes_forge(&cq->handle, "handle");
		printf(" -> %s", outcome(ibv_resize_cq(cq, entries)));
		printf(" cqe=%d\n", cq->cqe);
	} else if (one_in(2)) {
		printf("req_notify_cq");
		sometimes_forge(&cq->handle, "handle");
		printf(" -> %s\n", outcome(ibv_req_notify_cq(cq, 0)));
	} else {
		destroy(cq, destroy_cq);
	}
}

static void use_srq(void)
{
	struct ibv_srq_init_attr init = {};
	struct ibv_srq_attr *a = &init.attr;
	int mask = below(4);
	if (srq && one_in(3)) {
		destroy(srq, destroy_srq);
		return;
	}
	printf(srq ? "modify_srq mask=%d" : "create_srq", mask);
	a->max_wr = size("wr", limits.max_srq_wr), a->max_sge = srq ? 0 : size("sge", limits.max_srq_sge);
	a->srq_limit = srq || one_in(12) ? size("limit", limits.max_srq_wr) : 0;
	sometimes_forge(srq ? &srq->handle : &pd->handle, srq ? "handle" : "pd");
	printf(" -> %s", srq ? outcome(ibv_modify_srq(srq, a, mask)) : made(srq = ibv_create_srq(pd, &init)));
	if (srq && a->max_wr < 99)
		printf(" wr=%u sge=%u", a->max_wr, a->max_sge);
	puts("");
	if (srq) {
		*a = (struct ibv_srq_attr){};
		printf("query_srq -> %s", outcome(ibv_query_srq(srq, a)));
		printf(" wr=%u sge=%u limit=%u\n", a->max_wr, a->max_sge, a->srq_limit);
	}
}

static void print_capacities(const struct ibv_qp_cap *c)
{
	printf(" send_wr=%u send_sge=%u inline=%u", c->max_send_wr, c->max_send_sge, c->max_inline_data);
	printf(" recv_wr=%u recv_sge=%u", c->max_recv_wr, c->max_recv_sge);
}

static void create_qp(void)
{
	struct ibv_qp_init_attr a = {.send_cq = cq, .recv_cq = cq, .srq = one_in(2) ? srq : NULL};
	a.qp_type = mostly(8, any_of(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_UD), 0, 1, 5, IBV_QPT_RAW_PACKET);
	a.cap.max_inline_data = mostly(3, 0, 1, 100, 512, 513);
	printf("create_qp %s srq=%d inline=%u", type_names[a.qp_type], a.srq != NULL, a.cap.max_inline_data);
	a.cap.max_send_wr = size("send_wr", limits.max_qp_wr), a.cap.max_send_sge = size("send_sge", limits.max_sge);
	a.cap.max_recv_wr = size("recv_wr", limits.max_qp_wr), a.cap.max_recv_sge = size("recv_sge", limits.max_sge);
	sometimes_forge(&cq->handle, "cq");
	sometimes_forge(a.srq ? &srq->handle : &pd->handle, a.srq ? "srq" : "pd");
	printf(" -> %s", made(qp = ibv_create_qp(pd, &a)));
	if (qp && a.cap.max_recv_wr < 99)
		print_capacities(&a.cap);
	puts("");
}

static void use_qp(void)
{
	const char *group = (const char *[]){"239.1.2.3", "239.1.2.3", "ff0e::1234", "192.0.2.99"}[below(4)];
	union ibv_gid gid = gid_of(group);
	bool attach = one_in(2);
	if (!qp) {
		cq ? create_qp() : use_cq();
	} else if (one_in(2)) {
		destroy(qp, destroy_qp);
	} else if (one_in(3)) {
		struct ibv_qp_attr a = {};
		printf("query_qp");
		sometimes_forge(&qp->handle, "handle");
		printf(" -> %s", outcome(ibv_query_qp(qp, &a, IBV_QP_CAP, &(struct ibv_qp_init_attr){})));
		print_capacities(&a.cap);
		puts("");
	} else {
		printf("%s_mcast %s %s", attach ? "attach" : "detach", type_names[qp->qp_type], group);
		sometimes_forge(&qp->handle, "handle");
		printf(" -> %s\n", outcome(attach ? ibv_attach_mcast(qp, &gid, 0) : ibv_detach_mcast(qp, &gid, 0)));
	}
}

// use_mr registers among pages that are writable, read-only, inaccessible and not mapped, in that order.
static void use_mr(void)
{
	if (mr) {
		destroy(mr, dereg_mr);
		return;
	}
	long offset = mostly(2, 0, 16, page, 2 * page, 3 * page), length = mostly(2, 64, 0, page, page + 1, -1);
	long shift = mostly(6, 0, page, 1);
	int access = mostly(2, IBV_ACCESS_LOCAL_WRITE, 0, all_access, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_ATOMIC,
		IBV_ACCESS_MW_BIND, IBV_ACCESS_ZERO_BASED, IBV_ACCESS_HUGETLB, IBV_ACCESS_RELAXED_ORDERING, 1 << 15);
	printf("reg_mr offset=%ld length=%ld shift=%ld access=%#x", offset, length, shift, access);
	if (access == IBV_ACCESS_LOCAL_WRITE)
		sometimes_forge(&pd->handle, "pd");
	printf(" -> %s\n", made(mr = ibv_reg_mr_iova2(pd, memory + offset, length, (uintptr_t)memory + offset + shift, access)));
}

static void use_mw(void)
{
	int type = mostly(4, 1 + below(2), 0, 3);
	if (mw) {
		destroy(mw, dealloc_mw);
		return;
	}
	printf("alloc_mw type=%d", type);
	sometimes_forge(&pd->handle, "pd");
	printf(" -> %s\n", made(mw = ibv_alloc_mw(pd, type)));
}

static void use_ah(void)
{
	if (ah) {
		destroy(ah, destroy_ah);
		return;
	}
	printf("create_ah");
	sometimes_forge(&pd->handle, "pd");
	printf(" -> %s\n", made(ah = ibv_create_ah(pd, &own_path)));
}

static void use_pd(void)
{
	destroy(pd, dealloc_pd);
	need(pd = pd ?: ibv_alloc_pd(context));
}

// objects makes, changes and destroys one object of each kind, in any order.
static void objects(void)
{
	static void (*const calls[])(void) = {use_channel, use_cq, use_cq, use_srq, use_srq, use_qp, use_qp, use_qp, use_mr, use_mr, use_mw, use_ah, use_pd};
	start();
	memory = map(5 * page);
	need(mprotect(memory + page, page, PROT_READ) == 0 && mprotect(memory + 2 * page, page, PROT_NONE) == 0);
	for (int n = 0; n < 60; n++) {
		void (*call)(void) = calls[below(COUNT(calls))];
		if (call == use_mr) // only for the call, or a ring would be mapped there
			need(munmap(memory + 3 * page, page) == 0);
		call();
		if (call == use_mr)
			need(mmap(memory + 3 * page, page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
		if (forged)
			*forged = genuine, forged = NULL;
	}
}

// States.

static struct ibv_qp *new_qp(enum ibv_qp_type type, struct ibv_srq *shared)
{
	struct ibv_qp_init_attr a = {.srq = shared, .qp_type = type, .cap = {15, 15, 4, 2, 64}};
	need((a.send_cq = ibv_create_cq(context, 63, NULL, NULL, 0)) && (a.recv_cq = ibv_create_cq(context, 63, NULL, channel, 0)));
	struct ibv_qp *q = ibv_create_qp(pd, &a);
	need(q);
	return q;
}

static enum ibv_qp_state state_of(struct ibv_qp *q)
{
	struct ibv_qp_attr a;
	need(ibv_query_qp(q, &a, IBV_QP_STATE, &(struct ibv_qp_init_attr){}) == 0);
	return a.qp_state;
}

// required returns the attributes of the usual move to a state.
static int required(enum ibv_qp_type type, enum ibv_qp_state to)
{
	bool reliable = type == IBV_QPT_RC, datagram = type == IBV_QPT_UD;
	int mask = IBV_QP_STATE;
	if (to == IBV_QPS_INIT)
		mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	if (to == IBV_QPS_RTR && !datagram)
		mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	if (to == IBV_QPS_RTR && reliable)
		mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	if (to == IBV_QPS_RTS)
		mask |= IBV_QP_SQ_PSN | (reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0);
	return mask;
}

static struct ibv_qp_attr good_attributes(uint32_t peer)
{
	return (struct ibv_qp_attr){.path_mtu = IBV_MTU_1024, .qkey = qkey, .rq_psn = 0xfffffe, .sq_psn = 0xfffffe, .dest_qp_num = peer,
		.qp_access_flags = remote, .ah_attr = own_path, .alt_ah_attr = own_path, .max_rd_atomic = 4, .max_dest_rd_atomic = 4,
		.min_rnr_timer = 1, .port_num = 1, .alt_port_num = 1, .timeout = 20, .retry_cnt = 6, .rnr_retry = 1};
}

// spoil gives one of the attributes in mask an odd value.
static void spoil(struct ibv_qp_attr *a, int mask)
{
#define FIELD(bit, field, ...) \
	case bit: \
		a->field = any_of(__VA_ARGS__); \
		printf(" " #field "=%u", (unsigned)a->field); \
		return
	for (int tries = 0; tries < 40; tries++) {
		switch (mask & 1 << below(21)) {
			FIELD(IBV_QP_CUR_STATE, cur_qp_state, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, 7);
			FIELD(IBV_QP_ACCESS_FLAGS, qp_access_flags, 0, all_access, 1 << 6, 1 << 15, IBV_ACCESS_RELAXED_ORDERING);
			FIELD(IBV_QP_PKEY_INDEX, pkey_index, 1, 64);
			FIELD(IBV_QP_PORT, port_num, 0, 2);
			FIELD(IBV_QP_QKEY, qkey, 0, 0x80000001);
			FIELD(IBV_QP_PATH_MTU, path_mtu, 0, IBV_MTU_256, IBV_MTU_4096, 6);
			FIELD(IBV_QP_TIMEOUT, timeout, 0, 1, 31, 32);
			FIELD(IBV_QP_RETRY_CNT, retry_cnt, 0, 7, 8, 255);
			FIELD(IBV_QP_RNR_RETRY, rnr_retry, 0, 7, 8, 255);
			FIELD(IBV_QP_RQ_PSN, rq_psn, 0, 0x1000005);
			FIELD(IBV_QP_SQ_PSN, sq_psn, 0, 0x1000005);
			FIELD(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, 0, 3, 128, 129);
			FIELD(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0, 3, 128, 129);
			FIELD(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, 0, 31, 32);
			FIELD(IBV_QP_DEST_QPN, dest_qp_num, 0, 0xffffff, 0x1000005);
		case IBV_QP_AV:
			a->ah_attr = path_with(below(absent_neighbour));
			return;
		}
	}
}

static void print_qp(struct ibv_qp *q)
{
	struct ibv_qp_attr a;
	time_t end = time(NULL) + patience;
	do
		need(ibv_query_qp(q, &a, IBV_QP_STATE, &(struct ibv_qp_init_attr){}) == 0 && time(NULL) < end);
	while (a.qp_state == IBV_QPS_SQD && a.sq_draining);
	printf("query_qp %s %s -> ok cur_state=%d access=%#x pkey_index=%d port=%d qkey=%#x mtu=%d dest=%#x rq_psn=%#x sq_psn=%#x",
		type_names[q->qp_type], state_names[a.qp_state], a.cur_qp_state, a.qp_access_flags, a.pkey_index, a.port_num, a.qkey, a.path_mtu,
		a.dest_qp_num, a.rq_psn, a.sq_psn);
	printf(" timeout=%d retry_cnt=%d rnr_retry=%d rnr_timer=%d rd_atomic=%d dest_rd_atomic=%d", a.timeout, a.retry_cnt, a.rnr_retry,
		a.min_rnr_timer, a.max_rd_atomic, a.max_dest_rd_atomic);
	printf(" own_dgid=%d flow_label=%#x\n", !memcmp(&a.ah_attr.grh.dgid, &own_path.grh.dgid, 16), a.ah_attr.grh.flow_label);
}

// states moves a QP about, mostly forwards, with at most one mistake in each call.
static void states(void)
{
	start();
	qp = new_qp(any_of(IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD), NULL);
	for (int n = 0; n < 14; n++) {
		struct ibv_qp_attr a = good_attributes(0x4321);
		enum ibv_qp_state from = a.cur_qp_state = state_of(qp);
		a.qp_state = one_in(5) ? below(8) : (int[]){1, 2, 3, 3 + below(2), 3 + below(2), 3, 0}[from];
		int mask = a.qp_state == from + 1 || one_in(6) ? required(qp->qp_type, a.qp_state) : IBV_QP_STATE;
		int mistake = below(4), flipped = mistake == 0 || from >= IBV_QPS_RTS ? 1 << mostly(4, below(21), 0, 1, 1, 21, 25) : 0;
		printf("modify_qp %s %s to=%s flipped=%#x", type_names[qp->qp_type], state_names[from], state_names[a.qp_state], flipped);
		if (flipped == IBV_QP_CUR_STATE && one_in(2))
			spoil(&a, flipped);
		else if (mistake == 1)
			spoil(&a, (mask ^ flipped) & ~(from == IBV_QPS_INIT && a.qp_state == IBV_QPS_RTR ? 0 : IBV_QP_AV));
		printf(" -> %s\n", outcome(ibv_modify_qp(qp, &a, mask ^ flipped)));
		print_qp(qp);
	}
}

// Transfers.

struct end {
	struct ibv_qp *qp;
	uint8_t *buffer;
	struct ibv_mr *mr, *read_only, *other_pd;
	int receives; // that have not completed
};

static struct end sender, receiver, fences[2];

static void connect_end(struct end *e, const struct end *peer, int access)
{
	struct ibv_qp_attr a = good_attributes(peer->qp->qp_num);
	a.qp_access_flags = access;
	for (a.qp_state = IBV_QPS_INIT; a.qp_state <= IBV_QPS_RTS; a.qp_state++)
		need(ibv_modify_qp(e->qp, &a, required(e->qp->qp_type, a.qp_state)) == 0);
}

static void add_memory(struct end *e)
{
	struct ibv_pd *other = ibv_alloc_pd(context);
	e->buffer = map(buffer_size);
	for (int i = 0; i < buffer_size; i++)
		e->buffer[i] = below(256);
	need(other && (e->mr = ibv_reg_mr(pd, e->buffer, buffer_size, all_access)) && (e->read_only = ibv_reg_mr(pd, e->buffer, buffer_size, 0)) &&
		(e->other_pd = ibv_reg_mr(other, e->buffer, buffer_size, all_access)));
}

static bool next_completion(struct ibv_cq *from, struct ibv_wc *wc, bool wait)
{
	for (time_t end = time(NULL) + patience; ibv_poll_cq(from, 1, wc) != 1; usleep(200)) {
		if (!wait)
			return false;
		need(time(NULL) < end);
	}
	return true;
}

// fence returns once all packets so far have been handled, by sending others behind them.
static void fence(void)
{
	struct ibv_send_wr wr = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, *bad;
	struct ibv_wc wc;
	for (int i = 0; i < 2; i++)
		need(ibv_post_send(fences[0].qp, &wr, &bad) == 0 && next_completion(fences[0].qp->send_cq, &wc, true) && wc.status == 0);
	await_idle();
}

// A request has at most one fault, which every line about it names.
enum fault { none, bad_lkey, foreign_lkey, local_range, read_only_local, bad_rkey, foreign_rkey, remote_range, no_remote_right, no_receive,
	short_receive, bad_receive_key, misaligned, bad_qkey, faults };

static const char *const fault_names[faults] = {"none", "bad_lkey", "foreign_lkey", "local_range", "read_only_local", "bad_rkey",
	"foreign_rkey", "remote_range", "no_remote_right", "no_receive", "short_receive", "bad_receive_key", "misaligned", "bad_qkey"};

static const char *const opcode_names[] = {"WRITE", "WRITE_IMM", "SEND", "SEND_IMM", "READ", "CMP_SWAP", "FETCH_ADD", "LOCAL_INV", "BIND", "SEND_INV"};

static const char *const status_names[] = {"SUCCESS", "LOC_LEN_ERR", "LOC_QP_OP_ERR", "LOC_EEC_OP_ERR", "LOC_PROT_ERR", "WR_FLUSH_ERR",
	"MW_BIND_ERR", "BAD_RESP_ERR", "LOC_ACCESS_ERR", "REM_INV_REQ_ERR", "REM_ACCESS_ERR", "REM_OP_ERR", "RETRY_EXC_ERR", "RNR_RETRY_EXC_ERR"};

static char request[128];

static void print_completion(const char *side, const struct ibv_wc *wc)
{
	printf("%s %s -> %s id=%lu", side, request, wc->status < COUNT(status_names) ? status_names[wc->status] : "other", wc->wr_id);
	if (wc->status == IBV_WC_SUCCESS) {
		printf(" opcode=%d", wc->opcode);
		if (wc->opcode & IBV_WC_RECV)
			printf(" grh=%d flags=%#x", wc->wc_flags & IBV_WC_GRH, wc->wc_flags & ~IBV_WC_GRH);
		if (wc->opcode & IBV_WC_RECV || wc->opcode == IBV_WC_RDMA_READ)
			printf(" bytes=%u", wc->byte_len);
		if (wc->opcode & IBV_WC_RECV && wc->wc_flags & IBV_WC_WITH_IMM)
			printf(" immediate=%#x", wc->imm_data);
		if (wc->opcode & IBV_WC_RECV && sender.qp->qp_type == IBV_QPT_UD)
			printf(" from_sender=%d", wc->src_qp == sender.qp->qp_num);
	}
	puts("");
}

// post_receive puts the first 40 bytes, which for a datagram are its IP header, apart.
static void post_receive(enum fault fault, int id)
{
	uint32_t key = fault == bad_receive_key ? receiver.mr->lkey ^ 0x55aa00 : receiver.mr->lkey;
	struct ibv_sge list[] = {{(uintptr_t)receiver.buffer, 40, key}, {(uintptr_t)receiver.buffer + page, fault == short_receive ? 8 : 2 * page, key}};
	struct ibv_recv_wr wr = {.wr_id = id, .sg_list = list, .num_sge = 2}, *bad;
	need((srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(receiver.qp, &wr, &bad)) == 0);
	receiver.receives++;
}

// report prints all that a request has caused, and returns whether both QPs still work.
static bool report(void)
{
	struct ibv_async_event event;
	struct ibv_wc wc;
	struct ibv_cq *notified;
	int events[32] = {}, skipped = sender.qp->qp_type == IBV_QPT_UD ? 40 : 0;
	next_completion(sender.qp->send_cq, &wc, true);
	print_completion("sent", &wc);
	fence();
	enum ibv_qp_state from = state_of(sender.qp), to = state_of(receiver.qp);
	for (; next_completion(receiver.qp->recv_cq, &wc, to == IBV_QPS_ERR && !srq && receiver.receives); receiver.receives--)
		print_completion("received", &wc);
	printf("received %s -> nothing\n", request);
	printf("after %s -> ok sender=%s receiver=%s", request, state_names[from], state_names[to]);
	printf(" sender_memory=%x receiver_memory=%x", checksum(sender.buffer, buffer_size), checksum(receiver.buffer + skipped, buffer_size - skipped));
	printf(" notified=%d", ibv_get_cq_event(channel, &notified, &(void *){NULL}) == 0);
	for (; ibv_get_async_event(context, &event) == 0; ibv_ack_async_event(&event))
		events[event.event_type]++;
	printf(" qp_errors=%d srq_limit=%d last_wqe=%d\n", events[IBV_EVENT_QP_FATAL] + events[IBV_EVENT_QP_REQ_ERR] + events[IBV_EVENT_QP_ACCESS_ERR],
		events[IBV_EVENT_SRQ_LIMIT_REACHED], events[IBV_EVENT_QP_LAST_WQE_REACHED] > 0);
	return from == IBV_QPS_RTS && to == IBV_QPS_RTS;
}

// bind_window returns the key of a new type 2 window on the receiver's buffer.
static uint32_t bind_window(void)
{
	struct ibv_mw *window = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	struct ibv_wc wc;
	need(window);
	struct ibv_send_wr wr = {.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
		.bind_mw = {window, ibv_inc_rkey(window->rkey), {receiver.mr, (uintptr_t)receiver.buffer, buffer_size, remote}}}, *bad;
	need(ibv_post_send(receiver.qp, &wr, &bad) == 0 && next_completion(receiver.qp->send_cq, &wc, true) && wc.status == 0);
	return wr.bind_mw.rkey;
}

static enum ibv_wr_opcode any_opcode(enum ibv_qp_type type)
{
	if (type == IBV_QPT_RC)
		return mostly(10, below(IBV_WR_LOCAL_INV), IBV_WR_SEND_WITH_INV);
	return mostly(20, type == IBV_QPT_UC ? below(IBV_WR_RDMA_READ) : IBV_WR_SEND + below(2), IBV_WR_RDMA_READ);
}

static bool transfer(int id)
{
	enum ibv_qp_type type = sender.qp->qp_type;
	enum fault fault = id == 3 ? seed / 5 % faults : one_in(10) ? below(faults) : none; // the seeds go through all faults
	bool needs_receive = fault == no_receive || fault == short_receive || fault == bad_receive_key;
	struct ibv_sge list[2];
	struct ibv_send_wr wr = {.wr_id = id, .sg_list = list, .opcode = needs_receive ? IBV_WR_SEND + below(2) : any_opcode(type), .imm_data = 0x01020304 + id}, *bad;
	bool atomic = wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
	int length = atomic ? 8 : fault == short_receive ? 64 : any_of(0, 1, 5, 64, 64, 1023, 1024, 1025, page, page + 1);
	int first = atomic || one_in(2) ? length : length / 2;
	uint32_t lkey = (fault == foreign_lkey ? sender.other_pd : fault == read_only_local ? sender.read_only : sender.mr)->lkey;
	uint32_t rkey = (fault == foreign_rkey ? receiver.other_pd : fault == no_remote_right ? receiver.read_only : receiver.mr)->rkey;
	if (type == IBV_QPT_RC && fault == none && (wr.opcode == IBV_WR_SEND_WITH_INV || one_in(6)))
		rkey = bind_window();
	lkey ^= fault == bad_lkey ? 0x55aa00 : 0, rkey ^= fault == bad_rkey ? 0x55aa00 : 0;
	uint64_t local = (uintptr_t)sender.buffer + (fault == local_range ? buffer_size - first + 1 : 8 * below(64));
	uint64_t target = (uintptr_t)receiver.buffer + (fault == remote_range ? buffer_size - length + 8 : 8 * below(64)) + (fault == misaligned);
	list[0] = (struct ibv_sge){local, first, lkey}, list[1] = (struct ibv_sge){(uintptr_t)sender.buffer + 2 * page, length - first, lkey};
	wr.num_sge = first < length ? 2 : length ? 1 : below(2);
	bool is_inline = wr.opcode < IBV_WR_RDMA_READ && fault != local_range && one_in(length > 64 ? 20 : 3);
	wr.send_flags = IBV_SEND_SIGNALED | (is_inline ? IBV_SEND_INLINE : 0) | any_of(0, IBV_SEND_SOLICITED, IBV_SEND_FENCE);
	if (type == IBV_QPT_UD) {
		wr.wr.ud.ah = ah, wr.wr.ud.remote_qpn = receiver.qp->qp_num, wr.wr.ud.remote_qkey = qkey + (fault == bad_qkey);
	} else if (atomic) {
		wr.wr.atomic.remote_addr = target, wr.wr.atomic.rkey = rkey, wr.wr.atomic.swap = id;
		memcpy(&wr.wr.atomic.compare_add, fault == none && one_in(2) ? (void *)target : "12345678", 8);
	} else {
		wr.wr.rdma.remote_addr = target, wr.wr.rdma.rkey = rkey;
	}
	if (wr.opcode == IBV_WR_SEND_WITH_INV)
		wr.invalidate_rkey = rkey;
	bool takes_receive = wr.opcode == IBV_WR_SEND_WITH_INV || (wr.opcode > IBV_WR_RDMA_WRITE && wr.opcode < IBV_WR_RDMA_READ);
	if (fault != no_receive && !receiver.receives && (takes_receive || id > 3))
		post_receive(fault, id);
	snprintf(request, sizeof request, "%s %s fault=%s length=%d inline=%d srq=%d", type_names[type], opcode_names[wr.opcode], fault_names[fault],
		length, is_inline, srq != NULL);
	need(ibv_req_notify_cq(receiver.qp->recv_cq, below(2)) == 0);
	int result = ibv_post_send(sender.qp, &wr, &bad);
	printf("post_send %s -> %s\n", request, outcome(result));
	bool working = result || report();
	// A faulty receive that is left over would be blamed on a later request. And on UC, Linux
	// also loses the message that follows a long one for which it had no receive.
	return working && !(receiver.receives && (fault == short_receive || fault == bad_receive_key)) && !(type == IBV_QPT_UC && fault == no_receive);
}

// transfers sends requests from one QP to another until one of the two fails.
static void transfers(void)
{
	enum ibv_qp_type type = (int[]){IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}[seed % 5];
	start();
	need((ah = ibv_create_ah(pd, &own_path)) && (channel = ibv_create_comp_channel(context)) && fcntl(channel->fd, F_SETFL, O_NONBLOCK) == 0);
	if (type != IBV_QPT_UC && seed / (5 * faults) % 2) {
		struct ibv_srq_init_attr a = {.attr = {15, 2, 1}};
		need((srq = ibv_create_srq(pd, &a)) && ibv_modify_srq(srq, &a.attr, IBV_SRQ_LIMIT) == 0);
	}
	sender.qp = new_qp(type, NULL), receiver.qp = new_qp(type, srq);
	fences[0].qp = new_qp(IBV_QPT_RC, NULL), fences[1].qp = new_qp(IBV_QPT_RC, NULL);
	int access = mostly(10, remote, 0, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE);
	printf("connect %s access=%#x -> ok\n", type_names[type], access);
	connect_end(&sender, &receiver, 0), connect_end(&receiver, &sender, access);
	connect_end(&fences[0], &fences[1], 0), connect_end(&fences[1], &fences[0], remote);
	add_memory(&sender), add_memory(&receiver);
	for (int id = 1; id <= 10 && transfer(id); id++)
		;
}

static void use_inherited_context(void)
{
	printf("query_port -> %s\n", outcome(ibv_query_port(context, 1, &(struct ibv_port_attr){})));
	printf("alloc_pd -> %s\n", made(ibv_alloc_pd(context)));
	printf("destroy_ah -> %s\n", outcome(ibv_destroy_ah(ah)));
}

// forked has a child use its parent's context.
static void forked(void)
{
	start();
	need(ah = ibv_create_ah(pd, &own_path));
	in_child(use_inherited_context);
	printf("destroy_ah -> %s\n", outcome(ibv_destroy_ah(ah)));
}

// privileged does what needs CAP_NET_RAW.
static void privileged(void)
{
	struct ibv_qp_attr a = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 0x80000001};
	start();
	qp = new_qp(IBV_QPT_UD, NULL);
	struct ibv_qp_init_attr raw = {.send_cq = qp->send_cq, .recv_cq = qp->send_cq, .qp_type = IBV_QPT_RAW_PACKET};
	for (int i = 0; i < 2; i++, drop_capabilities()) {
		printf("modify_qp controlled_qkey -> %s\n", outcome(ibv_modify_qp(qp, &a, required(IBV_QPT_UD, IBV_QPS_INIT))));
		printf("create_qp RAW_PACKET -> %s\n", made(ibv_create_qp(pd, &raw)));
	}
}

int main(int argc, char **argv)
{
	static const struct scenario all[] = {
		{"queries", queries, 1}, {"paths", paths, 1}, {"objects", objects, 40}, {"states", states, 80}, {"transfers", transfers, 10 * faults},
		{"forked", forked, 1}, {"privileged", privileged, 1, true},
	};
	return run_scenarios(all, COUNT(all), argc, argv);
}
