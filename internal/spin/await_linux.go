package spin

import "golang.org/x/sys/unix"

// Await blocks its thread in poll(2) until a descriptor is ready or a signal arrives.
//
// The first wait is short. Go 1.26 can miss a goroutine that enters a system call just
// as a collection stops the world, and all others then wait until that call returns, for
// up to a minute. A collection is far less likely to begin once the thread has been idle.
func Await(fds []unix.PollFd) (int, error) {
	const firstWait = 20 // ms
	if n, err := unix.Poll(fds, firstWait); n != 0 {
		return n, err
	}
	return unix.Poll(fds, -1)
}
