// cm_ece is one end of a connection with vendor options, on a QP of its own.
//
//   cm_ece connect|fail|accept|reject ADDRESS PORT VENDOR OPTIONS
//
// It prints the peer's options or its reason for a reject. "fail" connects, moves the
// QP to the error state, and prints the events that follow.
#include <errno.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(x) do { if (!(x)) { fprintf(stderr, "line %d: %s: %s\n", __LINE__, #x, strerror(errno)); exit(3); } } while (0)

static struct rdma_event_channel *channel;

static struct rdma_cm_id *await(enum rdma_cm_event_type want)
{
	struct rdma_cm_event *e;

	MUST(!rdma_get_cm_event(channel, &e));
	if (e->event != want) {
		printf("%s %d\n", rdma_event_str(e->event), e->status);
		exit(0);
	}
	struct rdma_cm_id *id = e->id;
	rdma_ack_cm_event(e);
	return id;
}

static struct ibv_qp *make_qp(struct rdma_cm_id *id)
{
	struct ibv_pd *pd = ibv_alloc_pd(id->verbs);
	struct ibv_cq *cq = ibv_create_cq(id->verbs, 2, NULL, NULL, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
	struct ibv_qp *qp;

	MUST(pd && cq && (qp = ibv_create_qp(pd, &init)));
	return qp;
}

static void make_ready(struct rdma_cm_id *id, struct ibv_qp *qp)
{
	for (int state = IBV_QPS_INIT, mask; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = { .qp_state = state };

		MUST(!rdma_init_qp_attr(id, &attr, &mask) && !ibv_modify_qp(qp, &attr, mask));
	}
}

static void print_remote(struct rdma_cm_id *id)
{
	struct ibv_ece ece = { 0 };

	MUST(!rdma_get_remote_ece(id, &ece));
	printf("vendor=0x%06x options=0x%x\n", ece.vendor_id, ece.options);
}

static void client(struct rdma_cm_id *id, struct sockaddr *addr, struct ibv_ece *ece, int fail)
{
	MUST(!rdma_resolve_addr(id, NULL, addr, 30000));
	await(RDMA_CM_EVENT_ADDR_RESOLVED);
	MUST(!rdma_resolve_route(id, 30000));
	await(RDMA_CM_EVENT_ROUTE_RESOLVED);
	struct ibv_qp *qp = make_qp(id);
	MUST(!rdma_set_local_ece(id, ece) && !rdma_connect(id, &(struct rdma_conn_param){ .qp_num = qp->qp_num }));
	await(RDMA_CM_EVENT_CONNECT_RESPONSE);
	print_remote(id);
	make_ready(id, qp);
	MUST(!rdma_establish(id));
	if (fail) {
		MUST(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
		puts("failed");
		await(RDMA_CM_EVENT_TIMEWAIT_EXIT);
	}
	MUST(!rdma_disconnect(id));
	await(RDMA_CM_EVENT_DISCONNECTED);
}

static void server(struct rdma_cm_id *id, struct sockaddr *addr, struct ibv_ece *ece, int reject)
{
	MUST(!rdma_bind_addr(id, addr) && !rdma_listen(id, 1));
	puts("listening");
	id = await(RDMA_CM_EVENT_CONNECT_REQUEST);
	print_remote(id);
	if (reject) {
		MUST(!rdma_reject_ece(id, NULL, 0) && !rdma_destroy_id(id));
		return;
	}
	struct ibv_qp *qp = make_qp(id);
	make_ready(id, qp);
	MUST(!rdma_set_local_ece(id, ece) && !rdma_accept(id, &(struct rdma_conn_param){ .qp_num = qp->qp_num }));
	await(RDMA_CM_EVENT_ESTABLISHED);
	await(RDMA_CM_EVENT_DISCONNECTED);
	MUST(!rdma_disconnect(id) && !rdma_destroy_id(id));
}

int main(int argc, char **argv)
{
	struct addrinfo *addr;
	struct rdma_cm_id *id;

	setlinebuf(stdout);
	MUST(argc == 6 && !getaddrinfo(argv[2], argv[3], NULL, &addr));
	struct ibv_ece ece = { .vendor_id = strtoul(argv[4], NULL, 0), .options = strtoul(argv[5], NULL, 0) };
	MUST((channel = rdma_create_event_channel()) && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	if (!strcmp(argv[1], "connect") || !strcmp(argv[1], "fail"))
		client(id, addr->ai_addr, &ece, !strcmp(argv[1], "fail"));
	else
		server(id, addr->ai_addr, &ece, !strcmp(argv[1], "reject"));
	return 0;
}
