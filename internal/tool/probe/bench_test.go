package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/check"
	pt "github.com/gorxe/gorxe/internal/tool/probe/probetest"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

var protocols = []Protocol{NVMeOF, ISER, SRP, RTRS, RDS}

// bench is a probe's host and a scripted target, in virtual time.
type bench struct {
	*script
	Options
	t              *testing.T
	link           *link.Memory
	client, server *cm.Manager
	pd             *rxe.PD
	running        sync.WaitGroup
	answering      sync.Mutex
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// onBench also fails the test if the probe leaks an object or closes one out of order.
func onBench(t *testing.T, name string, protocol Protocol, body func(*testing.T, *bench)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			network := link.NewNetwork()
			b := &bench{t: t, script: newScript(t, protocol), link: network.AddHost("a", netip.MustParsePrefix("192.0.2.1/24"))}
			b.Options = Options{Protocol: protocol, Host: netip.MustParseAddrPort("192.0.2.2:0"), Target: b.target}
			near := must(rxe.New(b.link, rxe.Config{}))
			far := must(rxe.New(network.AddHost("b", netip.MustParsePrefix("192.0.2.2/24")), rxe.Config{}))
			var checker check.Checker
			defer near.Tracer().Attach(checker.NewRecorder())()
			b.client, b.server, b.pd = must(cm.New(cm.Config{}, near)), must(cm.New(cm.Config{}, far)), must(far.AllocPD())
			listener := must(b.server.Listen(fmt.Sprint(":", b.port), cm.ListenConfig{}))
			b.running.Go(func() { b.listen(listener) })
			defer func() {
				pt.Equal(t, errors.Join(b.client.Close(), near.Close(), b.server.Close(), far.Close()), nil)
				b.running.Wait()
				for _, finding := range checker.Findings() {
					if finding.Rule != check.StaleReject { // which is the target's doing
						t.Error(finding)
					}
				}
			}()
			body(t, b)
		})
	})
}

func eachProtocol(t *testing.T, body func(*testing.T, *bench)) {
	for _, protocol := range protocols {
		onBench(t, string(protocol), protocol, body)
	}
}

func (b *bench) listen(listener *cm.Listener) {
	ctx := context.Background()
	for req, err := listener.Next(ctx); err == nil; req, err = listener.Next(ctx) {
		b.answering.Lock()
		reject := b.reject
		b.answering.Unlock()
		if reject {
			req.Reject(b.accept)
		} else if conn, err := req.Accept(ctx, cm.ConnConfig{PD: b.pd, PrivateData: b.accept}); err == nil {
			b.running.Go(func() { b.serve(conn) })
		}
	}
}

func (b *bench) serve(conn *cm.Conn) {
	defer conn.Close()
	inbox := make([]byte, 2048)
	mr, err := conn.RegisterMR(inbox, rxe.AccessLocalWrite)
	for wc := make([]rxe.WC, 1); err == nil; {
		err = conn.QP().PostRecv(rxe.RecvWR{SGL: []rxe.SGE{mr.SGE(0, len(inbox))}})
		for wc[0].Op = rxe.WCSend; err == nil && !wc[0].Op.IsRecv(); {
			_, err = conn.CQ().Wait(context.Background(), wc)
			err = cmp.Or(err, wc[0].Err)
		}
		// As in Linux's RDS, nothing else wakes the target.
		if err == nil && wc[0].Solicited {
			b.answering.Lock()
			b.answer(&peer{b.script, conn}, inbox, wc[0].Imm)
			b.answering.Unlock()
		}
	}
}

func (b *bench) runUntil(ctx context.Context) (r Result, steps string, err error) {
	r, err = Run(ctx, b.client, nil, b.Options, func(e Event) { steps += e.Step + ";" })
	return r, steps, err
}

func (b *bench) fails(words string) {
	b.t.Helper()
	_, _, err := b.runUntil(b.t.Context())
	pt.Fails(b.t, err, words)
}
