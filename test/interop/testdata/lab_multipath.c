// lab_multipath writes numbers into a server's memory over two connections in turn, and
// repeats on the other one whatever fails.
//
//	lab_multipath                       the server, which checks that all have come
//	lab_multipath ADDRESS ADDRESS       the client
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(x) do { if (!(x)) { perror(#x); exit(1); } } while (0)

enum { PATHS = 2, NUMBERS = 200 };

struct target {
	uint64_t addr;
	uint32_t rkey;
};

static volatile uint32_t numbers[NUMBERS];

static struct rdma_cm_id *endpoint(const char *node)
{
	struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP, .ai_flags = node ? 0 : RAI_PASSIVE }, *info;
	struct ibv_qp_init_attr attr = { .cap = { 1, 1, 1, 1, sizeof(uint32_t) }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };
	struct rdma_cm_id *id;

	MUST(!rdma_getaddrinfo(node ? node : "0.0.0.0", "7500", &hints, &info));
	MUST(!rdma_create_ep(&id, info, NULL, &attr));
	return id;
}

static void serve(void)
{
	struct rdma_cm_id *listener = endpoint(NULL), *id;

	MUST(!rdma_listen(listener, PATHS));
	for (int path = 0; path < PATHS; path++) {
		struct ibv_mr *mr;

		MUST(!rdma_get_request(listener, &id));
		MUST(mr = rdma_reg_write(id, (void *)numbers, sizeof(numbers)));
		struct target target = { (uintptr_t)numbers, mr->rkey };
		MUST(!rdma_accept(id, &(struct rdma_conn_param){ .private_data = &target, .private_data_len = sizeof(target) }));
		printf("path %d is on %s\n", path, ibv_get_device_name(id->verbs->device));
	}
	while (!numbers[NUMBERS - 1])
		usleep(1000);
	for (uint32_t i = 0; i < NUMBERS; i++)
		MUST(numbers[i] == i + 1);
	puts("all numbers have come");
	fflush(stdout);
	pause(); // the last ACK may have to be sent again
}

static void send_all(char **addresses)
{
	struct rdma_cm_id *ids[PATHS];
	struct target targets[PATHS];
	int failed[PATHS] = { 0 };
	uint8_t timeout = 16; // 0.27 s

	for (int path = 0; path < PATHS; path++) {
		ids[path] = endpoint(addresses[path]);
		MUST(!rdma_set_option(ids[path], RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
		MUST(!rdma_connect(ids[path], &(struct rdma_conn_param){ .retry_count = 7 }));
		memcpy(&targets[path], ids[path]->event->param.conn.private_data, sizeof(*targets));
	}
	for (uint32_t n = 1; n <= NUMBERS;) {
		int path = failed[n % PATHS] ? (n + 1) % PATHS : n % PATHS;
		struct ibv_wc wc;

		MUST(!failed[path]);
		MUST(!rdma_post_write(ids[path], NULL, &n, sizeof(n), NULL, IBV_SEND_INLINE,
				      targets[path].addr + (n - 1) * sizeof(n), targets[path].rkey));
		MUST(rdma_get_send_comp(ids[path], &wc) == 1);
		if ((failed[path] = wc.status != IBV_WC_SUCCESS))
			printf("path %d has failed: %s\n", path, ibv_wc_status_str(wc.status));
		else
			n++;
	}
}

int main(int argc, char **argv)
{
	if (argc > PATHS)
		send_all(argv + 1);
	else
		serve();
	return 0;
}
