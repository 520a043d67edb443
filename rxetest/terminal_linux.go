package rxetest

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// openTerminal is [os.Pipe] with a pseudo-terminal, which passes its bytes unchanged.
func openTerminal() (r, w *os.File, err error) {
	if r, err = os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0); err != nil {
		return nil, nil, err
	}
	conn, err := r.SyscallConn() // Fd would keep Close from ending a Read
	var number uint32
	if err == nil {
		_ = conn.Control(func(fd uintptr) { number, err = prepareTerminal(int(fd)) }) // it fails only after Close
	}
	if err == nil {
		w, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	}
	if err != nil {
		return nil, nil, errors.Join(fmt.Errorf("making a terminal: %w", err), r.Close())
	}
	return r, w, nil
}

func prepareTerminal(fd int) (number uint32, err error) {
	settings, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil {
		return 0, err
	}
	settings.Oflag &^= unix.OPOST
	number, err = unix.IoctlGetUint32(fd, unix.TIOCGPTN)
	return number, errors.Join(err, unix.IoctlSetTermios(fd, unix.TCSETS, settings), unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
}
