// Package shm is the system calls behind the two descriptors that a supervisor
// lends: the memory file of a context's rings, and a program's memory.
package shm

// AnyFile stands for every file of a [Watcher] that has lost track of which were written to.
const AnyFile = -1
