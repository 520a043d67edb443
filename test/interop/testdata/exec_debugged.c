// exec_debugged uses everything that gorxe exec intercepts or edits in a process, for
// the debuggers and checkers that do the same: device discovery, CM commands and events,
// verbs, the doorbell, fork, and the unmapping of a registered region.
// With the argument "overflow" it ends by reading past a heap block.
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(x) do { if (!(x)) { fprintf(stderr, "line %d: %s: %s\n", __LINE__, #x, strerror(errno)); exit(3); } } while (0)

enum { SIZE = 1 << 16 };

static struct rdma_event_channel *channel;
static struct rdma_cm_id *listener, *client, *server;

static struct rdma_cm_id *await(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	MUST(!rdma_get_cm_event(channel, &event) && event->event == type);
	struct rdma_cm_id *id = event->id;
	MUST(!rdma_ack_cm_event(event));
	return id;
}

static void create_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .sq_sig_all = 1, .cap = { 4, 4, 1, 1 } };

	MUST(!rdma_create_qp(id, NULL, &init));
}

static void connect_to_self(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };

	MUST(channel = rdma_create_event_channel());
	MUST(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) && !rdma_create_id(channel, &client, NULL, RDMA_PS_TCP));
	MUST(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 1));
	address.sin_port = rdma_get_src_port(listener);
	MUST(!rdma_resolve_addr(client, NULL, (struct sockaddr *)&address, 60000));
	await(RDMA_CM_EVENT_ADDR_RESOLVED);
	MUST(!rdma_resolve_route(client, 60000));
	await(RDMA_CM_EVENT_ROUTE_RESOLVED);
	create_qp(client);
	MUST(!rdma_connect(client, NULL));
	server = await(RDMA_CM_EVENT_CONNECT_REQUEST);
	create_qp(server);
	MUST(!rdma_accept(server, NULL));
	await(RDMA_CM_EVENT_ESTABLISHED);
	await(RDMA_CM_EVENT_ESTABLISHED);
}

static char *map(void *at)
{
	char *p = mmap(at, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);

	MUST(p != MAP_FAILED);
	return p;
}

static enum ibv_wc_status write_to(struct ibv_mr *target, struct ibv_mr *source)
{
	struct ibv_wc wc;

	MUST(!rdma_post_write(client, NULL, source->addr, source->length, source, 0, (uintptr_t)target->addr, target->rkey));
	MUST(rdma_get_send_comp(client, &wc) == 1);
	return wc.status;
}

static void fork_and_unmap(char *region)
{
	int status;
	pid_t child = fork();

	if (child == 0)
		_exit(munmap(region, SIZE) != 0);
	MUST(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv)
{
	// valgrind has then translated mmap and munmap before gorxe sees the process.
	MUST(!munmap(map(NULL), SIZE));
	char *text = strdup("hello"), *region = map(NULL);
	struct ibv_mr *source, *target;

	setvbuf(stdout, NULL, _IOLBF, 0);
	connect_to_self();
	MUST(source = rdma_reg_msgs(client, text, strlen(text) + 1));
	MUST(target = rdma_reg_write(server, region, SIZE));
	fork_and_unmap(region);
	MUST(write_to(target, source) == IBV_WC_SUCCESS && !strcmp(region, "hello"));

	MUST(!munmap(region, SIZE));
	map(region);
	write_to(target, source);
	printf("the new mapping is %s\n", region[0] ? "overwritten" : "intact");

	MUST(!rdma_dereg_mr(source) && !rdma_dereg_mr(target));
	rdma_destroy_ep(client);
	rdma_destroy_ep(server);
	rdma_destroy_ep(listener);
	rdma_destroy_event_channel(channel);
	if (argc > 1 && !strcmp(argv[1], "overflow"))
		printf("%d\n", text[strlen(text) + argc]);
	free(text);
	puts("done");
	return 0;
}
