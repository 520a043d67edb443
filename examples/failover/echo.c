// An echo service whose client moves to the server's next address when a path fails.
// Every wait has a limit, and every connection ends with the safe teardown.
//
//	echo server
//	echo client COUNT ADDRESS...
#include <arpa/inet.h>
#include <err.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	PORT = 7472,
	CONNECT_MS = 6000, // the CM repeats a lost message after 4.3 s
	ANSWER_MS = 2000,
	IDLE_MS = 10000,
};

struct conn {
	struct rdma_event_channel *events;
	struct rdma_cm_id *id;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	int posted; // requests that have yet to complete
	uint32_t in;
};

static struct conn *new_conn(void)
{
	struct conn *c = calloc(1, sizeof *c);
	if (!c || !(c->events = rdma_create_event_channel()))
		err(1, "cannot make an event channel");
	return c;
}

static bool post_receive(struct conn *c)
{
	return !rdma_post_recv(c->id, NULL, &c->in, sizeof c->in, c->mr) && ++c->posted;
}

static bool post_send(struct conn *c, uint32_t n)
{
	return !rdma_post_send(c->id, NULL, &n, sizeof n, NULL, IBV_SEND_INLINE) && ++c->posted;
}

// set_up makes the QP, and posts a receive before the peer can send.
static bool set_up(struct conn *c)
{
	uint8_t ack_timeout = 14; // 67 ms, so that a dead path fails within a second
	if (rdma_set_option(c->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &ack_timeout, sizeof ack_timeout) ||
	    !(c->channel = ibv_create_comp_channel(c->id->verbs)) ||
	    !(c->cq = ibv_create_cq(c->id->verbs, 32, NULL, c->channel, 0)))
		return false;
	struct ibv_qp_init_attr qp = {
		.send_cq = c->cq, .recv_cq = c->cq, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.cap = {.max_send_wr = 16, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1, .max_inline_data = sizeof c->in},
	};
	return !rdma_create_qp(c->id, NULL, &qp) && (c->mr = rdma_reg_msgs(c->id, &c->in, sizeof c->in)) && post_receive(c);
}

static bool readable(int fd, int ms)
{
	return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, ms) > 0;
}

// next_event returns the type of the next CM event, or -1 if none comes in time.
static int next_event(struct conn *c, int ms)
{
	struct rdma_cm_event *event;
	if (!readable(c->events->fd, ms) || rdma_get_cm_event(c->events, &event))
		return -1;
	int type = event->event;
	rdma_ack_cm_event(event);
	return type;
}

static bool next_completion(struct conn *c, struct ibv_wc *wc, int ms)
{
	for (;;) {
		// Arm first: a completion that comes between the poll and the arming would wake nobody.
		int n = ibv_req_notify_cq(c->cq, 0) ? -1 : ibv_poll_cq(c->cq, 1, wc);
		if (n > 0) {
			c->posted--;
			return true;
		}
		struct ibv_cq *cq;
		void *context;
		if (n < 0 || !readable(c->channel->fd, ms) || ibv_get_cq_event(c->channel, &cq, &context))
			return false;
		ibv_ack_cq_events(cq, 1);
	}
}

// receive waits for the peer's next message. A disconnect, a failed request or silence ends it.
static bool receive(struct conn *c, uint32_t *n, int ms)
{
	struct ibv_wc wc;
	while (next_completion(c, &wc, ms) && wc.status == IBV_WC_SUCCESS) {
		if (wc.opcode == IBV_WC_RECV) {
			*n = c->in;
			return post_receive(c);
		}
	}
	return false;
}

// tear_down stops the QP and takes every completion, before it frees what they refer to.
static void tear_down(struct conn *c)
{
	if (c->id && c->id->qp) {
		struct ibv_wc wc;
		rdma_disconnect(c->id);
		ibv_modify_qp(c->id->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
		while (c->posted > 0 && next_completion(c, &wc, ANSWER_MS)) {
		}
		// Until then the CM may have to repeat itself, and packets for the QP may be on their way.
		for (int event = 0; event >= 0 && event != RDMA_CM_EVENT_TIMEWAIT_EXIT;)
			event = next_event(c, ANSWER_MS);
		rdma_destroy_qp(c->id);
	}
	if (c->mr)
		rdma_dereg_mr(c->mr);
	if (c->cq)
		ibv_destroy_cq(c->cq);
	if (c->channel)
		ibv_destroy_comp_channel(c->channel);
	if (c->id)
		rdma_destroy_id(c->id);
	rdma_destroy_event_channel(c->events);
	free(c);
}

// serve does not wait for ESTABLISHED: if the client's last CM message is lost, its data comes first.
static void *serve(void *conn)
{
	struct conn *c = conn;
	uint32_t n;
	if (!rdma_migrate_id(c->id, c->events) && set_up(c) && !rdma_accept(c->id, NULL)) {
		while (receive(c, &n, IDLE_MS) && post_send(c, n)) {
		}
	}
	tear_down(c);
	return NULL;
}

static int server(void)
{
	struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = htons(PORT)};
	struct conn *listener = new_conn();
	if (rdma_create_id(listener->events, &listener->id, NULL, RDMA_PS_TCP) ||
	    rdma_bind_addr(listener->id, (struct sockaddr *)&any) || rdma_listen(listener->id, 16))
		err(1, "cannot listen on port %d", PORT);
	for (struct rdma_cm_event *event; !rdma_get_cm_event(listener->events, &event);) {
		struct rdma_cm_id *id = event->event == RDMA_CM_EVENT_CONNECT_REQUEST ? event->id : NULL;
		rdma_ack_cm_event(event);
		if (!id)
			continue;
		struct conn *c = new_conn();
		pthread_t thread;
		c->id = id;
		if (pthread_create(&thread, NULL, serve, c))
			tear_down(c);
		else
			pthread_detach(thread);
	}
	err(1, "cannot take a request");
}

static bool dial(struct conn *c, const char *address)
{
	struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(PORT)};
	if (inet_pton(AF_INET, address, &to.sin_addr) != 1)
		errx(2, "%s is no IPv4 address", address);
	return !rdma_create_id(c->events, &c->id, NULL, RDMA_PS_TCP) &&
	       !rdma_resolve_addr(c->id, NULL, (struct sockaddr *)&to, ANSWER_MS) &&
	       next_event(c, CONNECT_MS) == RDMA_CM_EVENT_ADDR_RESOLVED &&
	       !rdma_resolve_route(c->id, ANSWER_MS) && next_event(c, CONNECT_MS) == RDMA_CM_EVENT_ROUTE_RESOLVED &&
	       set_up(c) && !rdma_connect(c->id, NULL) && next_event(c, CONNECT_MS) == RDMA_CM_EVENT_ESTABLISHED;
}

static int client(uint32_t count, char **addresses)
{
	uint32_t done = 0, n;
	for (; *addresses && done < count; addresses++) {
		struct conn *c = new_conn();
		if (dial(c, *addresses)) {
			for (; done < count && post_send(c, done) && receive(c, &n, ANSWER_MS) && n == done; done++)
				usleep(10000);
		}
		printf("%s: %u of %u done\n", *addresses, done, count);
		tear_down(c);
	}
	return done < count;
}

int main(int argc, char **argv)
{
	if (argc == 2 && !strcmp(argv[1], "server"))
		return server();
	if (argc > 3 && !strcmp(argv[1], "client") && atoi(argv[2]) > 0)
		return client(atoi(argv[2]), argv + 3);
	errx(2, "usage: echo server | echo client COUNT ADDRESS...");
}
