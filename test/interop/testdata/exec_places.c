// exec_places does what its argument names, and prints the places that gorxe exec --check
// must then name.
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(x) do { if (!(x)) { perror(#x); exit(3); } } while (0)
#define AT(call, x) do { printf("want %s in %s at exec_places.c:%d\n", call, __func__, __LINE__); fflush(stdout); MUST(x); } while (0)

static struct rdma_event_channel *events;
static struct rdma_cm_id *id;
static struct ibv_pd *pd;
static char buf[64];

static inline __attribute__((always_inline)) void register_inlined(void)
{
	AT("ibv_reg_mr", ibv_reg_mr(pd, buf, sizeof(buf), 0));
}

// With an array of variable length, a function is unwound by its frame pointer.
__attribute__((noinline)) void make_cq(int n)
{
	volatile char room[n];

	room[0] = 1;
	AT("ibv_create_cq", ibv_create_cq(id->verbs, room[0], NULL, NULL, 0));
}

__attribute__((noinline)) void setup(int n)
{
	struct sockaddr_in addr = { .sin_family = AF_INET, .sin_port = htons(7500), .sin_addr.s_addr = htonl(0xc0000201) };

	MUST(events = rdma_create_event_channel());
	AT("rdma_create_id", !rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
	AT("ibv_alloc_pd", !rdma_bind_addr(id, (struct sockaddr *)&addr)); // librdmacm's own
	MUST(!rdma_listen(id, 1));
	AT("ibv_alloc_pd", pd = ibv_alloc_pd(id->verbs));
	register_inlined();
	make_cq(n);
	puts("set up");
}

// wait_for_completion posts a receive that nothing will match.
__attribute__((noinline)) void wait_for_completion(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(id->verbs);
	struct ibv_cq *cq = ibv_create_cq(id->verbs, 4, NULL, channel, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	struct ibv_recv_wr wr = { 0 }, *bad;
	void *context;

	MUST(qp && !ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	MUST(!ibv_post_recv(qp, &wr, &bad) && !ibv_req_notify_cq(cq, 0));
	AT("ibv_get_cq_event", !ibv_get_cq_event(channel, &cq, &context));
}

int main(int argc, char **argv)
{
	struct rdma_cm_event *event;

	setup(argc);
	if (!strcmp(argv[1], "cm-event"))
		AT("rdma_get_cm_event", !rdma_get_cm_event(events, &event));
	if (!strcmp(argv[1], "completion"))
		wait_for_completion();
	return 0;
}
