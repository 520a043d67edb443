package link

import "golang.org/x/sys/unix"

// descriptor is a socket that Go's poller does not know.
type descriptor int

// Close must be called once.
func (d descriptor) Close() error { return unix.Close(int(d)) }

// newSocket returns a socket of the current thread's namespace once setup has accepted it.
func newSocket(family, kind int, setup func(fd int) error) (descriptor, error) {
	return newProtocolSocket(family, kind, 0, setup)
}

func newProtocolSocket(family, kind, protocol int, setup func(fd int) error) (descriptor, error) {
	fd, err := unix.Socket(family, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return -1, err
	}
	if err := setup(fd); err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return descriptor(fd), nil
}

// withSocket lends use a socket of the current thread's namespace.
func withSocket(family, kind int, use func(fd int) error) error {
	d, err := newSocket(family, kind, use)
	if err != nil {
		return err
	}
	return d.Close()
}
