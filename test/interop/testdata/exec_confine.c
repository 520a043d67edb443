// exec_confine runs a program under a seccomp policy that refuses some calls.
//
//   container    namespaces, mounts, kcmp and pidfd_getfd, as Docker's default does
//   no-seccomp   the seccomp call
//   old-kernel   the same, as a kernel that does not know the flags
//   no-memory    process_vm_readv
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct sock_filter code[32] = { BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)) };
static unsigned short length = 1;

#define EMIT(...) (code[length++] = (struct sock_filter)__VA_ARGS__)

static void refuse(int call, int error)
{
	EMIT(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
	EMIT(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error));
}

int main(int argc, char **argv)
{
	if (argc < 3)
		return 2;
	if (!strcmp(argv[1], "no-seccomp")) {
		refuse(SYS_seccomp, EPERM);
	} else if (!strcmp(argv[1], "old-kernel")) {
		refuse(SYS_seccomp, EINVAL);
	} else if (!strcmp(argv[1], "no-memory")) {
		refuse(SYS_process_vm_readv, EPERM);
	} else if (!strcmp(argv[1], "container")) {
		refuse(SYS_unshare, EPERM);
		refuse(SYS_mount, EPERM);
		refuse(SYS_kcmp, EPERM);
		refuse(SYS_pidfd_getfd, EPERM);
		refuse(SYS_clone3, ENOSYS);
		EMIT(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 0, 3));
		EMIT(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])));
		EMIT(BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, CLONE_NEWNS | CLONE_NEWUSER, 0, 1));
		EMIT(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM));
	} else {
		return 2;
	}
	EMIT(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
	if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ length, code }))
		execvp(argv[2], argv + 2);
	perror(argv[2]);
	return 2;
}
