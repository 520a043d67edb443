package rxe_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// The examples use must and ok where a program would handle the error.
func ok(err error) {
	if err != nil {
		panic(err)
	}
}

// side is what each end of the examples needs.
type side struct {
	dev *rxe.Device
	pd  *rxe.PD
	cq  *rxe.CQ
	buf []byte
	mr  *rxe.MR
}

// twoSides returns devices at 192.0.2.1 and 192.0.2.2 on an in-memory network.
// On a real interface, rxe.Open("eth0", rxe.Config{}) takes the place of rxe.New.
func twoSides() (a, b *side) {
	network := link.NewNetwork()
	open := func(name, addr string) *side {
		s := &side{buf: make([]byte, 4096)}
		s.dev = must(rxe.New(network.AddHost(name, netip.MustParsePrefix(addr)), rxe.Config{}))
		s.pd, s.cq = must(s.dev.AllocPD()), must(s.dev.CreateCQ(16))
		s.mr = must(s.pd.RegisterMR(s.buf, rxe.AccessLocalWrite|rxe.AccessRemote|rxe.AccessBindMW))
		return s
	}
	return open("a", "192.0.2.1/24"), open("b", "192.0.2.2/24")
}

// connected returns a QP on each side. Real peers exchange the two Endpoints by
// some other means, or leave it all to package cm.
func connected(a, b *side, srq *rxe.SRQ) (qa, qb *rxe.QP) {
	const ipv4 = 1 // index 0 is the link-local IPv6 address
	qa = must(a.pd.CreateQP(rxe.QPConfig{SendCQ: a.cq, RecvCQ: a.cq}))
	qb = must(b.pd.CreateQP(rxe.QPConfig{SendCQ: b.cq, RecvCQ: b.cq, SRQ: srq}))
	ea, eb := must(qa.Endpoint(ipv4)), must(qb.Endpoint(ipv4))
	ok(qa.Connect(context.Background(), ea, eb))
	ok(qb.Connect(context.Background(), eb, ea))
	return qa, qb
}

func (s *side) wait() rxe.WC {
	var wc [1]rxe.WC
	must(s.cq.Wait(context.Background(), wc[:]))
	return wc[0]
}

// Send a message, write to the peer's memory and read it back.
func Example() {
	a, b := twoSides()
	defer a.dev.Close()
	defer b.dev.Close()
	qa, qb := connected(a, b, nil)

	ok(qb.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{b.mr.SGE(0, 64)}}))
	ok(qa.PostSend(rxe.SendWR{Op: rxe.OpSend, Inline: []byte("hello"), Flags: rxe.SendUnsignaled}))
	fmt.Printf("received %q\n", b.buf[:b.wait().ByteLen])

	n := copy(a.buf, "one-sided")
	ok(qa.PostSend(
		rxe.SendWR{Op: rxe.OpWrite, SGL: []rxe.SGE{a.mr.SGE(0, n)}, Remote: b.mr.Remote(100)},
		rxe.SendWR{Op: rxe.OpRead, SGL: []rxe.SGE{a.mr.SGE(200, n)}, Remote: b.mr.Remote(100)},
	))
	fmt.Println(a.wait().Op, a.wait().Op, string(a.buf[200:200+n]))
	// Output:
	// received "hello"
	// RDMA_WRITE RDMA_READ one-sided
}

// Drain gives every request back, with the reason, before the QP is closed.
func ExampleQP_Drain() {
	a, b := twoSides()
	defer a.dev.Close()
	defer b.dev.Close()
	qa, _ := connected(a, b, nil)
	ok(qa.PostRecv(rxe.RecvWR{ID: 1}, rxe.RecvWR{ID: 2}))

	ok(qa.Drain(context.Background()))
	wcs := make([]rxe.WC, 16)
	for _, wc := range wcs[:must(a.cq.Poll(wcs))] {
		fmt.Println(wc.ID, wc.Status, wc.Err)
	}
	ok(qa.Close())
	// Output:
	// 1 WR_FLUSH_ERR request flushed: the QP was drained
	// 2 WR_FLUSH_ERR request flushed: the QP was drained
}

// An armed SRQ says when it is time to post more receives.
func ExampleSRQ() {
	a, b := twoSides()
	defer a.dev.Close()
	defer b.dev.Close()
	events := b.dev.NewEventQueue()
	srq := must(b.pd.CreateSRQ(rxe.SRQConfig{}))
	ok(srq.PostRecv(rxe.RecvWR{ID: 1}, rxe.RecvWR{ID: 2}))
	ok(srq.Arm(1))

	for range 2 {
		qa, _ := connected(a, b, srq)
		ok(qa.PostSend(rxe.SendWR{Op: rxe.OpSend}))
		wc := b.wait()
		fmt.Println("receive", wc.ID, "went to QP", wc.QP.Num())
	}
	fmt.Println(must(events.Get(context.Background())).Type)
	// Output:
	// receive 1 went to QP 17
	// receive 2 went to QP 18
	// SRQ_LIMIT_REACHED
}

