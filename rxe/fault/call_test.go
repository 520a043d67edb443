package fault

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/inject"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestTextOfRulesForPrograms(t *testing.T) {
	for text, want := range map[string]string{
		"FAIL errno=enomem call=IBV_REG_MR nth=2":        "fail call=ibv_reg_mr errno=ENOMEM nth=2",
		"fail call=ibv_create_qp_ex errno=EIO":           "fail call=ibv_create_qp errno=EIO",
		"fail port=7471 call=rdma_connect errno=ENOBUFS": "fail call=rdma_connect errno=ENOBUFS port=7471",
		"qp_error port=1 after=1s":                       "qp-error port=1 after=1s",
	} {
		if r, err := Parse(text); err != nil || r.String() != want {
			t.Errorf("%q gives %q, %v", text, r, err)
		}
	}
	for text, says := range map[string][]string{
		"fail call=ibv_post_send errno=ENOMEM":     {"never reaches the device", "ring", "qp-error", "ibv_reg_mr, "},
		"fail call=ibv_post_recv errno=ENOMEM":     {"never reaches the device"},
		"fail call=ibv_poll_cq errno=EIO":          {"only reads a ring"},
		"fail call=rdma_create_qp errno=EIO":       {"made of other calls"},
		"fail call=malloc errno=ENOMEM":            {`"malloc" is no call`, "rdma_connect"},
		"fail call=ibv_reg_mr errno=12":            {"errno=12", "ENOMEM, "},
		"fail call=ibv_reg_mr errno=EINTR":         {"try again"},
		"fail call=rdma_get_cm_event errno=EAGAIN": {"must wait"},
		"fail call=ibv_reg_mr":                     {"needs an error"},
		"fail errno=EIO":                           {"needs a call"},
		"fail call=ibv_reg_mr errno=EIO op=send":   {"select packets"},
		"fail call=ibv_reg_mr errno=EIO port=1":    {"no peer or port"},
		"drop call=ibv_reg_mr":                     {"only for fail"},
		"drop port=65536":                          {"from 1 to 65535"},
		"qp-error op=cm":                           {"spares QP1"},
	} {
		_, err := Parse(text)
		for _, part := range says {
			if !errors.Is(err, ErrRule) || !strings.Contains(err.Error(), part) {
				t.Errorf("%q gives %v, without %q", text, err, part)
			}
		}
	}
}

type callWatcher struct {
	inject.Engines
	names []string
}

func (w *callWatcher) WatchCalls(_ context.Context, names []string) { w.names = names }

func TestCallsThatFail(t *testing.T) {
	// The calls come a second apart, every other one for port 7.
	for selectors, want := range map[string]string{
		"": "xxxxxx", "nth=3": "..x...", "count=2": "xx....", "skip=4": "....xx", "port=7": ".x.x.x", "port=7 nth=2": "...x..",
		"after=2s for=2s": "..xx..", "peer=192.0.2.9": "......", "peer=127.0.0.1": "xxxxxx",
	} {
		synctest.Test(t, func(t *testing.T) {
			l, watcher := Wrap(link.NewLoopback(gidtable.Interface{MTU: 1500})), new(callWatcher)
			defer l.Close()
			rule, _ := Parse("fail call=rdma_connect errno=EIO " + selectors)
			if _, err := l.Add(rule); !errors.Is(err, ErrRule) {
				t.Fatalf("a link without a host says %v", err)
			}
			calls, hooks, got := private.Of(l).Serve(watcher), 0, ""
			l.AddFunc(rule, func() { hooks++ })
			if l.Sync(t.Context()); len(watcher.names) != 1 || calls.Watches("rdma_listen") || l.busy.Load() {
				t.Errorf("%s: the engines watch %v, and busy is %v", selectors, watcher.names, l.busy.Load())
			}
			for i := range uint16(6) {
				calls.Judge(inject.Call{Name: "rdma_listen"})
				failure := calls.Judge(inject.Call{Name: "rdma_connect", Peer: netip.MustParseAddr("127.0.0.1"), Ports: [2]uint16{5, 6 + i%2}})
				got += map[syscall.Errno]string{0: ".", syscall.EIO: "x"}[failure.Errno]
				time.Sleep(time.Second)
			}
			if hits := l.List()[0].Hits; got != want || hits != strings.Count(want, "x") || hooks != hits {
				t.Errorf("%s: the calls went %s with %d hits and %d hooks, want %s", selectors, got, hits, hooks, want)
			}
			l.Clear()
			if l.Sync(t.Context()); watcher.names != nil || calls.Watches("rdma_connect") {
				t.Errorf("%s: the engines still watch %v", selectors, watcher.names)
			}
		})
	}
}
