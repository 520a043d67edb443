package daemon

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/goleak"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

// start starts a daemon on a link in memory.
func start(t testing.TB, cfg Config) (*Daemon, Target) {
	t.Helper()
	cfg.Links = []link.Link{link.NewNetwork().AddHost("eth0", netip.MustParsePrefix("192.0.2.1/24"))}
	cfg.Socket = filepath.Join(t.TempDir(), "s")
	d, err := Start(cfg)
	must(t, err)
	t.Cleanup(func() { must(t, d.Close()) })
	return d, Target{Socket: cfg.Socket}
}

// connect sends text on a new connection.
func connect(t *testing.T, target Target, text string) *bufio.Reader {
	t.Helper()
	conn, err := ctlsock.Dial(target.Socket)
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	io.WriteString(conn, text)
	return bufio.NewReader(conn)
}

func TestCallStreamsAndStops(t *testing.T) {
	count := Call[int, int, string]{Name: "count", Serve: func(ctx context.Context, env Env, n int, report func(int)) (string, error) {
		for i := range n {
			report(i)
		}
		<-ctx.Done()
		return env.Device.Name(), errors.New("stopped")
	}}
	_, target := start(t, Config{Handlers: []Handler{count.Handler()}})
	target.Interface = "eth0"
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var events []int
	result, err := count.Run(ctx, target, 3, func(i int) {
		if events = append(events, i); i == 2 {
			cancel()
		}
	})
	if wantError(t, err, "stopped"); result != "rxe0" || !slices.Equal(events, []int{0, 1, 2}) {
		t.Errorf("result %q after %v", result, events)
	}
	target.Interface = "eth1"
	if _, err := count.Ask(t.Context(), target, 0, nil); !errors.Is(err, ctlsock.ErrNotOwned) {
		t.Errorf("got %v for another interface", err)
	}
}

func TestBadRequests(t *testing.T) {
	_, target := start(t, Config{})
	for text, want := range map[string]string{
		"GET / HTTP/1.1\n":                          "not a line of JSON",
		strings.Repeat("x", 16<<10+1):               "longer than",
		`{"call":"fault add","args":"dorp"}` + "\n": "dorp",
		`{"call":"fault add"}` + "\n":               "bad fault rule",
		`{"call":"conns","args":7}` + "\n":          "bad arguments",
		`{"call":"conns","args":{"new":1}}` + "\n":  "same version",
	} {
		if got, _ := io.ReadAll(connect(t, target, text)); !strings.Contains(string(got), want) {
			t.Errorf("%.40q got %q, want %q", text, got, want)
		}
	}
	_, err := StatusCall().Ask(t.Context(), target, None{}, nil)
	must(t, err)
}

func TestANewerClientIsToldToRestartTheDaemon(t *testing.T) {
	type oldArgs struct{ Size int }
	type newArgs struct {
		Size int
		Fast bool `json:"fast,omitzero"`
	}
	old := Call[oldArgs, None, int]{Name: "job", Serve: func(_ context.Context, _ Env, a oldArgs, _ func(None)) (int, error) { return a.Size, nil }}
	_, target := start(t, Config{Handlers: []Handler{old.Handler()}})
	newer := Call[newArgs, None, int]{Name: "job"}
	if got, err := newer.Run(t.Context(), target, newArgs{Size: 7}, nil); got != 7 || err != nil {
		t.Errorf("without the new option: %d, %v", got, err)
	}
	_, err := newer.Run(t.Context(), target, newArgs{Size: 7, Fast: true}, nil)
	wantError(t, err, `unknown field "fast"; if the daemon is older, restart it`)
}

func TestSocketMode(t *testing.T) {
	for group, want := range map[string]os.FileMode{"": 0o600, strconv.Itoa(os.Getegid()): 0o660} {
		_, target := start(t, Config{Group: group})
		if info, err := os.Stat(target.Socket); err != nil || info.Mode().Perm() != want {
			t.Errorf("group %q: %v, %v; want %v", group, info.Mode(), err, want)
		}
	}
}

func newControl(t testing.TB, group string) *control {
	d, _ := start(t, Config{})
	d.cfg.Socket, d.cfg.Group = filepath.Join(t.TempDir(), "c"), group
	c, err := d.listenControl()
	must(t, err)
	return c
}

func TestWhoMayDoWhat(t *testing.T) {
	gid := os.Getegid()
	owner, member, stranger := ctlsock.Peer{UID: os.Geteuid()}, ctlsock.Peer{UID: 70001, Groups: []int{9, gid}}, ctlsock.Peer{UID: 70002, Groups: []int{gid + 1}}
	closed, open := newControl(t, ""), newControl(t, strconv.Itoa(gid))
	must(t, errors.Join(closed.admit(owner), closed.admit(ctlsock.Peer{UID: 0}), open.admit(member)))
	wantError(t, closed.admit(member), "closed to uid 70001")
	wantError(t, open.admit(stranger), "closed to uid 70002")

	for name := range open.handlers {
		line := []byte(`{"call":"` + name + `"}`)
		_, _, err := open.route(line, owner)
		must(t, err)
		_, _, err = open.route(line, member)
		if want := slices.Contains([]string{"fault add", "fault clear", "capture"}, name); (err != nil) != want {
			t.Errorf("%s by a member of the group: %v", name, err)
		}
	}
}

func TestClientLimits(t *testing.T) {
	c := newControl(t, strconv.Itoa(os.Getegid()))
	user := func(n int) ctlsock.Peer { return ctlsock.Peer{UID: 70000 + n, Groups: []int{os.Getegid()}} }
	for i := range maxClients {
		must(t, c.admit(user(i/maxUserClients)))
	}
	wantError(t, c.admit(user(0)), "256 connections")
	wantError(t, c.admit(user(99)), "1024 clients")
	c.quotas.removeClient(user(0))
	must(t, c.admit(user(99)))
	must(t, c.admit(ctlsock.Peer{UID: os.Geteuid()}))
}

