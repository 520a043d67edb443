// Loads the library in its argument. For each line "FUNCTION N" of its input it prints the
// function's result. Descriptors 100 and 101 are a pipe, 102 is a TCP and 103 a UDP socket.
#include <dlfcn.h>
#include <netinet/in.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
	void *library = dlopen(argv[1], RTLD_LAZY);
	int ends[2], n;
	char name[32];
	if (!library || pipe(ends)) return 1;
	dup2(ends[0], 100), dup2(ends[1], 101);
	dup2(socket(AF_INET, SOCK_STREAM, 0), 102), dup2(socket(AF_INET, SOCK_DGRAM, 0), 103);
	setbuf(stdout, NULL);
	printf("%ld\n", (long)dlsym(library, "call_write"));
	while (scanf("%31s %d", name, &n) == 2) printf("%d\n", ((int (*)(int))dlsym(library, name))(n));
}
