package main

import "golang.org/x/sys/unix"

// foregroundGroup returns the process group that has the terminal on standard input, or 0.
func foregroundGroup() int {
	group, _ := unix.IoctlGetUint32(unix.Stdin, unix.TIOCGPGRP) // it may be no terminal
	return int(group)
}
