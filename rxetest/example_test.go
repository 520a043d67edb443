package rxetest_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"testing"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

// exampleT stands in for the *testing.T that a test has and an example has not.
type exampleT struct{ scope }

func (*exampleT) Context() context.Context          { return context.Background() }
func (*exampleT) Failed() bool                      { return false }
func (*exampleT) Helper()                           {}
func (*exampleT) Errorf(format string, args ...any) { log.Panicf(format, args...) }
func (*exampleT) Fatalf(format string, args ...any) { log.Panicf(format, args...) }

func Example() {
	t := new(exampleT)
	defer t.end()

	net := rxetest.NewNetwork(t)
	a, b := net.AddHost("a"), net.AddHost("b")
	client, server := net.Connect(a, b)

	write := rxe.SendWR{Op: rxe.OpWrite, Inline: []byte("hello"), Remote: server.MR.Remote(0)}
	wc, _ := client.Do(t.Context(), write)
	fmt.Printf("%v %s\n", wc.Status, server.Buf[:5])

	b.LinkDown()
	wc, _ = client.Do(t.Context(), write)
	fmt.Println(wc.Status)
	// Output:
	// SUCCESS hello
	// RETRY_EXC_ERR
}

func ExampleNetwork_AddFault() {
	t := new(exampleT)
	defer t.end()

	net := rxetest.NewNetwork(t)
	client, server := net.Connect(net.AddHost("a"), net.AddHost("b"))
	rule := net.AddFault("drop op=send count=2")

	server.QP.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{server.MR.SGE(0, 100)}})
	client.Do(t.Context(), rxe.SendWR{Op: rxe.OpSend, Inline: []byte("third time lucky")})
	wc, _ := server.Received(t.Context())
	fmt.Printf("%s, after %d losses\n", server.Buf[:wc.ByteLen], rule.Hits())
	// Output: third time lucky, after 2 losses
}

// A host that restarts has forgotten its listeners.
func ExampleHost_Restart() {
	t := new(exampleT)
	defer t.end()

	net := rxetest.NewNetwork(t)
	a, b := net.AddHost("a"), net.AddHost("b")
	listener := must(b.CM().Listen(":7174", cm.ListenConfig{}))
	stopped := b.Go(func(ctx context.Context) { listener.Accept(ctx) })

	b.Restart()
	<-stopped
	_, err := a.CM().Dial(t.Context(), b.HostPort(7174), cm.ConnConfig{})
	if reject, refused := errors.AsType[*cm.RejectError](err); refused {
		fmt.Println("refused by", reject.Peer)
	}
	// Output: refused by 10.0.0.2:7174
}

func ExampleExplore() {
	var t *testing.T // the test's own

	rxetest.Explore(t, func(t rxetest.T, net *rxetest.Network) {
		client, server := net.Connect(net.AddHost("a"), net.AddHost("b"))
		_, err := client.Do(t.Context(), rxe.SendWR{
			Op: rxe.OpFetchAdd, Add: 1, SGL: []rxe.SGE{client.MR.SGE(0, 8)}, Remote: server.MR.Remote(0),
		})
		if err != nil && !net.Disrupted() {
			t.Errorf("mere loss has failed the request: %v", err)
		}
		if server.Buf[0]+server.Buf[7] > 1 {
			t.Error("the request was carried out twice")
		}
	}, rxetest.Pairs(1000))
}

func ExampleHost_Start() {
	var t *testing.T // the test's own

	net := rxetest.NewNetwork(t)
	a, b := net.AddHost("a"), net.AddHost("b")
	server := b.Start("rping", "-s", "-a", b.Addr().String(), "-p", "7174")
	if err := server.WaitListening(t.Context(), 7174); err != nil {
		t.Fatal(err)
	}
	net.AddFault("drop rate=5% seed=1")
	client := a.Start("rping", "-c", "-a", b.Addr().String(), "-p", "7174", "-C", "10", "-V")
	if err := client.Wait(t.Context()); err != nil {
		t.Fatal(err)
	}
}
