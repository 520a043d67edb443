//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/supervisor/patch"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/internal/uverbs/nldev"
)

// A program that asks for an RDMA netlink socket gets one of standIn, on which all but
// sending to the kernel just works. Its sends are intercepted, and the answers come
// from another socket of that protocol. The supervisor keeps nothing between requests.
const standIn = unix.NETLINK_USERSOCK

// openNetlink answers the request for an RDMA netlink socket. If it fails, libibverbs goes to sysfs.
func (p *Process) openNetlink(c *call) error {
	unmarked := markSends(thread(c.tid))
	if unmarked != nil && !p.numbers.cover(c) {
		return unmarked
	}
	fd, err := unix.Socket(unix.AF_NETLINK, int(c.args[1])|unix.SOCK_CLOEXEC, standIn)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer closeFD(fd)
	var number int
	if unmarked == nil {
		number, err = c.give(fd, -1)
	} else {
		number, err = p.place(c, fd, p.numbers.Channels)
	}
	if err == nil {
		c.succeed(number)
	}
	return err
}

// markSends hooks the netlink libraries and the object that asks for the socket, or if that is not known, all.
func markSends(t thread) error {
	process, err := patch.Open(int(t))
	if err != nil {
		return err
	}
	defer process.Close()
	senders := slices.DeleteFunc(slices.Clone(process.Objects), func(o *patch.Object) bool {
		return !o.Imports("sendmsg") && !o.Imports("sendto") && !o.Imports("send")
	})
	from := returnAddress(t, process)
	asks := func(o *patch.Object) bool {
		_, ok := o.TextAt(from)
		return ok
	}
	if slices.ContainsFunc(senders, asks) {
		senders = slices.DeleteFunc(senders, func(o *patch.Object) bool {
			name := filepath.Base(o.Path)
			return !asks(o) && !strings.HasPrefix(name, "libnl-3") && !strings.HasPrefix(name, "libmnl")
		})
	}
	if len(senders) == 0 {
		return errors.New("it does not send through a shared C library")
	}
	ours := patch.SocketProtocol(standIn)
	send := []patch.Arg{patch.Param(0), patch.Param(1), patch.Param(2), patch.Param(3), patch.Const(0), patch.Const(0)}
	for _, o := range senders {
		if err := errors.Join(
			o.Hook("sendmsg", patch.Call{Number: unix.SYS_SENDMSG, If: ours}),
			o.Hook("sendto", patch.Call{Number: unix.SYS_SENDTO, If: ours}),
			o.Hook("send", patch.Call{Number: unix.SYS_SENDTO, Args: send, If: ours})); err != nil {
			return err
		}
		// No signal fails its later sockets, if there is room for one more stub.
		_ = o.Hook("socket", patch.Call{Number: unix.SYS_SOCKET, If: patch.Equals(2, unix.NETLINK_RDMA)})
	}
	return nil
}

// returnAddress returns the top of the stack of a thread in a system call, which on
// amd64 is where a simple wrapper of the C library returns to.
func returnAddress(t thread, process *patch.Process) uint64 {
	var top [8]byte
	if fields := strings.Fields(t.read("syscall")); len(fields) > 2 {
		sp, _ := strconv.ParseUint(fields[len(fields)-2], 0, 64)
		_ = process.Read(sp, top[:])
	}
	addr, _ := abi.Decode[uint64](top[:])
	return addr
}

// sendNetlink answers a send, if it is one to the kernel on a socket of standIn.
func (p *Process) sendNetlink(c *call) {
	t := thread(c.tid)
	datagram, ok := readDatagram(c)
	var port uint32
	if ok {
		port, ok = t.netlinkPort(uint32(c.args[0]))
	}
	if !ok {
		c.decline()
		return
	}
	client := nldev.Client{
		Port: port, Devices: p.tree.netlinkDevices(), CM: nldev.Node{Name: cmNode, Number: cmRdev},
		Admin: sync.OnceValue(func() bool { return t.Capable(unix.CAP_NET_ADMIN) }),
		Refused: func() {
			p.warn(t, "cannot add, change or delete an RDMA device or its settings through netlink: gorxe exec provides the devices, as its flags say")
		},
	}
	replies := client.Answer(datagram)
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, standIn)
	if err != nil {
		p.warn(t, "gets no answer from RDMA netlink: %v", explainExhaustion(err))
		c.fail(unix.ENOBUFS)
		return
	}
	defer closeFD(fd)
	// As in the kernel, what fits is queued before the call returns, and the rest as the program reads.
	replies = deliver(fd, port, replies, unix.MSG_DONTWAIT)
	const mostUnread = 64 // each takes a thread
	defer p.unreadDumps.Add(-1)
	if p.unreadDumps.Add(1) > mostUnread && len(replies) > 0 {
		c.fail(unix.ENOBUFS)
		return
	}
	c.succeed(len(datagram))
	_ = unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &unix.Timeval{Sec: 1})
	for len(replies) > 0 {
		select {
		case <-p.stopping:
			return
		default:
			replies = deliver(fd, port, replies, 0)
		}
	}
}

