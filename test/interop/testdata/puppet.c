/*
 * puppet makes verbs calls on the first RDMA device, one for each line of its
 * input, and answers each with a line of numbers. A call that fails ends it.
 *
 *   buffer                                       -> address rkey
 *   allow_flush                                  on the buffer, under a new key, and on later QPs
 *   load OFFSET LENGTH FILE, save OFFSET LENGTH FILE
 *   qp TYPE SHARED                               -> qpn
 *   connect QPN PEER_QPN PSN MTU TIMEOUT RETRY RNR_RETRY RESOURCES SOURCE DESTINATION
 *   attach QPN SOURCE GROUP
 *   recv QPN ID OFFSET LENGTH
 *   send QPN ID OPCODE OFFSET LENGTH ADDRESS RKEY IMMEDIATE COMPARE_ADD SWAP
 *   bind QPN ID TYPE OFFSET LENGTH               -> rkey
 *   poll                                         -> id status opcode length flags immediate qpn source_qpn
 *   exit
 *
 * Offsets are into one registered buffer. Addresses are in IPv6 notation. A FLUSH
 * takes its placement type as COMPARE_ADD and its selectivity level as SWAP.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <rdma/rdma_user_rxe.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { BUFFER_SIZE = 8 << 20, DEPTH = 256, MAX_QPS = 256, QKEY = 0x11111111 };
enum { REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };
enum { MR_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE };
enum { WR_FLUSH = 14, FLUSH_GLOBAL = 1 << 8, FLUSH_PERSISTENT = 1 << 9 }; /* newer than rdma-core 44 */
#define CAP_FLUSH_GLOBAL (1ULL << 38)

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_srq *srq;
static struct ibv_mr *mr;
static char *buffer;
static int qp_access = REMOTE;

static struct pair {
	struct ibv_qp *qp;
	struct ibv_ah *ah;
	uint32_t peer;
	uint32_t *send_ring;
} pairs[MAX_QPS];
static int pair_count;

#define MUST(ok) do { if (!(ok)) { fprintf(stderr, "%s: %s\n", #ok, strerror(errno)); exit(1); } } while (0)
#define CALL(call) MUST((errno = (call)) == 0)

/* This takes the place of libc's, to learn where the provider maps a QP's send queue. */
static void *last_mapping;
void *mmap(void *addr, size_t length, int protection, int flags, int fd, off_t offset)
{
	return last_mapping = (void *)syscall(SYS_mmap, addr, length, protection, flags, fd, offset);
}

static char *word(void)
{
	char *w = strtok(NULL, " \n");
	MUST(w);
	return w;
}

static uint64_t number(void) { return strtoull(word(), NULL, 0); }

static union ibv_gid address(void)
{
	union ibv_gid gid;
	MUST(inet_pton(AF_INET6, word(), gid.raw) == 1);
	return gid;
}

static struct pair *pair(void)
{
	uint32_t qpn = number();
	int i = 0;
	while (i < pair_count && pairs[i].qp->qp_num != qpn)
		i++;
	MUST(i < pair_count);
	return &pairs[i];
}

static struct ibv_sge range(void)
{
	struct ibv_sge sge = { .addr = (uintptr_t)buffer + number(), .lkey = mr->lkey };
	sge.length = number();
	return sge;
}

static int gid_index(union ibv_gid want)
{
	union ibv_gid gid;
	int i = 0;
	while (i < 16 && (ibv_query_gid(context, 1, i, &gid) || memcmp(&gid, &want, sizeof gid)))
		i++;
	MUST(i < 16);
	return i;
}

static void do_buffer(void) { printf("%" PRIuPTR " %u", (uintptr_t)buffer, mr->rkey); }

static void do_allow_flush(void)
{
	struct ibv_device_attr_ex attr;

	CALL(ibv_query_device_ex(context, NULL, &attr));
	MUST(attr.device_cap_flags_ex & CAP_FLUSH_GLOBAL);
	qp_access |= FLUSH_GLOBAL | FLUSH_PERSISTENT;
	MUST(mr = ibv_reg_mr(pd, buffer, BUFFER_SIZE, MR_ACCESS | FLUSH_GLOBAL));
	MUST(!ibv_reg_mr(pd, buffer, BUFFER_SIZE, MR_ACCESS | FLUSH_PERSISTENT) && errno == EINVAL);
}

static void do_load(void)
{
	struct ibv_sge r = range();
	FILE *f = fopen(word(), "r");
	MUST(f && fread((void *)r.addr, 1, r.length, f) == r.length && fclose(f) == 0);
}

