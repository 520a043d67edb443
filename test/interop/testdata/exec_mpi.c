// exec_mpi is an MPI job that checks every byte and value that it receives.
// Rank 0 prints "checked" at the end. The argument "one-sided" adds windows.
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank, ranks, next, previous;

#define MUST(x) do { if (!(x)) { fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #x); MPI_Abort(MPI_COMM_WORLD, 3); } } while (0)

static uint8_t byte_at(size_t i, int seed)
{
	return ((uint32_t)i + seed * 7919u) * 2654435761u >> 24;
}

static void fill(uint8_t *p, size_t size, int seed)
{
	for (size_t i = 0; i < size; i++)
		p[i] = byte_at(i, seed);
}

static int holds(const uint8_t *p, size_t size, int seed)
{
	for (size_t i = 0; i < size; i++)
		if (p[i] != byte_at(i, seed))
			return 0;
	return 1;
}

// ring covers the eager and the rendezvous protocols. Each round has new buffers,
// often at the old addresses, which the library's registration cache must notice.
static void ring(void)
{
	static const size_t sizes[] = { 0, 1, 63, 4097, 65536, 1 << 20 };

	for (int round = 0; round < 3; round++) {
		for (size_t s = 0; s < sizeof(sizes) / sizeof(*sizes); s++) {
			size_t size = sizes[s];
			uint8_t *out = malloc(size + 1), *in = calloc(size + 1, 1);

			fill(out, size, round * ranks + rank);
			MPI_Sendrecv(out, size, MPI_BYTE, next, s, in, size, MPI_BYTE, previous, s, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			MUST(holds(in, size, round * ranks + previous) && in[size] == 0);
			free(out);
			free(in);
		}
	}
}

static void collectives(void)
{
	enum { COUNT = 20000, PART = 30001 };
	static long values[COUNT];
	uint8_t *out = malloc(PART * ranks), *in = malloc(PART * ranks);

	for (long i = 0; i < COUNT; i++)
		values[i] = i * (rank + 1);
	MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (long i = 0; i < COUNT; i++)
		MUST(values[i] == i * ranks * (ranks + 1) / 2);

	for (int to = 0; to < ranks; to++)
		fill(out + to * PART, PART, rank * ranks + to);
	MPI_Alltoall(out, PART, MPI_BYTE, in, PART, MPI_BYTE, MPI_COMM_WORLD);
	for (int from = 0; from < ranks; from++)
		MUST(holds(in + from * PART, PART, from * ranks + rank));
	free(out);
	free(in);
}

static void one_sided(void)
{
	enum { SIZE = 200000, ADDS = 10 };
	static uint8_t out[SIZE], back[SIZE];
	struct { long counter; uint8_t data[SIZE]; } *mine = calloc(1, sizeof(*mine));
	long one = 1, seen, last = -1;
	MPI_Win win;

	fill(out, SIZE, rank);
	MPI_Win_create(mine, sizeof(*mine), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
	MPI_Win_fence(0, win);
	MPI_Put(out, SIZE, MPI_BYTE, next, sizeof(long), SIZE, MPI_BYTE, win);
	MPI_Win_fence(0, win);
	MUST(holds(mine->data, SIZE, previous));
	MPI_Get(back, SIZE, MPI_BYTE, next, sizeof(long), SIZE, MPI_BYTE, win);
	MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
	MUST(holds(back, SIZE, rank));

	MPI_Win_lock_all(0, win);
	for (int i = 0; i < ADDS; i++, last = seen) {
		MPI_Fetch_and_op(&one, &seen, MPI_LONG, 0, 0, MPI_SUM, win);
		MPI_Win_flush(0, win);
		MUST(seen > last);
	}
	MPI_Win_unlock_all(win);
	MPI_Win_free(&win);
	MUST(mine->counter == (rank == 0 ? ADDS * ranks : 0));
	free(mine);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MUST(ranks > 1);
	next = (rank + 1) % ranks;
	previous = (rank + ranks - 1) % ranks;
	ring();
	collectives();
	if (argc > 1 && !strcmp(argv[1], "one-sided"))
		one_sided();
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		puts("checked");
	return MPI_Finalize();
}
