// Attached is a Go program on a daemon's device. Its first argument says what it does:
//
//	serve PORT   answers rping
//	ping ADDR N  is rping's client, N times or with 0 for ever
//	flood        sends unreliable messages to itself and to the wire as fast as it can
//	load         keeps requests in flight until the device fails, and checks that each completes once
package main

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"os"
	"strconv"
	"sync"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/tool/listen"
	"github.com/gorxe/gorxe/internal/tool/ping"
	"github.com/gorxe/gorxe/rxe"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func main() {
	ctx, dev := context.Background(), must(rxe.Attach("eth0", rxe.Config{}))
	m := must(cm.New(cm.Config{}, dev))
	switch args := os.Args[2:]; os.Args[1] {
	case "serve":
		must(ping.Serve(ctx, m, listen.Config{Port: uint16(must(strconv.Atoi(args[0])))}, func(e ping.ServerEvent) { fmt.Println(e.Type) }))
	case "ping":
		o := ping.Options{Host: netip.MustParseAddrPort(args[0]), Count: must(strconv.Atoi(args[1])), Size: 64, Interval: 1e6, Timeout: 60e9}
		must(ping.Run(ctx, m, dev, o, func(e ping.Event) { fmt.Printf("%s %d:\n", e.Type, e.Seq) }))
	case "flood":
		flood(ctx, dev)
	case "load":
		load(ctx, dev, m)
	}
}

func flood(ctx context.Context, dev *rxe.Device) {
	pd, cq := must(dev.AllocPD()), must(dev.CreateCQ(16))
	mr := must(pd.RegisterMR(make([]byte, 1<<20), rxe.AccessLocalWrite))
	wr := rxe.SendWR{Op: rxe.OpSend, SGL: []rxe.SGE{mr.SGE(0, mr.Len())}}
	for _, dst := range []string{"192.0.2.1", "192.0.2.9"} {
		qp := must(pd.CreateQP(rxe.QPConfig{Type: rxe.UC, SendCQ: cq, RecvCQ: cq}))
		own := must(qp.Endpoint(must(dev.FindGID(netip.MustParseAddr("192.0.2.1")))))
		// The far end is the test's own interface's other end, which discards the frames.
		check(qp.Connect(ctx, own, rxe.Endpoint{GID: netip.MustParseAddr(dst), QPN: qp.Num()}, func(a *rxe.QPAttr) { a.AH.DestMAC = dev.Port().Interface.MAC }))
		check(qp.PostSend(wr, wr))
	}
	fmt.Println("flooding")
	for wcs := make([]rxe.WC, 1); ; {
		must(cq.Wait(ctx, wcs))
		check(wcs[0].QP.PostSend(wr))
	}
}

func load(ctx context.Context, dev *rxe.Device, m *cm.Manager) {
	const connections, depth = 4, 8
	var waiters sync.WaitGroup
	l := must(m.Listen(":0", cm.ListenConfig{}))
	events := dev.NewEventQueue()
	waiters.Go(func() {
		for e := (rxe.Event{}); e.Type != rxe.EventDeviceFatal; {
			e = must(events.Get(ctx))
		}
	})
	accepted := make(chan *cm.Conn)
	waiters.Go(func() {
		for c, err := l.Accept(ctx); err == nil; c, err = l.Accept(ctx) {
			accepted <- c
		}
	})
	for range connections {
		c := must(m.Dial(ctx, netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), l.Addr().Port()).String(), cm.ConnConfig{}))
		server := <-accepted
		from := must(c.RegisterMR(make([]byte, 64<<10), rxe.AccessLocalWrite))
		to := must(server.RegisterMR(make([]byte, 64<<10), rxe.AccessLocalWrite|rxe.AccessRemote))
		waiters.Go(func() { <-server.Done() })
		waiters.Go(func() {
			wcs, failed := make([]rxe.WC, 1), false
			for posted, done := uint64(0), uint64(0); !failed || done < posted; done++ {
				for ; !failed && posted < done+depth; posted++ {
					op := []rxe.Op{rxe.OpWrite, rxe.OpRead}[posted%2]
					check(c.QP().PostSend(rxe.SendWR{ID: posted, Op: op, SGL: []rxe.SGE{from.SGE(0, from.Len())}, Remote: to.Remote(0)}))
				}
				if must(c.CQ().Wait(ctx, wcs)); wcs[0].ID != done || failed && wcs[0].Err == nil {
					log.Fatalf("request %d completed with %v where %d was due", wcs[0].ID, wcs[0].Err, done)
				}
				if wcs[0].Err != nil && !failed {
					failed = true
					fmt.Println("failed:", wcs[0].Err)
				}
			}
			if n := must(c.CQ().Poll(wcs)); n != 0 {
				log.Fatalf("request %d completed again", wcs[0].ID)
			}
		})
	}
	fmt.Println("ready")
	waiters.Wait()
	fmt.Println("done")
}