// Each client stops reading until far more has happened than is kept for it.
func TestSlowClientsLoseAndAreTold(t *testing.T) {
	d, target := start(t, Config{})
	const total = 100_000

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var seen, lost uint64
	first := true
	tally := func(n, missing uint64, produce func()) {
		for i := 0; first && i < total; i++ {
			produce()
		}
		first = false
		if seen, lost = seen+n, lost+missing; seen+lost >= total {
			cancel()
		}
	}
	check := func(_ None, err error) {
		t.Helper()
		if err != nil || lost == 0 || seen == 0 || seen+lost != total {
			t.Errorf("%d seen and %d lost of %d, %v", seen, lost, total, err)
		}
	}
	check(TraceCall().Ask(ctx, target, None{}, func(b TraceBatch) {
		tally(uint64(len(b.Events)), b.Lost, func() { d.cfg.Device.Tracer.Emit(trace.Event{Name: trace.QPRetry}) })
	}))

	ctx, cancel = context.WithCancel(t.Context())
	defer cancel()
	seen, lost, first = 0, 0, true
	packet := link.Packet{Data: make([]byte, 256), Interface: d.slots[0].current().Port().Interface.Index}
	packet.Header.Src, packet.Header.Dst = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	check(CaptureCall().Ask(ctx, target, None{}, func(c CaptureChunk) {
		tally(c.Packets, c.Lost, func() {
			_, err := d.slots[0].current().Capture.Send([]link.Packet{packet})
			must(t, err)
		})
	}))
}

// TestMain fails if any of these clients keeps its goroutine.
func TestCloseDoesNotWaitForClients(t *testing.T) {
	d, target := start(t, Config{})
	connect(t, target, `{"call":`)
	_, err := connect(t, target, `{"call":"trace"}`+"\n").ReadString(':') // in the first event
	must(t, err)
	for range 10 * traceBacklog {
		d.cfg.Device.Tracer.Emit(trace.Event{Name: trace.QPRetry, Detail: strings.Repeat("x", 1000)})
	}
	must(t, d.Close())
	if !finishes(d.workers.Wait, time.Minute) {
		t.Error("a client still holds a goroutine")
	}
	if _, err := StatusCall().Ask(t.Context(), target, None{}, nil); !errors.Is(err, ctlsock.ErrNoDaemon) {
		t.Errorf("got %v after Close", err)
	}
}

func TestMetrics(t *testing.T) {
	d, _ := start(t, Config{Metrics: "127.0.0.1:0"})
	listener, err := d.Manager().Listen(":9", cm.ListenConfig{})
	must(t, err)
	defer listener.Close()
	_, err = d.Manager().Dial(t.Context(), "192.0.2.1:10", cm.ConnConfig{})
	wantError(t, err, "rejected")

	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + d.metrics + "/metrics")
	must(t, err)
	defer response.Body.Close()
	page, _ := io.ReadAll(response.Body)
	for _, want := range []string{
		`gorxe_port_up{device="rxe0",netdev="eth0"} 1`,
		`gorxe_packets_total{device="rxe0",direction="sent"} 2`,
		`gorxe_drops_total{device="rxe0",reason="bad_icrc"} 0`,
		`# TYPE gorxe_retransmits_total counter`,
		`gorxe_connections{state="LISTEN"} 1`,
	} {
		if !strings.Contains(string(page), want+"\n") {
			t.Errorf("no %s in:\n%s", want, page)
		}
	}
}

func TestMetricsAreAsDocumented(t *testing.T) {
	d, _ := start(t, Config{})
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{d})
	families, err := registry.Gather()
	must(t, err)
	var got []string
	for _, family := range families {
		got = append(got, family.GetName())
	}
	page, err := os.ReadFile("../../docs/json.md")
	must(t, err)
	if want := slices.Sorted(slices.Values(regexp.MustCompile(`gorxe_\w+`).FindAllString(string(page), -1))); !slices.Equal(got, want) {
		t.Errorf("the daemon has\n%v, and its page\n%v", got, want)
	}
}

func FuzzReply(f *testing.F) {
	for _, seed := range []string{`{"end":true,"error":"no"}`, `{"event":{},"bulk_len":2}`, `{"bulk_len":-1}`, `{"bulk_len":99999999999}`} {
		f.Add(seed + "\nab")
	}
	f.Fuzz(func(t *testing.T, text string) {
		if r, err := readReply(bufio.NewReader(strings.NewReader(text)), maxReply, nil); err == nil && len(r.bulk) != r.BulkLen {
			t.Errorf("%d bytes, announced as %d", len(r.bulk), r.BulkLen)
		}
	})
}

func FuzzRequest(f *testing.F) {
	for _, seed := range []string{
		`{"call":"status","interface":"rxe0"}`, `{"call":"fault add","args":"drop rate=1%"}`, `{"call":"fault clear","args":1}`,
		`{"call":"conns","host":"192.0.2.2","args":{"listeners":true}}`, `{"call":"trace"}`, `[]`,
	} {
		f.Add([]byte(seed))
	}
	c := newControl(f, "")
	stopped, cancel := context.WithCancel(f.Context())
	cancel()
	f.Fuzz(func(t *testing.T, line []byte) {
		req, h, err := c.route(line, ctlsock.Peer{})
		if err != nil {
			return
		}
		if env, err := c.env(req.Interface, req.Host, ctlsock.Peer{}); err == nil {
			if result, err := h.serve(stopped, env, req.Args, func(reply) {}); err == nil && !json.Valid(result) {
				t.Errorf("the result is %q", result)
			}
		}
	})
}
