package remote

import (
	"net"
	"os"

	"golang.org/x/sys/unix"
)

func rights(f *os.File) []byte { return unix.UnixRights(int(f.Fd())) }

// readWithDescriptor keeps the first descriptor that comes with the bytes.
func readWithDescriptor(conn *net.UnixConn, b []byte) (n int, f *os.File, err error) {
	control := make([]byte, unix.CmsgSpace(4))
	n, size, _, _, err := conn.ReadMsgUnix(b, control)
	if err != nil {
		return 0, nil, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:size])
	for _, m := range messages {
		fds, _ := unix.ParseUnixRights(&m)
		for _, fd := range fds {
			if f == nil {
				f = os.NewFile(uintptr(fd), "a program's descriptor")
			} else {
				_ = unix.Close(fd)
			}
		}
	}
	return n, f, nil
}
