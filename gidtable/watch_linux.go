package gidtable

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/roce"
)

const (
	// dumpTries bounds the attempts at a dump that changes keep interrupting.
	dumpTries = 50
	// retryPause is the wait after a failed recovery.
	retryPause = 50 * time.Millisecond
)

// netlinkSource reads link and address notifications from one socket, the only way
// to get them in order, and asks for dumps on another.
type netlinkSource struct {
	events  *nl.NetlinkSocket
	dumps   *nl.SocketHandle
	portID  uint32   // of the events socket
	base    int      // the interface's index
	mac     roce.MAC // from WatchConfig
	deliver func([]Event)
	// excluded is replaced, never changed.
	excluded atomic.Pointer[[]Exclusion]

	// Only the reading goroutine uses these.
	kernel    *kernelState
	delivered Model
	removed   bool // the base is gone, and a later interface may get its index

	closeOnce sync.Once
	closing   chan struct{}
	reader    sync.WaitGroup
	rawMu     sync.Mutex // keeps the events socket open while its bare descriptor is in use

	mu      sync.Mutex
	waiters map[uint32]chan struct{} // calls of sync, by their request's sequence number
}

func openSource(cfg WatchConfig, deliver func([]Event)) (*netlinkSource, error) {
	s := &netlinkSource{mac: cfg.MAC, deliver: deliver, closing: make(chan struct{}), waiters: map[uint32]chan struct{}{}}
	err := s.openSockets(cfg.Namespace)
	if err == nil {
		err = s.load()
	}
	if err == nil {
		s.base, err = s.kernel.findBase(cfg.Interface, cfg.MAC != roce.MAC{})
	}
	if err != nil {
		s.close()
		return nil, fmt.Errorf("interface %s: %w", cfg.Interface, err)
	}
	s.reconcile()
	s.reader.Go(s.read)
	return s, nil
}

func (s *netlinkSource) openSockets(path string) (err error) {
	ns := netns.None()
	if path != "" {
		if ns, err = netns.GetFromPath(path); err != nil {
			return fmt.Errorf("network namespace %s: %w", path, err)
		}
		defer func() { _ = ns.Close() }()
	}
	s.events, err = nl.SubscribeAt(ns, netns.None(), unix.NETLINK_ROUTE, unix.RTNLGRP_LINK,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_IFINFO, unix.RTNLGRP_IPV6_PREFIX)
	if err != nil {
		return fmt.Errorf("subscribing to netlink: %w", err)
	}
	dumps, err := nl.GetNetlinkSocketAt(ns, netns.None(), unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("opening netlink: %w", err)
	}
	s.dumps = &nl.SocketHandle{Socket: dumps}
	s.portID, err = s.events.GetPid()
	return err
}

func (s *netlinkSource) dump(kind int, header nl.NetlinkRequestData) (replies [][]byte, err error) {
	for range dumpTries {
		req := nl.NewNetlinkRequest(kind, unix.NLM_F_DUMP)
		req.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: s.dumps}
		req.AddData(header)
		if replies, err = req.Execute(unix.NETLINK_ROUTE, 0); !errors.Is(err, nl.ErrDumpInterrupted) {
			break
		}
	}
	return replies, err
}

// load reads the whole state of the namespace.
func (s *netlinkSource) load() error {
	links, err := s.dump(unix.RTM_GETLINK, nl.NewIfInfomsg(unix.AF_UNSPEC))
	if err != nil {
		return fmt.Errorf("listing interfaces: %w", err)
	}
	addrs, err := s.dump(unix.RTM_GETADDR, nl.NewIfAddrmsg(unix.AF_UNSPEC))
	if err != nil {
		return fmt.Errorf("listing addresses: %w", err)
	}
	s.kernel = &kernelState{links: map[int]*kernelLink{}}
	for _, data := range links {
		s.kernel.setLink(data)
	}
	for _, data := range addrs {
		if a, ok := parseAddr(data); ok && s.kernel.links[a.index] != nil {
			s.kernel.links[a.index].addrs.add(a.address, true)
		}
	}
	return nil
}

// reconcile delivers what differs between the kernel's state and the client's.
func (s *netlinkSource) reconcile() {
	if s.removed {
		return
	}
	want, excluded := s.kernel.stack(s.base, s.mac)
	s.excluded.Store(&excluded)
	s.removed = len(want.links) == 0
	events := s.delivered.Diff(want)
	if s.delivered = *want; len(events) > 0 {
		s.deliver(events)
	}
}

func (s *netlinkSource) read() {
	for {
		msgs, from, err := s.events.Receive()
		if err == nil && from.Pid == nl.PidKernel {
			for _, m := range msgs {
				err = errors.Join(err, s.handle(m))
			}
		}
		for pause := time.Duration(0); err != nil; pause = retryPause {
			if chans.Within(s.closing, pause) {
				return
			}
			err = s.restart()
		}
	}
}