static void do_save(void)
{
	struct ibv_sge r = range();
	FILE *f = fopen(word(), "w");
	MUST(f && fwrite((void *)r.addr, 1, r.length, f) == r.length && fclose(f) == 0);
}

static void do_qp(void)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq, .recv_cq = cq, .cap = { DEPTH, DEPTH, 1, 1 }, .sq_sig_all = 1, .qp_type = number(),
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
	};
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY, .qp_access_flags = qp_access };
	struct ibv_qp *qp;

	init.srq = number() ? srq : NULL;
	if (init.qp_type == IBV_QPT_RC) {
		init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		init.send_ops_flags = IBV_QP_EX_WITH_ATOMIC_WRITE;
	}
	MUST(pair_count < MAX_QPS && (qp = ibv_create_qp_ex(context, &init)));
	pairs[pair_count].send_ring = last_mapping;
	CALL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
			   (init.qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
	pairs[pair_count++].qp = qp;
	printf("%u", qp->qp_num);
}

static void do_connect(void)
{
	struct pair *p = pair();
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR, .max_rd_atomic = 16,
		.min_rnr_timer = 20,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh.hop_limit = 64 },
	};
	int rtr = IBV_QP_STATE, rts = IBV_QP_STATE | IBV_QP_SQ_PSN;

	p->peer = attr.dest_qp_num = number();
	attr.rq_psn = attr.sq_psn = number();
	attr.path_mtu = number();
	attr.timeout = number();
	attr.retry_cnt = number();
	attr.rnr_retry = number();
	attr.max_dest_rd_atomic = number();
	attr.ah_attr.grh.sgid_index = gid_index(address());
	attr.ah_attr.grh.dgid = address();
	if (p->qp->qp_type == IBV_QPT_UD)
		MUST(p->ah = ibv_create_ah(pd, &attr.ah_attr));
	else
		rtr |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	if (p->qp->qp_type == IBV_QPT_RC) {
		rtr |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
		rts |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	}
	CALL(ibv_modify_qp(p->qp, &attr, rtr));
	attr.qp_state = IBV_QPS_RTS;
	CALL(ibv_modify_qp(p->qp, &attr, rts));
}

/* IPv4 only. rxe leaves it to a socket to join the group. */
static void do_attach(void)
{
	struct ibv_qp *qp = pair()->qp;
	union ibv_gid source = address(), group = address();
	struct ip_mreq join;

	memcpy(&join.imr_interface, source.raw + 12, 4);
	memcpy(&join.imr_multiaddr, group.raw + 12, 4);
	MUST(setsockopt(socket(AF_INET, SOCK_DGRAM, 0), IPPROTO_IP, IP_ADD_MEMBERSHIP, &join, sizeof join) == 0);
	CALL(ibv_attach_mcast(qp, &group, 0));
}

static void do_recv(void)
{
	struct ibv_qp *qp = pair()->qp;
	struct ibv_sge sge;
	struct ibv_recv_wr *bad, wr = { .wr_id = number(), .sg_list = &sge, .num_sge = 1 };

	sge = range();
	CALL(qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad));
}

/*
 * rdma-core 44 has no ibv_wr_flush. This lets the provider start another request,
 * and turns that into a FLUSH in the ring before it is published.
 */
static void post_flush(struct pair *p, uint64_t id, uint64_t remote, uint32_t rkey, uint32_t length, uint8_t type, uint8_t level)
{
	enum { SLOT_SHIFT = 0, PRODUCER = 128 / 4, SLOTS = 384 };
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(p->qp);
	struct rxe_send_wqe *wqe = (void *)((char *)p->send_ring + SLOTS + (p->send_ring[PRODUCER] << p->send_ring[SLOT_SHIFT]));
	struct { uint64_t remote; uint32_t unused, rkey; uint8_t type, level; } operands = { remote, 0, rkey, type, level };

	ibv_wr_start(qp);
	qp->wr_id = id;
	ibv_wr_atomic_write(qp, rkey, remote, buffer);
	MUST(wqe->wr.wr_id == id && wqe->wr.opcode == IBV_WR_ATOMIC_WRITE);
	wqe->wr.opcode = WR_FLUSH;
	memcpy(&wqe->wr.wr, &operands, sizeof operands);
	wqe->dma.length = wqe->dma.resid = length;
	CALL(ibv_wr_complete(qp));
}