// A window lends the peer part of a region, until the peer gives it back.
func ExampleMW() {
	a, b := twoSides()
	defer a.dev.Close()
	defer b.dev.Close()
	qa, qb := connected(a, b, nil)

	mw := must(b.pd.AllocMW(rxe.MWType2))
	lent := rxe.Remote{Addr: b.mr.Addr(), RKey: rxe.NextKey(mw.Key())}
	ok(qb.PostRecv(rxe.RecvWR{}))
	ok(qb.PostSend(rxe.SendWR{Op: rxe.OpBindMW, Bind: &rxe.Binding{
		MW: mw, MR: b.mr, Addr: lent.Addr, Length: 8, Access: rxe.AccessRemoteWrite, Key: lent.RKey,
	}}))
	b.wait()

	write := rxe.SendWR{Op: rxe.OpWrite, Inline: []byte("8 bytes."), Remote: lent}
	ok(qa.PostSend(write, rxe.SendWR{Op: rxe.OpSendInvalidate, InvalidateKey: lent.RKey}, write))
	fmt.Println(a.wait().Status, a.wait().Status, a.wait().Status)
	// Output: SUCCESS SUCCESS REM_ACCESS_ERR
}

// A datagram to a multicast group reaches every QP that is attached to it.
func ExampleQP_AttachMulticast() {
	a, b := twoSides()
	defer a.dev.Close()
	defer b.dev.Close()
	const qkey = 0x1234
	group := netip.MustParseAddr("239.1.2.3")

	listener := must(b.pd.CreateQP(rxe.QPConfig{Type: rxe.UD, SendCQ: b.cq, RecvCQ: b.cq}))
	ok(listener.Activate(qkey))
	ok(listener.AttachMulticast(group, 0))
	ok(listener.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{b.mr.SGE(0, roce.GRHLen+64)}}))

	sender := must(a.pd.CreateQP(rxe.QPConfig{Type: rxe.UD, SendCQ: a.cq, RecvCQ: a.cq}))
	ok(sender.Activate(qkey))
	ah := must(a.pd.CreateAH(context.Background(), rxe.AHAttr{Dest: group, GIDIndex: 1}))
	ok(sender.PostSend(rxe.SendWR{Op: rxe.OpSend, Inline: []byte("anyone?"), AH: ah, DestQP: roce.MulticastQPN, QKey: qkey}))

	wc := b.wait()
	fmt.Printf("%q from %v\n", b.buf[roce.GRHLen:wc.ByteLen], must(b.dev.ReplyAttr(wc, b.buf)).Dest)
	// Output: "anyone?" from 192.0.2.1
}

// A service attaches by name, so that the same binary runs beside a daemon, under gorxe exec,
// or alone on an interface. Package cm takes the device like any other.
func ExampleAttach() {
	dev := must(rxe.Attach("eth0", rxe.Config{}))
	defer dev.Close()
	events := dev.NewEventQueue()
	defer events.Close()
	fmt.Println("using", dev.Name(), "on", dev.Port().Interface.Name)

	for must(events.Get(context.Background())).Type != rxe.EventDeviceFatal {
		fmt.Println("the port is active:", dev.Port().Active)
	}
	fmt.Println("the daemon or the interface is gone; attach again once it is back")
}

// A device runs on a link. On a real interface, rxe.Open or rxe.Attach makes both.
func ExampleDevice() {
	wire := link.NewNetwork().AddHost("eth0", netip.MustParsePrefix("192.0.2.1/24"))
	dev, err := rxe.New(wire, rxe.Config{Name: "rxe0"})
	if err != nil {
		log.Panic(err)
	}
	defer dev.Close()

	fmt.Println(dev.Name(), dev.Port().Physical, dev.Port().MTU)
	for _, gid := range dev.GIDs() {
		fmt.Println(gid.Index, gid.GID)
	}
	// Output:
	// rxe0 LinkUp 1024
	// 0 fe80::ff:fe00:1
	// 1 192.0.2.1
}

// A PD can be closed only after what was made in it.
func ExamplePD() {
	dev := must(rxe.New(link.NewNetwork().AddHost("eth0"), rxe.Config{}))
	defer dev.Close()

	pd := must(dev.AllocPD())
	mr := must(pd.RegisterMR(make([]byte, 64), 0))
	fmt.Println(errors.Is(pd.Close(), rxe.ErrBusy))
	fmt.Println(mr.Close(), pd.Close())
	// Output:
	// true
	// <nil> <nil>
}

