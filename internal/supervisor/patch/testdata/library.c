// A library whose imports the tests hook.
#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

const char *constant(void) { return "a constant to find"; }

static int result(long n) { return n < 0 ? -errno : n; }

int call_dup(int fd) { return result(dup(fd)); }
int call_write(int fd) { return result(write(fd, "12345", 5)); }
int call_listen(int fd) { return result(listen(fd, 1)); }
