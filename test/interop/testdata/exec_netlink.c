// exec_netlink fork      checks that ibv_fork_init takes no pages from a child
// exec_netlink many CMD  runs CMD while it holds 5,000 regions
// exec_netlink raw       uses netlink sockets without a library
#include <errno.h>
#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define NEED(x) do { if (!(x)) { printf("line %d: %s: %m\n", __LINE__, #x); exit(1); } } while (0)

static char page[4096] __attribute__((aligned(4096)));

static void register_regions(int n)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	NEED(list && list[0] && ibv_get_device_index(list[0]) >= 0);
	struct ibv_context *context = ibv_open_device(list[0]);
	NEED(context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	while (n--)
		NEED(pd && ibv_reg_mr(pd, page, 100, 0));
}

static void fork_after_init(void)
{
	int status;
	NEED(ibv_is_fork_initialized() == IBV_FORK_UNNEEDED || !ibv_fork_init()); // as newer releases check by themselves
	page[2048] = 7;
	register_regions(1);
	if (!fork())
		_exit(*(volatile char *)&page[2048]);
	NEED(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) == 7);
}

static void raw(void)
{
	struct nlmsghdr request = {sizeof request, RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET), NLM_F_REQUEST, 9};
	struct { struct nlmsghdr header; int error; char rest[4096]; } reply;
	int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_RDMA);
	NEED(send(fd, &request, sizeof request, 0) == sizeof request); // which binds the socket
	NEED(recv(fd, &reply, sizeof reply, 0) > 0 && reply.header.nlmsg_type == request.nlmsg_type && reply.header.nlmsg_seq == 9);
	request.nlmsg_type += 500;
	NEED(send(fd, &request, sizeof request, 0) == sizeof request);
	NEED(recv(fd, &reply, sizeof reply, 0) > 0 && reply.header.nlmsg_type == NLMSG_ERROR && reply.error == -EINVAL);
	NEED(send(fd, (void *)8, sizeof request, 0) < 0 && errno == EFAULT);

	// The program's own sockets work as before.
	int pair[2], own = socket(AF_NETLINK, SOCK_RAW, NETLINK_USERSOCK);
	struct sockaddr_nl self = {AF_NETLINK};
	socklen_t size = sizeof self;
	NEED(!bind(own, (void *)&self, size) && !getsockname(own, (void *)&self, &size));
	NEED(sendto(own, "own", 3, 0, (void *)&self, size) == 3 && recv(own, &reply, sizeof reply, 0) == 3);
	NEED(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair) && send(pair[0], "pair", 4, 0) == 4 && recv(pair[1], &reply, sizeof reply, 0) == 4);
}

int main(int argc, char **argv)
{
	if (argc == 3 && !strcmp(argv[1], "many")) {
		register_regions(5000);
		return system(argv[2]) != 0;
	}
	NEED(argc == 2);
	strcmp(argv[1], "fork") ? raw() : fork_after_init();
	puts("done");
	return 0;
}
