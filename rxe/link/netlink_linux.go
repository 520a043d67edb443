package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netdev"
)

// dumpTries bounds the repeats of a listing that a concurrent change interrupts.
const dumpTries = 20

// tables reads the kernel's interfaces, routes and neighbours in one namespace.
type tables struct {
	// mu keeps close from running under a request, which would then go to a
	// socket in the wrong namespace.
	mu      sync.Mutex
	handle  *netlink.Handle // nil unless open
	sockets map[int]*nl.SocketHandle
}

// open makes the sockets in the current thread's namespace.
func (t *tables) open() error {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("open netlink: %w", err)
	}
	// A Handle can only list all neighbours, so single ones are asked for directly.
	socket, err := nl.GetNetlinkSocketAt(netns.None(), netns.None(), unix.NETLINK_ROUTE)
	if err != nil {
		handle.Close()
		return fmt.Errorf("open netlink: %w", err)
	}
	t.handle, t.sockets = handle, map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}
	return nil
}

func (t *tables) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.handle != nil {
		t.handle.Close()
		t.sockets[unix.NETLINK_ROUTE].Close()
		t.handle = nil
	}
}

// ask runs a request, again if it was an interrupted listing.
func ask[T any](t *tables, request func(*netlink.Handle) (T, error)) (answer T, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.handle == nil {
		return answer, net.ErrClosed
	}
	for range dumpTries {
		if answer, err = request(t.handle); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return answer, err
}

func (t *tables) links() ([]netlink.Link, error) {
	all, err := ask(t, (*netlink.Handle).LinkList)
	if err != nil {
		return nil, fmt.Errorf("list interfaces: %w", err)
	}
	return all, nil
}

func (t *tables) link(index int) (netlink.Link, error) {
	return ask(t, func(h *netlink.Handle) (netlink.Link, error) { return h.LinkByIndex(index) })
}

// holder returns the interface that has the address, or nil.
func (t *tables) holder(addr netip.Addr) (netlink.Link, error) {
	addrs, err := ask(t, func(h *netlink.Handle) ([]netlink.Addr, error) { return h.AddrList(nil, familyOf(addr)) })
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	for _, a := range addrs {
		if netdev.Addr(a.IP) == addr {
			return t.link(a.LinkIndex)
		}
	}
	return nil, nil //nolint:nilnil // nobody has it
}

func (t *tables) route(q netdev.Query) (netdev.Route, error) {
	return ask(t, func(h *netlink.Handle) (netdev.Route, error) { return netdev.FindRoute(h, q) })
}

// neighbour returns the kernel's entry for addr, which is zero if there is none.
func (t *tables) neighbour(index int, addr netip.Addr) (*netlink.Neigh, error) {
	answers, err := t.neighbourRequest(unix.RTM_GETNEIGH, 0, 0, index, addr)
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENODEV), err == nil && len(answers) == 0:
		return new(netlink.Neigh), nil
	case err != nil:
		return nil, fmt.Errorf("look up neighbour %v: %w", addr, err)
	}
	return netlink.NeighDeserialize(answers[0])
}

// useNeighbour has the kernel treat addr as if a packet were going there.
func (t *tables) useNeighbour(index int, addr netip.Addr) error {
	_, err := t.neighbourRequest(unix.RTM_NEWNEIGH, unix.NLM_F_CREATE|unix.NLM_F_ACK, unix.NTF_USE, index, addr)
	return err
}

func (t *tables) neighbourRequest(kind, flags int, entryFlags uint8, index int, addr netip.Addr) ([][]byte, error) {
	return ask(t, func(*netlink.Handle) ([][]byte, error) {
		request := nl.NewNetlinkRequest(kind, flags)
		request.Sockets = t.sockets
		request.AddData(&netlink.Ndmsg{Family: uint8(familyOf(addr)), Index: uint32(index), Flags: entryFlags})
		request.AddData(nl.NewRtAttr(unix.NDA_DST, addr.AsSlice()))
		return request.Execute(unix.NETLINK_ROUTE, 0)
	})
}
