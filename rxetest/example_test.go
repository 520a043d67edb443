package rxetest_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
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
	t := ownT // the test's own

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
	}, rxetest.Pairs(100))
}

func ExampleHost_Start() {
	t := ownT // the test's own

	net := rxetest.NewNetwork(t)
	a, b := net.AddHost("a"), net.AddHost("b")
	server := b.Start("rping", "-s", "-a", b.Addr().String(), "-p", "7174")
	if err := server.WaitListening(t.Context(), 7174); err != nil {
		t.Fatal(err)
	}
	net.AddFault("drop op=send nth=3")
	client := a.Start("rping", "-c", "-a", b.Addr().String(), "-p", "7174", "-C", "10", "-V")
	if err := client.Wait(t.Context()); err != nil {
		t.Fatal(err)
	}
}

// A partition stops packets, and RC repeats them until it has healed.
func ExampleNetwork() {
	t := new(exampleT)
	defer t.end()

	net := rxetest.NewNetwork(t)
	a, b := net.AddHost("a"), net.AddHost("b")
	net.SetLatency(time.Millisecond)
	client, _ := net.Connect(a, b)

	net.Partition(a)
	client.QP.PostSend(rxe.SendWR{Op: rxe.OpWrite, Flags: rxe.SendUnsignaled})
	net.Heal()
	wc, _ := client.Do(t.Context(), rxe.SendWR{Op: rxe.OpWrite})
	fmt.Println(wc.Status, a.Device().Counters().Retransmits > 0)
	// Output: SUCCESS true
}

// Hosts find each other by name.
func ExampleHost() {
	t := new(exampleT)
	defer t.end()

	net := rxetest.NewNetwork(t)
	client, server := net.AddHost("client"), net.AddHost("server")
	listener := must(server.CM().Listen(":7", cm.ListenConfig{}))
	server.Go(func(ctx context.Context) {
		defer listener.Close()
		if conn, err := listener.Accept(ctx); err == nil {
			conn.Close()
		}
	})

	conn, err := client.CM().Dial(t.Context(), "server:7", cm.ConnConfig{})
	if err != nil {
		t.Fatalf("%v", err)
	}
	defer conn.Close()
	fmt.Println(conn.RemoteAddr())
	// Output: 10.0.0.2:7
}

func ExampleEnd() {
	t := new(exampleT)
	defer t.end()

	net := rxetest.NewNetwork(t)
	client, server := net.Connect(net.AddHost("a"), net.AddHost("b"))
	n := copy(server.Buf, "hello")
	_, err := client.Do(t.Context(), rxe.SendWR{Op: rxe.OpRead, SGL: []rxe.SGE{client.MR.SGE(0, n)}, Remote: server.MR.Remote(0)})
	fmt.Println(string(client.Buf[:n]), err)
	// Output: hello <nil>
}

// One path of a host fails, and the other stays.
func ExampleInterface() {
	t := new(exampleT)
	defer t.end()

	server := rxetest.NewNetwork(t).AddHost("server", rxetest.Interfaces(2))
	server.Interface(0).LinkDown()
	for i := range 2 {
		fmt.Println(server.Interface(i).Addr(), server.Interface(i).Device().Port().Active)
	}
	// Output:
	// 10.0.0.1 false
	// 10.0.16.1 true
}

// A rule lasts until it is removed.
func ExampleRule() {
	t := new(exampleT)
	defer t.end()

	net := rxetest.NewNetwork(t)
	a, b := net.AddHost("a"), net.AddHost("b")
	client, _ := net.Connect(a, b)
	rule := a.AddFault("duplicate op=write")
	client.Do(t.Context(), rxe.SendWR{Op: rxe.OpWrite})
	fmt.Println(rule.Hits() > 0)
	rule.Remove()
	// Output: true
}

func ExampleProgram() {
	t := ownT // the test's own

	cmd := rxetest.NewNetwork(t).AddHost("server").Command("sh", "-c", `echo "listening on $PORT"; exec sleep 1000`)
	cmd.Env, cmd.Dir, cmd.Terminal = append(os.Environ(), "PORT=7174"), t.TempDir(), true
	server := cmd.Start()
	line, err := server.WaitLine(t.Context(), "listening on")
	if err != nil || line != "listening on 7174" {
		t.Fatal(line, err)
	}
}

// ownT is for the examples that need a real test, and so have no output.
var ownT *testing.T

func TestExamplesThatNeedATest(t *testing.T) {
	for tool, example := range map[string]func(){"": ExampleExplore, "rping": ExampleHost_Start, "sh": ExampleProgram} {
		t.Run(cmp.Or(tool, "explore"), func(t *testing.T) {
			if ownT = t; tool != "" {
				netnstest.Tool(t, tool)
			}
			example()
		})
	}
}
