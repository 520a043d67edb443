package uverbs_test

import (
	"bytes"
	"net/netip"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

// full is the provider's test before a post.
func (q *testQP) full() bool {
	return q.sends.Between(q.sends.Consumer(), q.sends.Producer()) == q.sends.Mask
}

func TestSendsAreRefusedUntilTheQPCanTakeThem(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(7)
	r := p.createQP(cq)
	q := &testQP{p, must(abi.Decode[abi.CreateQPReply](p.ok(r))), p.ringIn(r, 1), p.ringIn(r, 2)}
	expect := func(state string, full bool) {
		t.Helper()
		if q.full() != full {
			t.Fatalf("%s: the ring is full = %v", state, !full)
		}
	}
	expect("new", true)
	q.doorbell() // the provider rings after a refusal too
	q.connect()
	if !p.notice(func(n uverbs.Notice) bool { return strings.Contains(n.Text, "not yet in RTS") }) {
		t.Error("the refusal was not explained")
	}
	expect("RTS", false)
	q.send(1, rxe.OpWrite, signaled)
	cq.expect(1, rxe.StatusSuccess)
	q.move(rxe.StateReset, 0)
	q.move(rxe.StateInit, rxe.AttrPKeyIndex|rxe.AttrPort|rxe.AttrAccess)
	expect("INIT", true)
	q.move(rxe.StateError, 0)
	expect("error", false)
	q.send(2, rxe.OpWrite, 0)
	cq.expect(2, rxe.StatusFlushed)
}

func TestCommandComesAfterThePostsBeforeIt(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(7)
	q := p.newQP(cq)
	for range 200 {
		q.send(1, rxe.OpSend, 0) // no receive awaits it
		q.move(rxe.StateError, 0)
		if cq.waiting() != 1 {
			t.Fatal("the post was not flushed by the time that the QP had failed")
		}
		cq.expect(1, rxe.StatusFlushed)
		q.move(rxe.StateReset, 0)
		q.connect()
	}
}

func TestStrayWriteHidesNoDoorbell(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(7)
	q := p.newQP(cq)
	for _, n := range []int{1, 31, 33, 100000} {
		must(p.rings.Write(make([]byte, n)))
		q.send(1, rxe.OpWrite, signaled)
		cq.expect(1, rxe.StatusSuccess)
	}
}

// usedBytes returns the memory that the context's file takes.
func (p *program) usedBytes() int64 {
	var st unix.Stat_t
	unix.Fstat(int(p.rings.Fd()), &st)
	return st.Blocks * 512
}

func TestDoorbellsAndDestroyedQueuesGiveTheirMemoryBack(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	cq := p.newCQ(7)
	q := p.newQP(cq)
	for range 40000 {
		q.doorbell()
	}
	largest := abi.Encode(abi.CreateCQRequest{Entries: rxe.MaxDepth - 1})
	for range 20000 { // more than a terabyte
		p.ok(p.verb(abi.DestroyCQ, p.ok(p.verb(abi.CreateCQ, largest))[:4]))
	}
	if used := p.usedBytes(); used > 512<<10 {
		t.Errorf("the file takes %d bytes", used)
	}
}

func TestMoreCQsThanAProcessHasMappings(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	for range 70000 {
		p.ok(p.verb(abi.CreateCQ, abi.Encode(abi.CreateCQRequest{Entries: 1})))
	}
}

func TestGIDQueries(t *testing.T) {
	p := newProgram(t, newHost(t).server.Connect)
	query := func(port, index uint64) uverbs.Reply {
		return p.do(abi.Command{Op: abi.QueryGID, Args: abi.QueryGIDRequest{Port: port, Index: index}})
	}
	entry := must(abi.Decode[abi.GIDEntry](p.ok(query(1, 1))))
	if entry.GID != ownAddr.As16() || entry.Index != 1 || entry.Port != 1 || entry.Type != 2 {
		t.Errorf("GID 1 is %+v", entry)
	}
	if r := query(1, 9); r.Errno != syscall.ENODATA {
		t.Errorf("an empty slot gives %+v", r)
	}
	p.refused(query(1, 1<<32+1), syscall.EINVAL)
	p.refused(query(2, 1), syscall.EINVAL)

	table := func(room int) uverbs.Reply {
		return p.do(abi.Command{Op: abi.QueryGIDTable, Args: abi.QueryGIDTableRequest{EntrySize: 40}, Out: [2]abi.Buffer{1: {Size: room}}})
	}
	p.refused(table(40), syscall.EINVAL)
	if all := p.ok(table(400)); le.Uint64(all) != 2 || must(abi.Decode[abi.GIDEntry](all[48:])) != entry {
		t.Errorf("the table is % x", all)
	}
}

// intercepting has each notice pass through before, on the goroutine that sends it.
func intercepting(h *host, before func(uverbs.Notice)) uverbs.Connector {
	return func(notify func(uverbs.Notice)) (uverbs.Backend, error) {
		return h.server.Connect(func(n uverbs.Notice) {
			before(n)
			notify(n)
		})
	}
}

func TestLateEventDoesNotOpenTheRingOfAQPThatWasReset(t *testing.T) {
	h, held, release := newHost(t), make(chan struct{}), make(chan struct{})
	var hold atomic.Bool
	p := newProgram(t, intercepting(h, func(n uverbs.Notice) {
		if n.Kind == uverbs.DevicesChanged && hold.Swap(false) {
			close(held)
			<-release
		}
	}))
	cq := p.newCQ(7)
	q := p.newQP(cq)
	hold.Store(true)
	h.link.AddAddr(netip.MustParsePrefix("192.0.2.9/24")) // whose event holds up those after it
	<-held
	q.send(1, rxe.OpWrite, signaled, func(slot []byte) { le.PutUint32(slot[32:], p.mr.RKey+1) })
	eventually(t, "the failure", func() bool { return cq.waiting() == 1 })
	q.move(rxe.StateReset, 0)
	close(release)
	p.awaitAsync(rxe.EventQPAccessError, qpUser)
	if !q.full() {
		t.Error("the QP takes posts in RESET")
	}
}

// A program may ring as fast as its doorbells are acted on. Others wait for the same locks.
func TestEndlessDoorbellsLeaveRoomForCommands(t *testing.T) {
	var flooder atomic.Pointer[testQP]
	p := newProgram(t, intercepting(newHost(t), func(n uverbs.Notice) {
		if q := flooder.Load(); q != nil && n.Kind == uverbs.Failure {
			must(q.rings.Write(bytes.Repeat(abi.Doorbell(q.Handle), 256)))
		}
	}))
	q := p.newQP(p.newCQ(7))
	q.move(rxe.StateReset, 0)
	flooder.Store(q)
	giveUp := time.AfterFunc(30*time.Second, func() { flooder.Store(nil) })
	defer giveUp.Stop()
	must(q.rings.Write(bytes.Repeat(abi.Doorbell(q.Handle), 256)))
	p.ok(p.verb(abi.AllocPD, nil))
	p.newID(1)
	if flooder.Swap(nil) == nil {
		t.Error("the commands waited until the doorbells stopped")
	}
}
