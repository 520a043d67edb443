package link

import (
	"fmt"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/roce"
)

// monitorRoutes follows the routes and neighbours of the current thread's namespace. It
// has a socket of its own, so that a flood of changes loses none about interfaces.
func (s *Socket) monitorRoutes() error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_NEIGH, unix.RTNLGRP_NEXTHOP,
		unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE)
	if err != nil {
		return fmt.Errorf("subscribe to route changes: %w", err)
	}
	s.sys.routes.start(socket, func(messages []syscall.NetlinkMessage) {
		if messages == nil {
			s.tellRoute(RouteChange{})
		}
		for _, message := range messages {
			s.routeChanged(message)
		}
	})
	return nil
}

func (s *Socket) routeChanged(m syscall.NetlinkMessage) {
	switch m.Header.Type {
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
		entry, err := netlink.NeighDeserialize(m.Data)
		if err != nil || entry.Family != unix.AF_INET && entry.Family != unix.AF_INET6 || s.view.Load().find(entry.LinkIndex) == nil {
			return
		}
		// For a neighbour that is lost, the last MAC is the best there is.
		if mac := knownMAC(entry); mac != (roce.MAC{}) && m.Header.Type == unix.RTM_NEWNEIGH {
			s.tellRoute(RouteChange{Interface: entry.LinkIndex, NextHop: netdev.Addr(entry.IP), MAC: mac})
		} else if u := s.sys.udp; u != nil {
			u.flows.forget() // Packets for it would wait in the stack; see tryFlow.
		}
	case unix.RTM_GETNEIGH:
	default:
		s.tellRoute(RouteChange{})
	}
}