// A region has a key for its own device, and one for peers.
func ExampleMR() {
	a, b := twoSides()
	defer a.dev.Close()
	defer b.dev.Close()
	qp, _ := connected(a, b, nil)

	mr := must(b.pd.RegisterMR([]byte("for all to read"), rxe.AccessRemoteRead))
	defer mr.Close()
	remote := mr.Remote(4) // which a program would send to its peer

	local := a.mr
	err := qp.PostSend(rxe.SendWR{Op: rxe.OpRead, SGL: []rxe.SGE{local.SGE(0, 3)}, Remote: remote})
	ok(err)
	fmt.Println(a.wait().Status, string(a.buf[:3]))
	ok(qp.PostSend(rxe.SendWR{Op: rxe.OpWrite, Inline: []byte("me"), Remote: remote}))
	fmt.Println(a.wait().Status)
	// Output:
	// SUCCESS all
	// REM_ACCESS_ERR
}

// Two QPs connect once each knows the other's Endpoint.
func ExampleQP() {
	ctx := context.Background()
	a, b := twoSides()
	defer a.dev.Close()
	defer b.dev.Close()

	qp := must(a.pd.CreateQP(rxe.QPConfig{SendCQ: a.cq, RecvCQ: a.cq}))
	peer := must(b.pd.CreateQP(rxe.QPConfig{SendCQ: b.cq, RecvCQ: b.cq}))
	local := must(qp.Endpoint(must(a.dev.FindGID(netip.MustParseAddr("192.0.2.1")))))
	remote := must(peer.Endpoint(must(b.dev.FindGID(netip.MustParseAddr("192.0.2.2")))))
	ok(peer.Connect(ctx, remote, local))
	ok(peer.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{b.mr.SGE(0, 64)}}))

	if err := qp.Connect(ctx, local, remote); err != nil {
		log.Panic(err)
	}
	err := qp.PostSend(rxe.SendWR{Op: rxe.OpSend, Inline: []byte("hello")})
	fmt.Println(err, string(b.buf[:b.wait().ByteLen]))
	// Output: <nil> hello
}

// Every request comes back in a completion, with its ID.
func ExampleCQ() {
	ctx := context.Background()
	a, b := twoSides()
	defer a.dev.Close()
	defer b.dev.Close()
	qp, _ := connected(a, b, nil)
	ok(qp.PostSend(rxe.SendWR{ID: 1, Op: rxe.OpWrite}, rxe.SendWR{ID: 2, Op: rxe.OpRead}))

	cq, wcs := a.cq, make([]rxe.WC, 16)
	for left := 2; left > 0; {
		n, err := cq.Wait(ctx, wcs)
		for _, wc := range wcs[:n] {
			fmt.Println(wc.ID, wc.Op, wc.Err)
		}
		ok(err)
		left -= n
	}
	// Output:
	// 1 RDMA_WRITE <nil>
	// 2 RDMA_READ <nil>
}

// A datagram names its destination by an AH, and its receiver can make one for the reply.
func ExampleAH() {
	ctx := context.Background()
	a, b := twoSides()
	defer a.dev.Close()
	defer b.dev.Close()
	const qkey = 0x1234
	qa := must(a.pd.CreateQP(rxe.QPConfig{Type: rxe.UD, SendCQ: a.cq, RecvCQ: a.cq}))
	qb := must(b.pd.CreateQP(rxe.QPConfig{Type: rxe.UD, SendCQ: b.cq, RecvCQ: b.cq}))
	ok(errors.Join(qa.Activate(qkey), qb.Activate(qkey)))
	ok(qb.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{b.mr.SGE(0, roce.GRHLen+64)}}))

	ah := must(a.pd.CreateAH(ctx, must(a.dev.Resolve(ctx, netip.Addr{}, netip.MustParseAddr("192.0.2.2")))))
	defer ah.Close()
	ok(qa.PostSend(rxe.SendWR{Op: rxe.OpSend, Inline: []byte("ping"), AH: ah, DestQP: qb.Num(), QKey: qkey}))

	wc := b.wait()
	back := must(b.dev.ReplyAttr(wc, b.buf))
	fmt.Printf("%s from QP %d at %v\n", b.buf[roce.GRHLen:wc.ByteLen], wc.SrcQP, back.Dest)
	// Output: ping from QP 17 at 192.0.2.1
}

// Events tell of what no completion does, such as a change of the port.
func ExampleEventQueue() {
	wire := link.NewNetwork().AddHost("eth0", netip.MustParsePrefix("192.0.2.1/24"))
	dev := must(rxe.New(wire, rxe.Config{}))
	defer dev.Close()
	events := dev.NewEventQueue()
	defer events.Close()

	wire.SetCarrier(false)
	fmt.Println(must(events.Get(context.Background())).Type, dev.Port().Active)
	// Output: PORT_ERR false
}
