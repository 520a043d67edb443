package rxe_test

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// throughTBF returns a function that plugs the host with address n into a bridge, whose
// ports are shaped with a queue of that many bytes. Unless the backlog is to be remote,
// so is the host's own interface.
func (l load) throughTBF(t *testing.T, queue uint32) func(n byte) link.Link {
	t.Helper()
	wire := netnstest.Namespace(t, "wire")
	netnstest.Must(t, wire.AddBridge("br0"))
	shape := func(ns *netns.Namespace, name string) error {
		rate := uint64(l.mbit) * 1e6 / 8
		return ns.Netlink().QdiscAdd(&netlink.Tbf{
			QdiscAttrs: netlink.QdiscAttrs{LinkIndex: must(ns.Interface(name)).Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT},
			Rate:       rate, Limit: queue, Buffer: netlink.Xmittime(rate, uint32(max(rate/2000, 4<<10))),
		})
	}
	return func(n byte) link.Link {
		ns, port := netnstest.Namespace(t, fmt.Sprint("host", n)), fmt.Sprint("port", n)
		netnstest.Must(t, errors.Join(
			ns.AddVeth("eth0", wire, port), wire.SetMaster(port, "br0"), wire.SetUp(port, true),
			ns.AddAddr("eth0", netip.PrefixFrom(addr4(n), 24)), ns.SetUp("eth0", true), ns.WaitRunning("eth0"), shape(wire, port)))
		if !l.remoteBacklog {
			netnstest.Must(t, shape(ns, "eth0"))
		}
		return must(link.Open("eth0", link.Config{Namespace: ns.Path()}))
	}
}

// The part of the link that is used depends on the machine, so it is only logged.
func TestLoadsThroughTBF(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	const long, short = 32 << 20, 64 << 10
	for _, op := range []rxe.Op{rxe.OpRead, rxe.OpWrite} {
		for _, c := range []struct {
			load
			queue uint32
		}{
			{load{mbit: 100, peers: 1, qps: 8, size: 1 << 20}, long},
			{load{mbit: 100, peers: 1, qps: 256, size: 16 << 10, remoteBacklog: true}, long},
			{load{mbit: 100, peers: 1, qps: 8, size: 512 << 10, remoteBacklog: true}, short},
			{load{mbit: 1000, peers: 1, qps: 10000, size: 2 << 10}, long},
			{load{mbit: 100, peers: 16, qps: 4, size: 64 << 10}, long},
			{load{mbit: 100, peers: 16, qps: 4, size: 64 << 10}, short},
		} {
			c.op, c.mtu, c.messages = op, 1024, 1
			t.Run(fmt.Sprintf("%v,queue=%d", c.load, c.queue), func(t *testing.T) {
				used, sent := c.run(t, c.throughTBF(t, c.queue))
				if t.Logf("used %.2f of the link, and sent %.3f times the payload", used, sent()); c.queue == long && sent() > 1.1 {
					t.Error("want at most 1.1 on a link that loses nothing")
				}
			})
		}
	}
}

func TestUnreliableSendWaitsForTheInterfacesQueue(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	const size = 2 << 20
	for _, queue := range []uint32{32 << 10, 1 << 20} {
		plug := load{mbit: 100}.throughTBF(t, queue)
		sender := &host{t: t, buf: make([]byte, size)}
		sender.start(plug(1), rxe.Config{})
		defer sender.dev.Close()
		defer plug(2).Close()
		qp := sender.newQP(rxe.QPConfig{Type: rxe.UC})
		check(t, qp.Connect(t.Context(), must(qp.Endpoint(must(sender.dev.FindGID(addr4(1))))), rxe.Endpoint{GID: addr4(2), QPN: scriptQPN}))
		sender.post(qp, rxe.SendWR{Op: rxe.OpSend, SGL: sender.sgl(0, size)})
		sender.expect(0, rxe.StatusSuccess)
		if n := sender.dev.Counters().Dropped("send_queue_full"); n != 0 {
			t.Errorf("a queue of %d bytes lost %d packets", queue, n)
		}
	}
}
