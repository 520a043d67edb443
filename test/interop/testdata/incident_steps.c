// Takes the steps of a teardown one at a time, so that two stacks can be given the same ones.
// Each line of input is a step, and gets one line of answer. N is the number of a connection,
// and words that a step does not take are ignored.
//
//	listen               on the port 7471
//	accept N             waits for a request and accepts it
//	connect N ADDRESS    sends a request to that port
//	send N               posts a SEND and names its status
//	disconnect N
//	event MS             names the next event, or says "none" after that time
//	destroy N MS         destroys the QP and the ID, and says whether that returns in time
//	join                 waits until the last destroy has returned
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { PORT = 7471, CONNECTIONS = 16, PATIENCE_MS = 60000 };

static struct rdma_event_channel *events;
static struct rdma_cm_id *ids[CONNECTIONS];
static struct rdma_conn_param terms = {.retry_count = 3};

static void need(bool ok, const char *what) {
	if (!ok) {
		perror(what);
		exit(1);
	}
}

// next_event returns an event without its private data, or false if none comes in time.
static bool next_event(struct rdma_cm_event *copy, int ms) {
	struct rdma_cm_event *e;
	if (poll(&(struct pollfd){events->fd, POLLIN}, 1, ms) <= 0)
		return false;
	need(!rdma_get_cm_event(events, &e), "rdma_get_cm_event");
	*copy = *e;
	rdma_ack_cm_event(e);
	return true;
}

static struct rdma_cm_id *expect(enum rdma_cm_event_type type) {
	struct rdma_cm_event e;
	need(next_event(&e, PATIENCE_MS) && e.event == type, rdma_event_str(type));
	return e.id;
}

static void create_qp(int n) {
	struct ibv_qp_init_attr attr = {.qp_type = IBV_QPT_RC, .cap = {4, 4, 1, 1}};
	ids[n]->context = (void *)(long)n;
	need(!rdma_create_qp(ids[n], NULL, &attr), "rdma_create_qp");
}

static void *destroy(void *id) {
	rdma_destroy_qp(id);
	rdma_destroy_id(id);
	return NULL;
}

static const char *step(const char *line) {
	static char answer[80];
	static pthread_t thread;
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};
	char text[32];
	int n, ms;
	if (!strncmp(line, "listen", 6)) {
		struct rdma_cm_id *listener;
		need(!rdma_create_id(events, &listener, NULL, RDMA_PS_TCP), "rdma_create_id");
		need(!rdma_bind_addr(listener, (void *)&address) && !rdma_listen(listener, 0), "rdma_listen");
	} else if (sscanf(line, "accept %d", &n) == 1) {
		ids[n] = expect(RDMA_CM_EVENT_CONNECT_REQUEST);
		create_qp(n);
		need(!rdma_accept(ids[n], &terms), "rdma_accept");
	} else if (sscanf(line, "connect %d %31s", &n, text) == 2) {
		address.sin_addr.s_addr = inet_addr(text);
		need(!rdma_create_id(events, &ids[n], NULL, RDMA_PS_TCP), "rdma_create_id");
		need(!rdma_resolve_addr(ids[n], NULL, (void *)&address, PATIENCE_MS), "rdma_resolve_addr");
		expect(RDMA_CM_EVENT_ADDR_RESOLVED);
		need(!rdma_resolve_route(ids[n], PATIENCE_MS), "rdma_resolve_route");
		expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
		create_qp(n);
		need(!rdma_connect(ids[n], &terms), "rdma_connect");
	} else if (sscanf(line, "send %d", &n) == 1) {
		struct ibv_send_wr *bad, wr = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
		struct ibv_wc wc;
		need(!ibv_post_send(ids[n]->qp, &wr, &bad), "ibv_post_send");
		while (!ibv_poll_cq(ids[n]->send_cq, 1, &wc))
			usleep(1000);
		return ibv_wc_status_str(wc.status);
	} else if (sscanf(line, "disconnect %d", &n) == 1) {
		need(!rdma_disconnect(ids[n]), "rdma_disconnect");
	} else if (sscanf(line, "event %d", &ms) == 1) {
		struct rdma_cm_event e;
		if (!next_event(&e, ms))
			return "none";
		snprintf(answer, sizeof answer, "%ld %s %d", (long)e.id->context, rdma_event_str(e.event), e.status);
		return answer;
	} else if (sscanf(line, "destroy %d %d", &n, &ms) == 2) {
		need(!pthread_create(&thread, NULL, destroy, ids[n]), "pthread_create");
		for (; pthread_tryjoin_np(thread, NULL); ms -= 10) {
			if (ms <= 0)
				return "waits";
			usleep(10000);
		}
	} else if (!strncmp(line, "join", 4)) {
		pthread_join(thread, NULL);
	} else {
		need(false, line);
	}
	return "done";
}

int main(void) {
	char line[80];
	setlinebuf(stdout);
	need((events = rdma_create_event_channel()), "rdma_create_event_channel");
	while (fgets(line, sizeof line, stdin))
		puts(step(line));
}
