package rxetest_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"math"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

var everyFault = flag.Bool("every-fault", false, "explore all pairs of all kinds of fault, not only of the default ones")

// The parts of each side's buffer. Each but the counter takes two packets.
const (
	part                                 = 1500
	sendAt, writeAt, readAt, counterAt   = 0, 2048, 4096, 6144
	sessionBuffer, sessionRecvs, counted = 8192, 2, 5
)

// session connects, moves data by SEND, WRITE, READ and an atomic, and disconnects.
// Every request must complete once and in order, and nothing may fail unless a host
// or its link has.
func session(t rxetest.T, net *rxetest.Network) {
	a, b := net.AddHost("a"), net.AddHost("b")
	sound := func(err error) bool {
		t.Helper()
		if err != nil && !net.Disrupted() {
			t.Error(err)
		}
		return err == nil
	}
	here, there := bytes.Repeat([]byte("abc"), sessionBuffer/3), bytes.Repeat([]byte("vwxyz"), sessionBuffer/5)
	clear(there[counterAt:])
	regions := make(chan *rxe.MR, 8)
	listener := must(b.CM().Listen(":7174", cm.ListenConfig{Conn: cm.ConnConfig{Setup: func(c *cm.Conn) error {
		mr, err := c.RegisterMR(there, rxe.AccessLocalWrite|rxe.AccessRemote)
		for id := uint64(0); id < sessionRecvs && err == nil; id++ {
			err = c.QP().PostRecv(rxe.RecvWR{ID: id, SGL: []rxe.SGE{mr.SGE(sendAt, part)}})
		}
		regions <- mr
		return err
	}}}))
	messages := -1
	served := b.Go(func(ctx context.Context) {
		defer listener.Close()
		ctx, cancel := context.WithTimeout(ctx, 100*time.Second)
		defer cancel()
		conn, err := listener.Accept(ctx)
		if !sound(err) {
			return
		}
		defer conn.Close()
		select {
		case <-conn.Done():
		case <-ctx.Done():
			sound(errors.New("the server never learned of the end"))
		}
		sound(conn.Disconnect(ctx))
		messages = completions(t, conn, sessionRecvs, sound)
	})

	succeeded := runClient(t, a, b.HostPort(port), here, regions, sound)
	<-served
	if n := binary.NativeEndian.Uint64(there[counterAt:]); n != counted && (n != 0 || succeeded == 4) {
		t.Errorf("the counter is %d after %d requests", n, succeeded)
	}
	for i, at := range []int{sendAt, writeAt, readAt}[:min(succeeded, 3)] {
		if !bytes.Equal(here[at:at+part], there[at:at+part]) {
			t.Errorf("request %d has succeeded, but its data differ", i)
		}
	}
	if messages > 1 || !net.Disrupted() && (messages != 1 || succeeded != 4) {
		t.Errorf("%d messages arrived, and %d requests succeeded", messages, succeeded)
	}
}

func runClient(t rxetest.T, h *rxetest.Host, address string, buf []byte, regions chan *rxe.MR, sound func(error) bool) (succeeded int) {
	conn, err := h.CM().Dial(t.Context(), address, cm.ConnConfig{})
	if !sound(err) {
		return 0
	}
	defer conn.Close()
	mr, err := conn.RegisterMR(buf, rxe.AccessLocalWrite)
	if !sound(err) {
		return 0
	}
	peer := <-regions
	if !sound(conn.QP().PostSend(
		rxe.SendWR{ID: 0, Op: rxe.OpSend, SGL: []rxe.SGE{mr.SGE(sendAt, part)}},
		rxe.SendWR{ID: 1, Op: rxe.OpWrite, SGL: []rxe.SGE{mr.SGE(writeAt, part)}, Remote: peer.Remote(writeAt)},
		rxe.SendWR{ID: 2, Op: rxe.OpRead, SGL: []rxe.SGE{mr.SGE(readAt, part)}, Remote: peer.Remote(readAt)},
		rxe.SendWR{ID: 3, Op: rxe.OpFetchAdd, SGL: []rxe.SGE{mr.SGE(counterAt, 8)}, Remote: peer.Remote(counterAt), Add: counted},
	)) {
		return 0
	}
	succeeded = completions(t, conn, 4, sound)
	sound(conn.Disconnect(t.Context()))
	if n, _ := conn.CQ().Poll(make([]rxe.WC, 1)); n != 0 {
		t.Error("there are more completions than requests")
	}
	return succeeded
}

// completions waits for requests 0 to n-1, and returns how many of them succeeded.
func completions(t rxetest.T, conn *cm.Conn, n int, sound func(error) bool) (succeeded int) {
	var wc [1]rxe.WC
	for id := range n {
		if _, err := conn.CQ().Wait(context.Background(), wc[:]); !sound(err) {
			break
		}
		if wc[0].ID != uint64(id) || wc[0].Err == nil && succeeded != id {
			t.Errorf("in place of request %d, after %d successes: %+v", id, succeeded, wc[0])
		}
		if wc[0].Err == nil {
			succeeded++
		}
	}
	return succeeded
}

func TestSession(t *testing.T) { everywhere(t, session) }

func TestExploreGorxe(t *testing.T) {
	t.Parallel()
	all := rxetest.Faults(rxetest.Drop, rxetest.Duplicate, rxetest.Delay, rxetest.LinkDown, rxetest.Crash,
		rxetest.CarrierLoss, rxetest.IfDown, rxetest.RemoveDevice)
	t.Run("pairs", func(t *testing.T) {
		r := rxetest.Explore(t, session, rxetest.Pairs(math.MaxInt), rxetest.Strict())
		if r.Packets > 0 && (r.Omitted != 0 || r.Pairs < 1000 || r.Unreached > r.Cases/20) {
			t.Errorf("too little was explored: %v", r)
		}
	})
	t.Run("outages", func(t *testing.T) {
		budget := 500
		if *everyFault {
			budget = math.MaxInt
		}
		rxetest.Explore(t, session, all, rxetest.Pairs(budget), rxetest.Strict())
	})
}

// BenchmarkExplore runs the session with every single fault.
func BenchmarkExplore(b *testing.B) {
	cases, ran := 0, false
	// Only a *testing.T can start a synctest bubble, and only RunTests makes one.
	passed := testing.RunTests(func(string, string) (bool, error) { return true, nil }, []testing.InternalTest{{
		Name: b.Name(),
		F: func(t *testing.T) {
			for !ran && b.Loop() { // -count repeats this function
				r := rxetest.Survey(t, session)
				if cases += r.Cases; len(r.Failures) > 0 {
					t.Error(r.Failures[0])
				}
			}
			ran = true
		},
	}})
	if !passed {
		b.FailNow()
	}
	b.ReportMetric(float64(cases)/b.Elapsed().Seconds(), "cases/s")
}