// drain discards the queued notifications.
func (s *netlinkSource) drain() {
	s.rawMu.Lock()
	defer s.rawMu.Unlock()
	for !chans.Poll(s.closing) {
		_, _, err := unix.Recvfrom(s.events.GetFd(), make([]byte, 1), unix.MSG_DONTWAIT)
		if err != nil && !errors.Is(err, unix.ENOBUFS) && !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

// restart starts afresh after lost notifications. Those that are still queued are
// older than the loss, so they go too.
func (s *netlinkSource) restart() error {
	s.drain()
	s.mu.Lock()
	covered := slices.Collect(maps.Keys(s.waiters))
	s.mu.Unlock()
	if err := s.load(); err != nil {
		return err
	}
	s.reconcile()
	for _, seq := range covered {
		s.release(seq)
	}
	return nil
}

func (s *netlinkSource) handle(m syscall.NetlinkMessage) error {
	if m.Header.Pid == s.portID {
		s.release(m.Header.Seq)
		return nil
	}
	if len(m.Data) < unix.SizeofIfAddrmsg {
		return nil
	}
	// Link, address and prefix messages all start with the family, and have the
	// interface's index at the same place.
	family, index := m.Data[0], int(nl.NativeEndian().Uint32(m.Data[4:]))
	switch kind := m.Header.Type; {
	case kind == unix.RTM_NEWADDR || kind == unix.RTM_DELADDR:
		if a, ok := parseAddr(m.Data); ok {
			s.changeAddr(a, kind == unix.RTM_NEWADDR)
		}
	case family == unix.AF_INET6 && (kind == unix.RTM_NEWLINK || kind == unix.RTM_NEWPREFIX):
		return s.findUnannounced(index)
	case family != unix.AF_UNSPEC: // a bridge's messages about its ports
	case kind == unix.RTM_NEWLINK:
		s.kernel.setLink(m.Data)
		s.reconcile()
	case kind == unix.RTM_DELLINK:
		delete(s.kernel.links, index)
		s.reconcile()
	}
	return nil
}

func (s *netlinkSource) changeAddr(a kernelAddr, added bool) {
	l := s.kernel.links[a.index]
	if l == nil {
		return
	}
	iface, _ := s.delivered.state(a.index)
	e := a.event(AddrAdded, iface)
	if added {
		l.addrs.add(a.address, false)
	} else {
		e.Kind = AddrRemoved
		l.addrs.remove(a.address)
	}
	if s.delivered.Apply(e) {
		s.deliver([]Event{e})
	}
	if slices.ContainsFunc(s.exclusions(), func(x Exclusion) bool { return x.Index == a.index }) {
		s.reconcile()
	}
}

func (s *netlinkSource) exclusions() []Exclusion { return *s.excluded.Load() }

// findUnannounced looks for the addresses that IPv6 has just configured by itself.
// The kernel gives them a GID at once, but announces them only after duplicate
// address detection, by when others may have taken their slots.
func (s *netlinkSource) findUnannounced(index int) error {
	iface, ok := s.delivered.state(index)
	if !ok {
		return nil
	}
	addrs, err := s.dump(unix.RTM_GETADDR, nl.NewIfAddrmsg(unix.AF_INET6))
	for _, data := range addrs {
		if a, ok := parseAddr(data); ok && a.index == index && (a.automatic || a.gid() == DefaultGID(iface.MAC)) {
			s.changeAddr(a, true)
		}
	}
	return err
}

// sync sends a request on the events socket, whose answer queues behind every
// earlier notification. Asking for the link also makes the kernel announce a
// change of carrier that it would have held back for up to a second.
func (s *netlinkSource) sync(ctx context.Context) error {
	req := nl.NewNetlinkRequest(unix.RTM_GETLINK, 0)
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(s.base)
	req.AddData(header)
	done := make(chan struct{})
	s.mu.Lock()
	s.waiters[req.Seq] = done
	s.mu.Unlock()
	defer s.release(req.Seq)

	err := s.ask(req)
	if err == nil {
		select {
		case <-done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-s.closing:
		}
	}
	if chans.Poll(s.closing) {
		return net.ErrClosed
	}
	return fmt.Errorf("asking netlink: %w", err)
}

// ask sends a request to the kernel alone. The socket's own Send also addresses the
// groups that it has joined, which needs a privilege and disturbs other listeners.
func (s *netlinkSource) ask(req *nl.NetlinkRequest) error {
	s.rawMu.Lock()
	defer s.rawMu.Unlock()
	if chans.Poll(s.closing) {
		return net.ErrClosed
	}
	return unix.Sendto(s.events.GetFd(), req.Serialize(), 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
}

// release ends the call of sync with that sequence number, if there is one.
func (s *netlinkSource) release(seq uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if done, ok := s.waiters[seq]; ok {
		close(done)
		delete(s.waiters, seq)
	}
}

func (s *netlinkSource) close() {
	s.closeOnce.Do(func() {
		close(s.closing)
		if s.dumps != nil {
			s.dumps.Socket.Close()
		}
		if s.events != nil {
			s.rawMu.Lock()
			s.events.Close()
			s.rawMu.Unlock()
		}
	})
	s.reader.Wait()
}
