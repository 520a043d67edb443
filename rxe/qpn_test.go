package rxe_test

import (
	"slices"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// firstNumber returns the number of the first QP of a device on l.
func firstNumber(t *testing.T, l link.Link, cfg rxe.Config) uint32 {
	t.Helper()
	h := &host{t: t}
	h.start(l, cfg)
	defer func() { check(t, h.dev.Close()) }()
	return h.newQP(rxe.QPConfig{}).Num()
}

func TestRestartedHostGetsNoMessageOfItsPredecessor(t *testing.T) {
	for _, kind := range []rxe.QPType{rxe.RC, rxe.UC} {
		twoHosts(t, func(t *testing.T, a, b *host) {
			oldClient := a.newQP(rxe.QPConfig{Type: kind})
			oldServer := b.newQP(rxe.QPConfig{Type: kind})
			ends := func(client, server *rxe.QP) {
				ec, es := must(client.Endpoint(ipv4Index)), must(server.Endpoint(ipv4Index))
				ec.PSN, es.PSN = 0, 0 // as many programs have it
				check(t, client.Connect(t.Context(), ec, es))
				check(t, server.Connect(t.Context(), es, ec))
			}
			ends(oldClient, oldServer)
			check(t, b.dev.Close())
			b.start(b.wire.Reopen(), rxe.Config{})
			server := b.newQP(rxe.QPConfig{Type: kind})
			ends(a.newQP(rxe.QPConfig{Type: kind}), server)
			b.postRecv(server, 1, 0, 8)

			a.post(oldClient, rxe.SendWR{Op: rxe.OpSend, Inline: []byte("old")})
			b.expectNothing()
			b.expectDrops("unknown_qp", 1)
		})
	}
}

func TestQPNumbersInMemoryDifferAfterARestartAndRepeatInEveryRun(t *testing.T) {
	run := func() []uint32 {
		network := link.NewNetwork()
		wire := plugIn(network, 1)
		numbers := []uint32{firstNumber(t, link.NewCapture(wire), rxe.Config{})}
		for range 8 {
			numbers = append(numbers, firstNumber(t, link.NewCapture(wire.Reopen()), rxe.Config{}))
		}
		wire.Remove()
		return append(numbers, firstNumber(t, plugIn(network, 1), rxe.Config{})) // another MAC, the same address
	}
	numbers := run()
	if again := run(); numbers[0] != 17 || !slices.Equal(numbers, again) {
		t.Fatalf("one run has %v, and the next %v", numbers, again)
	}
	slices.Sort(numbers)
	for i := range numbers[1:] {
		if numbers[i+1]-numbers[i] < 1<<19 || numbers[i+1] >= 1<<24 {
			t.Fatalf("the starts %v leave no room for half a million QPs each", numbers)
		}
	}
}

func TestQPNumbersAreRandomWherePredecessorsAreUnknown(t *testing.T) {
	type foreign struct{ link.Link }
	for name, open := range map[string]func() link.Link{
		"loopback":     func() link.Link { return link.NewLoopback(gidtable.Interface{}) },
		"another link": func() link.Link { return foreign{plugIn(link.NewNetwork(), 1)} },
	} {
		seen := map[uint32]bool{}
		for range 8 {
			seen[firstNumber(t, open(), rxe.Config{})] = true
		}
		if len(seen) < 7 { // two may be the same by chance
			t.Errorf("%s: eight devices started at %v", name, seen)
		}
		if got := firstNumber(t, open(), rxe.Config{LowestQPN: true}); got != 17 {
			t.Errorf("%s: LowestQPN started at %d", name, got)
		}
	}
}

func TestSeparateLoopbackDevicesDoNotTalkToThemselves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := &host{t: t}, &host{t: t}
		for _, h := range []*host{a, b} {
			h.start(link.NewLoopback(gidtable.Interface{}), rxe.Config{})
			defer h.dev.Close()
		}
		qa, qb := a.newQP(rxe.QPConfig{}), b.newQP(rxe.QPConfig{})
		if qa.Num() == qb.Num() { // by chance
			qb = b.newQP(rxe.QPConfig{})
		}
		join(t, qa, qb, ipv4Index)
		a.post(qa, rxe.SendWR{ID: 1, Op: rxe.OpWrite})
		a.expect(1, rxe.StatusRetryExceeded, "127.0.0.1 is this device's own address, and it has no QP")
	})
}
