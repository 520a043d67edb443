// An echo service that survives any one fault, unless it is told to have a bug.
//
//	explore_echo BUG            serves until it is killed
//	explore_echo BUG ADDRESS    sends two messages and checks their echoes
//
// BUG is one of these. None of them shows in a run without faults.
//
//	none
//	early-data   the server sets a session up at ESTABLISHED, which data may overtake
//	leak         the server forgets a connection that ends with REJECTED or UNREACHABLE
//	leak-qp      there it destroys the ID, and forgets the QP
//	no-drain     there it destroys the QP before it has seen the flushed receives
//	no-limit     the client waits for an echo without a time limit
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PORT = 7600, SIZE = 64, DEPTH = 4, MESSAGES = 2, TRIES = 3, STEP_MS = 3000, ECHO_MS = 7000 };

struct conn;

struct request {
	struct conn *conn;
	char data[SIZE];
};

struct session {
	int echoes;
};

struct conn {
	struct rdma_cm_id *id;
	struct ibv_mr *mr;
	struct session *session;
	struct request requests[DEPTH];
	int outstanding;
	bool closing;
};

static const char *bug;
static struct rdma_event_channel *events;
static struct ibv_comp_channel *completions;
static struct ibv_pd *pd;
static struct ibv_cq *cq;

static bool has(const char *name) { return !strcmp(bug, name); }

static void need(bool ok, const char *what) {
	if (!ok) {
		fprintf(stderr, "explore_echo: %s failed\n", what);
		exit(1);
	}
}

static bool readable(int fd, int ms) { return poll(&(struct pollfd){fd, POLLIN}, 1, ms) > 0; }

static void open_device(struct ibv_context *verbs) {
	if (pd)
		return;
	need((pd = ibv_alloc_pd(verbs)), "ibv_alloc_pd");
	need((completions = ibv_create_comp_channel(verbs)), "ibv_create_comp_channel");
	need((cq = ibv_create_cq(verbs, 256, NULL, completions, 0)), "ibv_create_cq");
	need(!ibv_req_notify_cq(cq, 0), "ibv_req_notify_cq");
}

static void take_cq_event(void) {
	struct ibv_cq *which;
	void *context;
	need(!ibv_get_cq_event(completions, &which, &context), "ibv_get_cq_event");
	ibv_ack_cq_events(cq, 1);
	need(!ibv_req_notify_cq(cq, 0), "ibv_req_notify_cq");
}

static bool post(struct request *r, bool send) {
	struct conn *c = r->conn;
	struct ibv_sge sge = {(uintptr_t)r->data, SIZE, c->mr->lkey};
	struct ibv_send_wr s = {(uintptr_t)r, NULL, &sge, 1, IBV_WR_SEND, IBV_SEND_SIGNALED}, *bad_send;
	struct ibv_recv_wr v = {(uintptr_t)r, NULL, &sge, 1}, *bad_recv;
	if (send ? ibv_post_send(c->id->qp, &s, &bad_send) : ibv_post_recv(c->id->qp, &v, &bad_recv))
		return false;
	c->outstanding++;
	return true;
}

static struct conn *new_conn(struct rdma_cm_id *id) {
	struct conn *c = calloc(1, sizeof *c);
	c->id = id;
	id->context = c;
	for (int i = 0; i < DEPTH; i++)
		c->requests[i].conn = c;
	return c;
}

static bool make_qp(struct conn *c, int receives) {
	open_device(c->id->verbs);
	struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .cap = {DEPTH, DEPTH, 1, 1}, .qp_type = IBV_QPT_RC};
	c->mr = ibv_reg_mr(pd, c->requests, sizeof c->requests, IBV_ACCESS_LOCAL_WRITE);
	bool ok = c->mr && !rdma_create_qp(c->id, pd, &attr);
	for (int i = 0; ok && i < receives; i++)
		ok = post(&c->requests[i], false);
	return ok;
}

static void flush(struct conn *c) {
	c->closing = true;
	if (c->id->qp)
		need(!ibv_modify_qp(c->id->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE), "ibv_modify_qp");
}

static void destroy(struct conn *c) {
	if (c->id->qp)
		rdma_destroy_qp(c->id);
	if (c->mr)
		ibv_dereg_mr(c->mr);
	rdma_destroy_id(c->id);
	free(c->session);
	free(c);
}

static void end(struct conn *c) {
	if (c->closing)
		return;
	rdma_disconnect(c->id);
	flush(c);
	if (!c->outstanding)
		destroy(c);
}

static void never_connected(struct conn *c) {
	if (has("leak-qp")) {
		rdma_destroy_id(c->id);
		c->closing = true;
		c->outstanding += DEPTH; // so that it is never destroyed
	} else if (has("no-drain")) {
		flush(c);
		usleep(100000);
		rdma_destroy_qp(c->id);
	} else if (has("leak")) {
		c->closing = true;
		c->outstanding += DEPTH;
	} else {
		end(c);
	}
}

