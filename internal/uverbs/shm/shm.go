// Package shm is the memory file of a context, which holds its rings and its doorbells.
package shm

// AnyFile stands for every file of a [Watcher] that has lost track of which were written to.
const AnyFile = -1
