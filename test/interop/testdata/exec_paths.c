// A program, or with -DLIBRARY a library, that looks at the device's paths before
// any call of libibverbs. It prints a line for each way that fails. The program
// loads the library that its argument names, twice.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef LIBRARY
#define WHO "library"
#else
#define WHO "program"
#endif

char writable[] = "/sys/class/infiniband_verbs/abi_version";

static void need(int ok, const char *what)
{
	if (!ok)
		printf(WHO " fails: %s\n", what);
}

static int lists(const char *path, const char *prefix)
{
	int found = 0;
	DIR *dir = opendir(path);
	for (struct dirent *e; dir && (e = readdir(dir));)
		found |= !strncmp(e->d_name, prefix, strlen(prefix));
	if (dir)
		closedir(dir);
	return found;
}

// The compiler builds these from pieces, some of which it shares.
static void copies(void)
{
	char class[64] = "/sys/class/infiniband/", net[64] = "/sys/class/net/", nodes[32] = "/dev/infiniband", device[64];
	strcpy(device, "/sys/class/infiniband/rxe0");
	need(lists(class, "rxe0"), "an array with the class");
	need(lists(net, "lo"), "an array with another class");
	need(lists(nodes, "uverbs"), "an array with the nodes");
	need(lists(device, "ports"), "a copy of the device's path");
}

__attribute__((constructor)) static void look(void)
{
	char path[128];
	struct stat st;
	need(lists("/sys/class/infiniband", "rxe0"), "listing the class");
	need(lists("/dev/infiniband/", "rdma_cm"), "listing the nodes");
	snprintf(path, sizeof path, "/sys/class/infiniband/%s/ports/%d/state", "rxe0", 1);
	need(!access(path, R_OK), "a format");
	need(!access(writable, R_OK), "a variable");
	need(!stat("/dev/infiniband/rdma_cm", &st) && S_ISCHR(st.st_mode), "stat of a node");
	copies();
	printf(WHO " has looked\n");
}

#ifndef LIBRARY
int main(int argc, char **argv)
{
	if (argc < 2)
		return 0;
	// A linker maps its inputs like this, and must find them as they are.
	struct stat st;
	int fd = open(argv[1], O_RDONLY);
	fstat(fd, &st);
	char *mapped = mmap(NULL, st.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
	char *shared = mmap(NULL, st.st_size, PROT_READ, MAP_SHARED, fd, 0);
	for (int i = 0; i < 2; i++) {
		void *library = dlopen(argv[1], RTLD_NOW);
		need(library && !dlclose(library), "dlopen");
	}
	need(!memcmp(mapped, shared, st.st_size), "a file that is mapped as data");
	return 0;
}
#endif