// deliver returns the datagrams for which the socket at port has no room yet.
func deliver(fd int, port uint32, datagrams [][]byte, flags int) [][]byte {
	for i, d := range datagrams {
		err := unix.Sendto(fd, d, flags, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Pid: port})
		if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
			return datagrams[i:]
		}
		if err != nil { // it is closed
			break
		}
	}
	return nil
}

// readDatagram copies what a call sends to the kernel. It leaves other destinations, and
// every mistake in the call, to the real socket.
func readDatagram(c *call) (datagram []byte, ok bool) {
	const longest, mostParts = 64 << 10, 1024
	type part struct{ Addr, Size uint64 }
	parts, to := []part{{c.args[1], c.args[2]}}, part{c.args[4], uint64(uint32(c.args[5]))}
	if c.number == unix.SYS_SENDMSG {
		var raw [32]byte
		err := c.read(c.args[1], raw[:])
		header, _ := abi.Decode[struct{ Name, Vector part }](raw[:])
		if err != nil || header.Vector.Size > mostParts {
			return nil, false
		}
		vector := make([]byte, header.Vector.Size*unix.SizeofIovec)
		if c.read(header.Vector.Addr, vector) != nil {
			return nil, false
		}
		parts, to = nil, part{header.Name.Addr, uint64(uint32(header.Name.Size))}
		for b := range slices.Chunk(vector, unix.SizeofIovec) {
			one, _ := abi.Decode[part](b)
			parts = append(parts, one)
		}
	}
	if to.Addr != 0 && to.Size != 0 {
		var raw [unix.SizeofSockaddrNetlink]byte
		err := c.read(to.Addr, raw[:])
		addr, _ := abi.Decode[unix.RawSockaddrNetlink](raw[:])
		if err != nil || to.Size < uint64(len(raw)) || addr.Family != unix.AF_NETLINK || addr.Pid != 0 || addr.Groups != 0 {
			return nil, false
		}
	}
	for _, one := range parts {
		if one.Size > longest-uint64(len(datagram)) {
			return nil, false
		}
		start := len(datagram)
		if datagram = append(datagram, make([]byte, one.Size)...); c.read(one.Addr, datagram[start:]) != nil {
			return nil, false
		}
	}
	return datagram, len(datagram) > 0
}

// netlinkPort returns the port of a thread's socket, if that is of standIn and in the supervisor's network namespace.
func (t thread) netlinkPort(fd uint32) (port uint32, ok bool) {
	socket, err := t.descriptor(fd)
	if err != nil {
		return 0, false
	}
	if port, ok = boundPort(socket); !ok {
		t.bindNetlink(fd)
		port, ok = boundPort(socket)
	}
	return port, ok
}

func boundPort(socket inode) (port uint32, ok bool) {
	table, _ := os.ReadFile("/proc/thread-self/net/netlink")
	for line := range strings.Lines(string(table)) {
		if f := strings.Fields(line); len(f) > 3 && f[1] == fmt.Sprint(standIn) && f[len(f)-1] == fmt.Sprint(socket.ino) {
			n, err := strconv.ParseUint(f[2], 10, 32)
			return uint32(n), err == nil
		}
	}
	return 0, false
}

// bindNetlink gives a socket a port, as its first send would. The libraries bind
// theirs, so they do not depend on a policy that allows pidfd_getfd.
func (t thread) bindNetlink(fd uint32) {
	process, err := unix.PidfdOpen(t.pid(), 0)
	if err != nil {
		return
	}
	defer closeFD(process)
	socket, err := unix.PidfdGetfd(process, int(fd), 0)
	if err != nil {
		return
	}
	defer closeFD(socket)
	if family, _ := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_DOMAIN); family == unix.AF_NETLINK {
		_ = unix.Bind(socket, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	}
}
