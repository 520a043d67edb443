// The program of docs/tutorial.md. It has a bug, which the tutorial finds and fixes.
//
//	hello           answers each client's message
//	hello ADDRESS   sends a message to that server, and prints the answer
#include <err.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static char in[64], out[64];

// endpoint is like socket and bind or, with an address, like socket alone.
static struct rdma_cm_id *endpoint(const char *address)
{
	struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP, .ai_flags = address ? 0 : RAI_PASSIVE}, *info;
	struct ibv_qp_init_attr qp = {.cap = {1, 1, 1, 1, sizeof out}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
	struct rdma_cm_id *id;
	if (rdma_getaddrinfo(address, "7471", &hints, &info) || rdma_create_ep(&id, info, NULL, &qp))
		err(1, "cannot make an endpoint");
	rdma_freeaddrinfo(info);
	return id;
}

// expect offers the buffer for the peer's message, which must be done before that comes.
static struct ibv_mr *expect(struct rdma_cm_id *id)
{
	struct ibv_mr *mr = rdma_reg_msgs(id, in, sizeof in);
	if (!mr || rdma_post_recv(id, NULL, in, sizeof in, mr))
		err(1, "cannot post a receive");
	return mr;
}

static void release(struct rdma_cm_id *id, struct ibv_mr *mr)
{
	rdma_destroy_qp(id);
	rdma_dereg_mr(mr);
	rdma_destroy_id(id);
}

static void answer(struct rdma_cm_id *id)
{
	struct ibv_wc wc;
	if (rdma_get_recv_comp(id, &wc) < 0 || wc.status != IBV_WC_SUCCESS)
		return;
	snprintf(out, sizeof out, "hello, %.50s", in);
	if (!rdma_post_send(id, NULL, out, sizeof out, NULL, IBV_SEND_INLINE))
		rdma_get_send_comp(id, &wc);
}

static int server(void)
{
	struct rdma_cm_id *listener = endpoint(NULL), *id;
	if (rdma_listen(listener, 8))
		err(1, "cannot listen");
	while (!rdma_get_request(listener, &id)) {
		struct ibv_mr *mr = expect(id);
		if (!rdma_accept(id, NULL)) {
			answer(id);
			rdma_disconnect(id);
		}
		release(id, mr);
	}
	err(1, "cannot take a request");
}

static int client(const char *address)
{
	struct rdma_cm_id *id = endpoint(address);
	struct ibv_mr *mr = expect(id);
	struct ibv_wc wc;
	snprintf(out, sizeof out, "world");
	if (rdma_connect(id, NULL) || rdma_post_send(id, NULL, out, sizeof out, NULL, IBV_SEND_INLINE))
		err(1, "cannot reach %s", address);
	if (rdma_get_recv_comp(id, &wc) < 0 || wc.status != IBV_WC_SUCCESS)
		errx(1, "the connection has failed");
	printf("%.*s\n", (int)sizeof in, in);
	rdma_disconnect(id);
	release(id, mr);
	return 0;
}

int main(int argc, char **argv)
{
	return argc > 1 ? client(argv[1]) : server();
}
