package daemon

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/rxe"
)

// The cause of a failure names the key, which may still be good for other QPs.
func TestOnlyTheOwnerSeesKeys(t *testing.T) {
	for uid, wantKey := range map[int]bool{0: true, 70001: false} {
		d, _ := start(t, Config{})
		env := Env{Manager: d.host.CM, Client: ctlsock.Peer{UID: uid}, daemon: d, slots: d.slots}
		listener, err := d.host.CM.Listen(":9", cm.ListenConfig{})
		must(t, err)
		accepted := make(chan *cm.Conn, 1)
		go func() {
			conn, _ := listener.Accept(t.Context())
			accepted <- conn
		}()
		client, err := d.host.CM.Dial(t.Context(), "192.0.2.1:9", cm.ConnConfig{})
		must(t, err)
		mr, err := (<-accepted).RegisterMR(make([]byte, 8), rxe.AccessRemoteRead)
		must(t, err)
		source, err := client.RegisterMR(make([]byte, 8), 0)
		must(t, err)

		ctx, stop := context.WithCancel(t.Context())
		var events []string
		_, err = streamTrace(ctx, env, None{}, func(b TraceBatch) {
			for _, e := range b.Events {
				events = append(events, e.String())
			}
			if ctx.Err() == nil {
				must(t, client.QP().PostSend(rxe.SendWR{Op: rxe.OpWrite, Remote: mr.Remote(0), SGL: []rxe.SGE{source.SGE(0, 8)}}))
				_, err := client.QP().Config().SendCQ.Wait(ctx, make([]rxe.WC, 1))
				must(t, err)
				stop()
			}
		})
		stop()
		must(t, err)
		qps, err := QPsCall().Serve(t.Context(), env, None{}, nil)
		must(t, err)
		conns, err := ConnsCall().Serve(t.Context(), env, ConnsArgs{}, nil)
		must(t, err)
		stats, err := StatsCall().Serve(t.Context(), env, None{}, nil)
		must(t, err)
		for _, text := range []string{fmt.Sprint(stats), fmt.Sprint(events), fmt.Sprint(qps), fmt.Sprint(conns)} {
			if strings.Contains(text, fmt.Sprintf("%#x", mr.Key())) != wantKey || !strings.Contains(text, "key ") {
				t.Errorf("uid %d is shown %s", uid, text)
			}
		}
	}
}
