package rxetest_test

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/tool/decode"
	"github.com/gorxe/gorxe/rsocket"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

func blockForEver() { <-make(chan struct{}) }

func dialStream(t rxetest.T, net *rxetest.Network) io.Reader {
	m := net.AddHost("a").CM()
	l := must(rsocket.Listen(m, ":1"))
	t.Cleanup(func() { l.Close() })
	return must(rsocket.Dial(t.Context(), m, "a:1"))
}

// closeWithWork takes a risk that does no harm.
func closeWithWork(t rxetest.T, net *rxetest.Network) {
	end, _ := net.Connect(net.AddHost("a"), net.AddHost("b"))
	ok(t, end.QP.PostRecv(rxe.RecvWR{}))
	ok(t, end.QP.Close())
}

func TestVerdicts(t *testing.T) {
	type network = *rxetest.Network
	for name, c := range map[string]struct {
		body func(rxetest.T, network)
		opt  rxetest.Option
		want rxetest.Outcome
		says []string
	}{
		"object": {body: func(_ rxetest.T, n network) { must(n.AddHost("a").Device().CreateCQ(1)) },
			want: rxetest.Leaked, says: []string{"left-open", "on a (made at rxetest/cleanup_test.go:"}},
		"listener": {body: func(_ rxetest.T, n network) { must(n.AddHost("a").CM().Listen(":1", cm.ListenConfig{})) },
			want: rxetest.Leaked, says: []string{"ID#", "left open"}},
		"stream": {body: func(t rxetest.T, n network) { dialStream(t, n) },
			want: rxetest.Leaked, says: []string{"(made at rxetest/cleanup_test.go:"}},
		"Read of a stream": {body: func(t rxetest.T, n network) { dialStream(t, n).Read(make([]byte, 1)) },
			opt: rxetest.Timeout(time.Second), want: rxetest.Hung, says: []string{"cleanup_test.go:", "calling rsocket.(*Conn).Read"}},
		"object of a pair's PD": {body: func(_ rxetest.T, n network) {
			end, _ := n.Connect(n.AddHost("a"), n.AddHost("b"))
			must(end.PD.RegisterMR(make([]byte, 1), 0))
		}, want: rxetest.Leaked, says: []string{"left-open: MR"}},
		"object after a restart": {body: func(_ rxetest.T, n network) {
			h := n.AddHost("a")
			h.Restart()
			must(h.Device().AllocPD())
		}, want: rxetest.Leaked},
		"closed by a cleanup": {body: func(t rxetest.T, n network) {
			pd := must(n.AddHost("a").Device().AllocPD())
			t.Cleanup(func() { pd.Close() })
		}},
		"closed by a slow goroutine": {body: func(_ rxetest.T, n network) {
			h := n.AddHost("a")
			pd := must(h.Device().AllocPD())
			h.Go(func(ctx context.Context) { <-ctx.Done(); time.Sleep(time.Minute); pd.Close() })
		}},
		"closed by a slow, plain goroutine": {body: func(_ rxetest.T, n network) {
			dev := n.AddHost("a").Device()
			pd, cq := must(dev.AllocPD()), must(dev.CreateCQ(1))
			go func() { time.Sleep(90 * time.Second); pd.Close(); time.Sleep(90 * time.Second); cq.Close() }()
		}},
		"object under a short timeout": {body: func(_ rxetest.T, n network) { must(n.AddHost("a").Device().AllocPD()) },
			opt: rxetest.Timeout(time.Second), want: rxetest.Leaked},
		"goroutine that stays": {body: func(_ rxetest.T, n network) { n.AddHost("a").Go(func(context.Context) { blockForEver() }) },
			opt: rxetest.Timeout(2 * time.Hour), want: rxetest.Failed, says: []string{"started at rxetest/cleanup_test.go:", "did not return"}},
		"plain goroutine": {body: func(rxetest.T, network) { go blockForEver() },
			want: rxetest.Leaked, says: []string{"goroutines are left", "cleanup_test.go:", "blockForEver"}},
		"body that ignores its context": {body: func(rxetest.T, network) { blockForEver() },
			opt: rxetest.Timeout(time.Second), want: rxetest.Hung, says: []string{"after 1s of virtual time", "blockForEver"}},
		"cleanup that hangs": {body: func(t rxetest.T, _ network) { t.Cleanup(blockForEver) }, want: rxetest.Hung},
		"risk":               {body: closeWithWork},
		"strict":             {body: closeWithWork, opt: rxetest.Strict(), want: rxetest.Failed, says: []string{"work-outstanding"}},
		"panic":              {body: func(rxetest.T, network) { panic("boom") }, want: rxetest.Failed, says: []string{"panic: boom"}},
		"panic on a host": {body: func(_ rxetest.T, n network) { n.AddHost("a").Go(func(context.Context) { panic("boom") }) },
			want: rxetest.Failed, says: []string{"panic: boom"}},
		"FailNow": {body: func(t rxetest.T, _ network) { t.FailNow() }, want: rxetest.Failed, says: []string{"FailNow"}},
		"cleanups after Fatal": {body: func(t rxetest.T, _ network) {
			t.Cleanup(func() { t.Logf("third: %v", t.Context().Err()) })
			t.Cleanup(func() { t.Fatal("second") })
			ok(t, errors.New("first"))
		}, want: rxetest.Failed, says: []string{": first\ncleanup_test.go:", ": second\n", "third: context canceled"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := verdict(t, c.body, c.opt)
			if contains(t, f.Log, c.says...); f.Outcome != c.want {
				t.Errorf("the outcome is %q, not %q:\n%s", f.Outcome, c.want, f.Log)
			}
		})
	}
}

