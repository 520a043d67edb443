// exec_tcp_lat measures as ib_send_lat does, but over TCP on loopback: two
// processes exchange 2 bytes, and it prints half the median round trip in µs.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { rounds = 5000 };

static double now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(void)
{
	struct sockaddr_in addr = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	socklen_t size = sizeof(addr);
	int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
	static double took[rounds];
	char b[2] = "";

	setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	if (bind(listener, (struct sockaddr *)&addr, size) || listen(listener, 1) || getsockname(listener, (struct sockaddr *)&addr, &size))
		return 1;
	if (fork() == 0) {
		int s = accept(listener, NULL, NULL);

		while (read(s, b, 2) == 2 && write(s, b, 2) == 2)
			;
		return 0;
	}
	int s = socket(AF_INET, SOCK_STREAM, 0);
	if (setsockopt(s, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) || connect(s, (struct sockaddr *)&addr, size))
		return 1;
	for (int i = 0; i < rounds; i++) {
		double start = now();

		if (write(s, b, 2) != 2 || read(s, b, 2) != 2)
			return 1;
		took[i] = now() - start;
	}
	qsort(took, rounds, sizeof(took[0]), compare);
	printf("%.2f\n", took[rounds / 2] / 2);
	return 0;
}
