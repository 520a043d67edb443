package rxetest_test

import (
	"errors"
	"testing"
	"time"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

func sendOf(e *rxetest.End, length int, flags rxe.SendFlags) rxe.SendWR {
	return rxe.SendWR{ID: 7, Op: rxe.OpSend, SGL: []rxe.SGE{e.MR.SGE(0, length)}, Flags: flags}
}

func postReceive(t rxetest.T, e *rxetest.End) {
	ok(t, e.QP.PostRecv(rxe.RecvWR{SGL: []rxe.SGE{e.MR.SGE(0, len(e.Buf))}}))
}

func awaitSend(t rxetest.T, e *rxetest.End) {
	var wc [1]rxe.WC
	must(e.SendCQ.Wait(t.Context(), wc[:]))
	ok(t, wc[0].Err)
}

// writeUnsignaled posts n WRITEs, each after the last has had time to finish.
func writeUnsignaled(a, b *rxetest.End, n int) error {
	for range n {
		if err := a.QP.PostSend(rxe.SendWR{Op: rxe.OpWrite, Inline: []byte{1}, Remote: b.MR.Remote(0), Flags: rxe.SendUnsignaled}); err != nil {
			return err
		}
		time.Sleep(time.Millisecond)
	}
	return nil
}

// Each body passes on ordinary devices. On strict ones it fails if it says so.
func TestStrictDevices(t *testing.T) {
	const depth = 256
	changeByte := func(at int) func(rxetest.T, *rxetest.End, *rxetest.End) {
		return func(t rxetest.T, a, b *rxetest.End) {
			postReceive(t, b)
			ok(t, a.QP.PostSend(sendOf(a, 5000, 0)))
			must(a.MR.WriteAt([]byte{1}, int64(at)))
			awaitSend(t, a)
		}
	}
	for name, c := range map[string]struct {
		body func(t rxetest.T, a, b *rxetest.End)
		says string
	}{
		"first byte changed":     {changeByte(0), "buffer-changed-in-flight"},
		"last byte changed":      {changeByte(4999), "request 7 was posted with: the program changed its 5000 bytes"},
		"byte after the message": {body: changeByte(5000)},
		"changed after each completion": {body: func(t rxetest.T, a, b *rxetest.End) {
			for i := range byte(20) {
				postReceive(t, b)
				a.Buf[0] = i
				must(a.Do(t.Context(), sendOf(a, 1, 0)))
				if must(b.Received(t.Context())); b.Buf[0] != i {
					t.Errorf("message %d brought %d", i, b.Buf[0])
				}
			}
		}},
		"filled by a READ before a fence": {body: func(t rxetest.T, a, b *rxetest.End) {
			b.Buf[0] = 9
			read := rxe.SendWR{Op: rxe.OpRead, SGL: []rxe.SGE{a.MR.SGE(0, 1)}, Remote: b.MR.Remote(0), Flags: rxe.SendUnsignaled}
			write := rxe.SendWR{Op: rxe.OpWrite, SGL: read.SGL, Remote: b.MR.Remote(1), Flags: rxe.SendFence}
			ok(t, a.QP.PostSend(read, write))
			if awaitSend(t, a); b.Buf[1] != 9 {
				t.Errorf("the WRITE brought %d", b.Buf[1])
			}
		}},
		"changed while the device writes beside it": {func(t rxetest.T, a, b *rxetest.End) {
			postReceive(t, b)
			ok(t, a.QP.PostSend(sendOf(a, 8, 0)))
			must(a.MR.WriteAt([]byte{1}, 0))
			must(b.Do(t.Context(), rxe.SendWR{Op: rxe.OpWrite, Inline: []byte{1}, Remote: a.MR.Remote(8)}))
			awaitSend(t, a)
		}, "buffer-changed-in-flight"},
		"inline behind a held send": {body: func(t rxetest.T, a, b *rxetest.End) {
			ok(t, a.QP.PostSend(rxe.SendWR{Op: rxe.OpWrite, SGL: []rxe.SGE{a.MR.SGE(0, 1)}, Remote: b.MR.Remote(0), Flags: rxe.SendUnsignaled}))
			if must(a.Do(t.Context(), rxe.SendWR{Op: rxe.OpWrite, Inline: []byte{2}, Remote: b.MR.Remote(0)})); b.Buf[0] != 2 {
				t.Errorf("the requests passed each other")
			}
		}},
		"never signalled": {func(_ rxetest.T, a, b *rxetest.End) { writeUnsignaled(a, b, depth+1) }, "send-queue-stuck"},
		"signalled just in time": {body: func(t rxetest.T, a, b *rxetest.End) {
			for range 3 {
				ok(t, writeUnsignaled(a, b, depth-1))
				must(a.Do(t.Context(), rxe.SendWR{Op: rxe.OpWrite, Remote: b.MR.Remote(0)}))
			}
		}},
		"drained while held": {body: func(t rxetest.T, a, b *rxetest.End) {
			postReceive(t, b)
			ok(t, a.QP.PostSend(sendOf(a, 1, 0)))
			ok(t, a.QP.Drain(t.Context()))
			must(b.Received(t.Context())) // the send has left all the same
			ok(t, a.QP.PostSend(sendOf(a, 1, rxe.SendUnsignaled)))
			time.Sleep(time.Second)
			if n := must(a.SendCQ.Poll(make([]rxe.WC, 3))); n != 2 {
				t.Errorf("2 requests have %d completions", n)
			}
		}},
		"never received": {func(t rxetest.T, a, _ *rxetest.End) {
			ok(t, a.QP.PostSend(sendOf(a, 1, 0)))
			time.Sleep(time.Second)
		}, "receiver-not-ready"},
		"never received, and destroyed": {func(t rxetest.T, a, _ *rxetest.End) {
			ok(t, a.QP.PostSend(sendOf(a, 1, 0)))
			time.Sleep(time.Second)
			ok(t, a.QP.Close())
		}, "never delivered request 7"},
		"received late": {body: func(t rxetest.T, a, b *rxetest.End) {
			ok(t, a.QP.PostSend(sendOf(a, 1, 0)))
			time.Sleep(2 * time.Second)
			postReceive(t, b)
			awaitSend(t, a)
		}},
		"given up at once": {body: func(t rxetest.T, a, _ *rxetest.End) {
			ok(t, a.QP.PostSend(sendOf(a, 1, 0)))
			time.Sleep(100 * time.Millisecond)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			body := func(t rxetest.T, n *rxetest.Network) {
				a, b := n.Connect(n.AddHost("a"), n.AddHost("b"), func(attr *rxe.QPAttr) { attr.RNRRetry, attr.MinRNRTimer = 7, 20 })
				c.body(t, a, b)
			}
			if f := verdict(t, body, rxetest.Option{}); f.Outcome != "" {
				t.Errorf("on ordinary devices the outcome is %q:\n%s", f.Outcome, f.Log)
			}
			f := verdict(t, body, rxetest.StrictDevices())
			if contains(t, f.Log, c.says); (f.Outcome == "") != (c.says == "") {
				t.Errorf("on strict devices the outcome is %q:\n%s", f.Outcome, f.Log)
			}
		})
	}
}

// Slots that are kept fill the queue even if a later request will free them.
func TestStrictSendQueueKeepsSlots(t *testing.T) {
	f := verdict(t, func(t rxetest.T, n *rxetest.Network) {
		a, b := n.Connect(n.AddHost("a"), n.AddHost("b"))
		ok(t, writeUnsignaled(a, b, 255))
		last := rxe.SendWR{Op: rxe.OpWrite, SGL: []rxe.SGE{a.MR.SGE(0, 1)}, Remote: b.MR.Remote(0)}
		ok(t, a.QP.PostSend(last))
		if err := a.QP.PostSend(last); !errors.Is(err, rxe.ErrQueueFull) {
			t.Errorf("the 257th post gave %v", err)
		}
		awaitSend(t, a)
		must(a.Do(t.Context(), last))
	}, rxetest.StrictDevices())
	if f.Outcome != "" {
		t.Error(f.Log)
	}
}