// West of Greenwich, a bubble starts in 1999.
func TestVirtualTimeIsKnownInEveryZone(t *testing.T) {
	if isChild() {
		time.Local = time.FixedZone("west", -8*60*60)
		virtual(t, func(_ rxetest.T, net *rxetest.Network) {
			net.AddHost("a").Go(func(ctx context.Context) { <-ctx.Done(); time.Sleep(time.Minute) })
		})
		return
	}
	t.Parallel()
	if out, passed := child(t, "-test.run=^"+t.Name()+"$"); !passed {
		t.Error(out)
	}
}

func TestAFailureLeavesALadderAPcapAndAPage(t *testing.T) {
	if isChild() {
		virtual(t, func(t rxetest.T, net *rxetest.Network) {
			a, b := net.AddHost("a"), net.AddHost("b")
			client, server := net.Connect(a, b)
			for range 3000 { // more than the history holds
				ok(t, write(t, client, server, 1))
			}
			b.LinkDown()
			t.Log(write(t, client, server, 1))
			must(a.Device().AllocPD())
		})
		return
	}
	t.Parallel()
	dir := t.TempDir()
	out, passed := child(t, "-test.run=^"+t.Name()+"$", "-test.artifacts", "-test.outputdir="+dir)
	if passed {
		t.Error("a test that leaks has passed")
	}
	contains(t, out, "left-open: PD", "|-------------->|", "|<--------------|", "== link down", "|--------------x|", "RETRY_EXC_ERR")

	var files []string
	var page string
	filepath.WalkDir(dir, func(path string, _ os.DirEntry, _ error) error {
		if filepath.Ext(path) == ".pcap" {
			files = append(files, path)
		} else if filepath.Ext(path) == ".html" {
			page = path
		}
		return nil
	})
	if len(files) != 1 {
		t.Fatalf("the artifacts are %v", files)
	}
	contains(t, out, files[0], page)
	contains(t, string(must(os.ReadFile(page))), "<b>WRITE</b>", "not kept", "<b>port DOWN</b>", "lost on the way", "retry count exceeded", "<b>left-open</b>",
		"go test -run &#39;^"+t.Name()+"$&#39; github.com/gorxe/gorxe/rxetest</pre>")
	file := must(os.Open(files[0]))
	defer file.Close()
	reader := must(decode.NewReader(file))
	packets, last := 0, time.Time{}
	for frame, err := reader.Next(); !errors.Is(err, io.EOF); frame, err = reader.Next() {
		ok(t, err)
		dissect.Dissect(frame, func(p *dissect.Packet) {
			if p.ICRC != dissect.ICRCGood || p.Time.Before(last) {
				t.Fatalf("packet %d is damaged or out of order: %v", packets, p)
			}
			packets, last = packets+1, p.Time
		})
	}
	if packets < 2000 || packets > 4096 || last.Nanosecond() == 0 {
		t.Errorf("the file has %d packets, up to %v", packets, last)
	}
}

func TestVethWithoutMainSaysWhatToDo(t *testing.T) {
	if isChild() {
		rxetest.NewNetwork(t, rxetest.Veth())
		return
	}
	netnstest.Require(t)
	t.Setenv("RXETEST_WITHOUT_MAIN", "1")
	t.Setenv("GORXE_LAB_SANDBOX", "")
	out, passed := child(t, "-test.run=^"+t.Name()+"$")
	if contains(t, out, "func TestMain(m *testing.M) { rxetest.Main(m) }"); passed {
		t.Error("the test has passed")
	}
}

// As in net/http, each handler has a goroutine that nobody waits for.
func TestAPlainHandlerGetsTimeToFinish(t *testing.T) {
	everywhere(t, func(t rxetest.T, net *rxetest.Network) {
		client, server := net.AddHost("client"), net.AddHost("server")
		net.Connect(client, server)
		listener := must(server.CM().Listen(":7", cm.ListenConfig{}))
		defer listener.Close()
		accepted := make(chan struct{})
		go func() {
			conn := must(listener.Accept(context.Background()))
			defer conn.Close()
			close(accepted)
			<-conn.Done()
			time.Sleep(100 * time.Millisecond)
		}()
		defer must(client.CM().Dial(t.Context(), "server:7", cm.ConnConfig{})).Close()
		<-accepted
	})
}

func TestATidyTestEndsAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ended time.Time
		t.Cleanup(func() {
			if took := time.Since(ended); took > time.Millisecond {
				t.Errorf("the network took %v to close", took)
			}
		})
		net := rxetest.NewNetwork(t)
		a, b, crashed := net.AddHost("a"), net.AddHost("b"), net.AddHost("c")
		net.Connect(a, b)
		serve(t, b)
		conn := must(a.CM().Dial(t.Context(), "b:7174", cm.ConnConfig{}))
		net.Partition(a)
		ok(t, conn.Close()) // which leaves the manager repeating its request
		must(crashed.Device().AllocPD())
		crashed.Crash()
		ended = time.Now()
	})
}