static void do_send(void)
{
	struct pair *p = pair();
	struct ibv_sge sge;
	struct ibv_send_wr *bad, wr = { .wr_id = number(), .sg_list = &sge };

	wr.opcode = number();
	sge = range();
	wr.num_sge = sge.length > 0;
	uint64_t remote = number(), rkey = number(), immediate = number(), compare_add = number(), swap = number();
	if ((int)wr.opcode == WR_FLUSH) {
		post_flush(p, wr.wr_id, remote, rkey, sge.length, compare_add, swap);
		return;
	}
	if (wr.opcode == IBV_WR_ATOMIC_WRITE) { /* only the extended interface has it */
		struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(p->qp);
		ibv_wr_start(qp);
		qp->wr_id = wr.wr_id;
		ibv_wr_atomic_write(qp, rkey, remote, (void *)sge.addr);
		CALL(ibv_wr_complete(qp));
		return;
	}
	if (wr.opcode == IBV_WR_SEND_WITH_INV || wr.opcode == IBV_WR_LOCAL_INV)
		wr.invalidate_rkey = rkey;
	else
		wr.imm_data = htonl(immediate);
	if (p->ah) {
		wr.wr.ud.ah = p->ah;
		wr.wr.ud.remote_qpn = p->peer;
		wr.wr.ud.remote_qkey = QKEY;
	} else if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = remote;
		wr.wr.atomic.rkey = rkey;
		wr.wr.atomic.compare_add = compare_add;
		wr.wr.atomic.swap = swap;
	} else {
		wr.wr.rdma.remote_addr = remote;
		wr.wr.rdma.rkey = rkey;
	}
	CALL(ibv_post_send(p->qp, &wr, &bad));
}

static void do_bind(void)
{
	struct ibv_qp *qp = pair()->qp;
	uint64_t id = number();
	struct ibv_mw *mw = ibv_alloc_mw(pd, number());
	struct ibv_sge r = range();
	struct ibv_mw_bind_info info = { mr, r.addr, r.length, REMOTE };

	MUST(mw);
	if (mw->type == IBV_MW_TYPE_1) {
		CALL(ibv_bind_mw(qp, mw, &(struct ibv_mw_bind){ .wr_id = id, .bind_info = info }));
		printf("%u", mw->rkey);
		return;
	}
	struct ibv_send_wr *bad, wr = { .wr_id = id, .opcode = IBV_WR_BIND_MW, .bind_mw = { mw, ibv_inc_rkey(mw->rkey), info } };
	CALL(ibv_post_send(qp, &wr, &bad));
	printf("%u", wr.bind_mw.rkey);
}

static void do_poll(void)
{
	struct ibv_wc wc = {};
	struct ibv_cq *woken;
	void *unused;

	CALL(ibv_req_notify_cq(cq, 0));
	while (ibv_poll_cq(cq, 1, &wc) == 0) {
		MUST(ibv_get_cq_event(cq->channel, &woken, &unused) == 0);
		ibv_ack_cq_events(cq, 1);
		CALL(ibv_req_notify_cq(cq, 0));
	}
	/* rxe marks an invalidation with the kernel's flag, which means something else here. */
	if (wc.wc_flags & IBV_WC_IP_CSUM_OK)
		wc.wc_flags ^= IBV_WC_IP_CSUM_OK | IBV_WC_WITH_INV;
	printf("%" PRIu64 " %u %u %u %u %u %u %u", wc.wr_id, wc.status, wc.opcode, wc.byte_len, wc.wc_flags,
	       wc.wc_flags & IBV_WC_WITH_INV ? wc.invalidated_rkey : ntohl(wc.imm_data), wc.qp_num, wc.src_qp);
}

static void do_exit(void) { exit(0); }

static const struct {
	const char *name;
	void (*run)(void);
} commands[] = {
	{ "buffer", do_buffer }, { "load", do_load }, { "save", do_save }, { "qp", do_qp },
	{ "connect", do_connect }, { "attach", do_attach }, { "recv", do_recv }, { "send", do_send },
	{ "bind", do_bind }, { "poll", do_poll }, { "allow_flush", do_allow_flush }, { "exit", do_exit }, {},
};

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	char line[1024];

	MUST(devices && devices[0] && (context = ibv_open_device(devices[0])));
	MUST(pd = ibv_alloc_pd(context));
	MUST(cq = ibv_create_cq(context, 4 * DEPTH, NULL, ibv_create_comp_channel(context), 0));
	MUST(srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1 } }));
	MUST(buffer = aligned_alloc(4096, BUFFER_SIZE));
	MUST(mr = ibv_reg_mr(pd, buffer, BUFFER_SIZE, MR_ACCESS));
	while (fgets(line, sizeof line, stdin)) {
		const char *name = strtok(line, " \n");
		int i = 0;
		while (name && commands[i].name && strcmp(commands[i].name, name))
			i++;
		MUST(name && commands[i].name);
		commands[i].run();
		putchar('\n');
		fflush(stdout);
	}
	return 0;
}