static void serve_event(void) {
	struct rdma_cm_event *e;
	if (rdma_get_cm_event(events, &e))
		return;
	struct rdma_cm_id *id = e->id;
	enum rdma_cm_event_type type = e->event;
	struct conn *c = id->context;
	rdma_ack_cm_event(e);
	if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
		c = new_conn(id);
		if (!has("early-data"))
			c->session = calloc(1, sizeof *c->session);
		if (!make_qp(c, DEPTH) || rdma_accept(id, &(struct rdma_conn_param){.rnr_retry_count = 6}))
			end(c);
	} else if (type == RDMA_CM_EVENT_ESTABLISHED) {
		if (!c->session)
			c->session = calloc(1, sizeof *c->session);
	} else if (type == RDMA_CM_EVENT_REJECTED || type == RDMA_CM_EVENT_UNREACHABLE) {
		never_connected(c);
	} else if (c) {
		end(c);
	}
}

static void serve_completion(struct ibv_wc *wc) {
	struct request *r = (struct request *)(uintptr_t)wc->wr_id;
	struct conn *c = r->conn;
	c->outstanding--;
	if (c->closing) {
		if (!c->outstanding)
			destroy(c);
		return;
	}
	bool received = wc->status == IBV_WC_SUCCESS && wc->opcode == IBV_WC_RECV;
	if (received)
		c->session->echoes++;
	if (wc->status != IBV_WC_SUCCESS || !post(r, received))
		end(c);
}

static void serve(void) {
	struct rdma_cm_id *listener;
	struct sockaddr_in any = {AF_INET, htons(PORT)};
	need(!rdma_create_id(events, &listener, NULL, RDMA_PS_TCP), "rdma_create_id");
	need(!rdma_bind_addr(listener, (struct sockaddr *)&any) && !rdma_listen(listener, 8), "rdma_listen");
	for (;;) {
		struct pollfd fds[] = {{events->fd, POLLIN}, {completions ? completions->fd : -1, POLLIN}};
		poll(fds, 2, -1);
		if (fds[0].revents) {
			serve_event();
		} else if (fds[1].revents) {
			take_cq_event();
			for (struct ibv_wc wc; ibv_poll_cq(cq, 1, &wc) == 1;)
				serve_completion(&wc);
		}
	}
}

static bool await_event(enum rdma_cm_event_type want) {
	struct rdma_cm_event *e;
	if (!readable(events->fd, STEP_MS) || rdma_get_cm_event(events, &e))
		return false;
	bool ok = e->event == want;
	rdma_ack_cm_event(e);
	return ok;
}

static bool await_completion(struct conn *c, int ms) {
	struct ibv_wc wc;
	while (ibv_poll_cq(cq, 1, &wc) != 1) {
		if (!readable(completions->fd, ms))
			return false;
		take_cq_event();
	}
	c->outstanding--;
	return wc.status == IBV_WC_SUCCESS;
}

static void hang_up(struct conn *c) {
	flush(c);
	for (int n = c->outstanding; n > 0; n--)
		await_completion(c, STEP_MS);
	destroy(c);
}

// dial gives a try up before the CM would repeat a message, so a lost REP ends in a reject.
static struct conn *dial(struct sockaddr_in *to) {
	for (int try = 0; try < TRIES; try++) {
		struct rdma_cm_id *id;
		need(!rdma_create_id(events, &id, NULL, RDMA_PS_TCP), "rdma_create_id");
		struct conn *c = new_conn(id);
		if (!rdma_resolve_addr(id, NULL, (struct sockaddr *)to, STEP_MS) && await_event(RDMA_CM_EVENT_ADDR_RESOLVED) &&
		    !rdma_resolve_route(id, STEP_MS) && await_event(RDMA_CM_EVENT_ROUTE_RESOLVED) && make_qp(c, 0) &&
		    !rdma_connect(id, &(struct rdma_conn_param){.retry_count = 7, .rnr_retry_count = 6}) && await_event(RDMA_CM_EVENT_ESTABLISHED))
			return c;
		hang_up(c);
	}
	return NULL;
}

static bool echo(struct conn *c, int number) {
	struct request *out = &c->requests[0], *in = &c->requests[1];
	int limit = has("no-limit") ? -1 : ECHO_MS;
	snprintf(out->data, SIZE, "message %d", number);
	return post(in, false) && post(out, true) && await_completion(c, limit) && await_completion(c, limit) && !memcmp(in->data, out->data, SIZE);
}

static void call(const char *address) {
	struct sockaddr_in to = {AF_INET, htons(PORT)};
	need(inet_pton(AF_INET, address, &to.sin_addr) == 1, "reading the address");
	struct conn *c = dial(&to);
	need(c, "connecting");
	usleep(200000); // so that only a fault lets data overtake ESTABLISHED
	bool ok = true;
	for (int i = 0; ok && i < MESSAGES; i++)
		ok = echo(c, i);
	if (ok && !rdma_disconnect(c->id))
		await_event(RDMA_CM_EVENT_DISCONNECTED);
	hang_up(c);
	need(ok, "an echo");
}

int main(int argc, char **argv) {
	need(argc > 1, "reading the arguments");
	bug = argv[1];
	need((events = rdma_create_event_channel()), "rdma_create_event_channel");
	fcntl(events->fd, F_SETFL, O_NONBLOCK);
	if (argc > 2)
		call(argv[2]);
	else
		serve();
}
