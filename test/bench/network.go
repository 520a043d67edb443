//go:build linux

package main

import (
	"github.com/vishvananda/netlink"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/test/testbed"
)

// network says how a case's lab differs from two daemons on a veth pair at MTU 1500.
type network struct {
	mtu          int
	singleFrames bool
	shaped       bool
	bare         bool     // no daemons
	loopback     bool     // the server runs on A too, at 127.0.0.1
	features     []string // for ethtool -K
}

// bed is the lab of a case. The client runs on A, and the server on B.
type bed struct {
	settings
	*testbed.Testbed
	loopback bool
}

func newBed(s settings, n network) (*bed, error) {
	t, err := testbed.New(s.gorxe, n.mtu)
	if err != nil {
		return nil, err
	}
	if n.shaped {
		err = shape(t.A)
	}
	if err == nil && n.features != nil {
		err = setFeatures(t, n.features)
	}
	if err == nil && !n.bare {
		err = t.StartDaemons("--super-frames", map[bool]string{false: "auto", true: "off"}[n.singleFrames])
	}
	if err != nil {
		t.Close()
		return nil, err
	}
	return &bed{s, t, n.loopback}, nil
}

// shape limits what h sends to 1 Gbit/s, with a queue of 64 KiB.
func shape(h *netns.Host) error {
	const bytesPerSecond, queue, burst = 125e6, 64 << 10, 32 << 10
	iface, err := h.Interface(h.Link)
	if err != nil {
		return err
	}
	return h.Netlink().QdiscAdd(&netlink.Tbf{
		QdiscAttrs: netlink.QdiscAttrs{LinkIndex: iface.Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT},
		Rate:       bytesPerSecond, Limit: queue, Buffer: netlink.Xmittime(bytesPerSecond, burst),
	})
}

func (t *bed) server() string {
	if t.loopback {
		return "127.0.0.1"
	}
	return t.B.IPv4.Addr().String()
}

func (t *bed) serverHost() *netns.Host {
	if t.loopback {
		return t.A
	}
	return t.B
}
