// What the two programs of the differential test share.
//
// usage: PROGRAM IPV4 IPV6 [SCENARIO [SEED]]
//
// Run it as root. The addresses are eth0's. Each run of a scenario is a process of its own, and prints
//
//	# SCENARIO SEED
//	CALL ARGUMENTS -> RESULT KEY=VALUE...
//
// A line holds nothing that depends on the host, such as an address, a key or a QP number.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/capability.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

// need ends the run if its set-up fails.
#define need(condition) \
	do { \
		if (!(condition)) { \
			printf("BROKEN line %d -> %s\n", __LINE__, error_name(errno)); \
			exit(0); \
		} \
	} while (0)

// patience is how many seconds a run waits for what must come.
enum { patience = 30 };

static const char *own_ipv4, *own_ipv6;
static int seed;
static uint64_t random_state;

static uint32_t below(uint32_t n)
{
	random_state = random_state * 6364136223846793005u + 1442695040888963407u;
	return (random_state >> 33) % n;
}

static bool one_in(uint32_t n) { return below(n) == 0; }

#define any_of(...) ((long[]){__VA_ARGS__}[below(COUNT(((long[]){__VA_ARGS__})))])

// mostly returns the first value, or once in n times any of the others.
#define mostly(n, usual, ...) (one_in(n) ? any_of(__VA_ARGS__) : (usual))

static const char *error_name(int number)
{
	enum { kernel_not_supported = 524 };
	if (number == kernel_not_supported)
		return "ENOTSUPP";
	return number ? strerrorname_np(abs(number)) ?: "unknown" : "ok";
}

// outcome names the result of a call that returns 0, an error number, or -1 with errno.
static const char *outcome(int result) { return error_name(result == -1 ? errno : result); }

static uint32_t checksum(const void *data, size_t size)
{
	uint32_t sum = 0;
	for (size_t i = 0; i < size; i++)
		sum = sum * 31 + ((const uint8_t *)data)[i];
	return sum;
}

// await_idle returns once nothing else wants to run, if $DIFFERENTIAL_ALONE says that the machine
// has no other work. The kernel's workers can lag behind packets that were sent later.
static void await_idle(void)
{
	static int load;
	if (!getenv("DIFFERENTIAL_ALONE"))
		return;
	need((load = load ?: open("/proc/loadavg", O_RDONLY)) > 0);
	for (char text[64] = ""; pread(load, text, sizeof text - 1, 0) > 0 && !strstr(text, " 1/");)
		usleep(100);
}

// in_child runs f in a new process, and waits for it.
static void in_child(void (*f)(void))
{
	int status;
	fflush(stdout);
	pid_t child = fork();
	if (child == 0) {
		f();
		exit(0);
	}
	need(child > 0 && waitpid(child, &status, 0) == child);
	if (status)
		printf("BROKEN process -> status=%#x\n", status);
}

static void drop_capabilities(void)
{
	struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct none[2] = {};
	need(syscall(SYS_capset, &header, none) == 0);
}

static const struct scenario {
	const char *name;
	void (*run)(void);
	int seeds;
	bool privileged; // it keeps the capabilities of root
} *scenario;

static void run_scenario(void)
{
	random_state = seed * 0x9e3779b97f4a7c15u;
	if (!scenario->privileged)
		drop_capabilities();
	scenario->run();
}

// run_scenarios is main. $DIFFERENTIAL_ROUNDS multiplies the number of seeds.
static int run_scenarios(const struct scenario *all, size_t count, int argc, char **argv)
{
	if (argc < 3) {
		fprintf(stderr, "usage: %s IPV4 IPV6 [SCENARIO [SEED]]\n", argv[0]);
		return 2;
	}
	own_ipv4 = argv[1], own_ipv6 = argv[2];
	int rounds = atoi(getenv("DIFFERENTIAL_ROUNDS") ?: "1");
	for (scenario = all; scenario < all + count; scenario++) {
		int first = 1, last = scenario->seeds > 1 ? scenario->seeds * rounds : 1;
		if (argc > 4)
			first = last = atoi(argv[4]);
		for (seed = first; seed <= last && (argc < 4 || !strcmp(argv[3], scenario->name)); seed++) {
			printf("# %s %d\n", scenario->name, seed);
			in_child(run_scenario);
		}
	}
	return 0;
}
