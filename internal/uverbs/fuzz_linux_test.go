package uverbs_test

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

// A script is a series of steps. Each is its kind, an argument, the length of a
// body in words, and that body.
const (
	stepVerb       = iota // the argument is the command
	stepExtended          // the same
	stepCM                // the same
	stepSend              // the argument is the opcode, and the body is XORed into a valid request
	stepRecv              // a valid receive, on each QP
	stepScribble          // the argument picks a ring, and the body is an offset in it and noise
	stepDoorbell          // of each QP, after a stray write of the body
	stepLoseDevice        // for the bystander too
	stepCloseFile         // the argument is the file
	stepKinds
)

func step(kind, arg byte, body ...byte) []byte {
	return append([]byte{kind, arg, byte(len(body) / 4)}, body...)
}

// victim is a program with one of most things, and the means to take its device away.
type victim struct {
	*program
	host       *host
	qps        []*testQP
	rings      []*testRing
	deviceLost bool
}

func newVictim(t *testing.T, h *host) *victim {
	v := &victim{host: h}
	connect := h.server.Connect
	v.program = newProgram(t, connect)
	cq := v.newCQ(7)
	own := v.newQP(cq)
	sharing, _ := v.newSharingQP(cq, 3)
	v.qps, v.rings = []*testQP{own, sharing}, []*testRing{cq.ring, own.sends, own.recvs, sharing.sends, sharing.recvs}
	v.resolve(v.newID(1))
	return v
}

func (v *victim) run(kind, arg byte, body []byte) {
	switch kind % stepKinds {
	case stepVerb, stepExtended:
		if c, err := command(abi.Op(arg), kind%stepKinds == stepExtended, body); err == nil {
			v.explained(v.do(c))
		}
	case stepCM:
		v.explained(v.ucma(abi.CMOp(arg), body))
	case stepSend:
		q := v.qps[arg>>7]
		q.stage(1, rxe.Op(arg&0x7f), signaled, func(slot []byte) {
			for i := range min(len(body), len(slot)) {
				slot[i] ^= body[i]
			}
		})
		q.doorbell()
	case stepRecv:
		for _, q := range v.qps {
			q.recv(2)
		}
	case stepScribble:
		if ring := v.rings[int(arg)%len(v.rings)]; len(body) >= 4 {
			copy(ring.mem[int(le.Uint16(body))%ring.Size():], body[4:])
		}
	case stepDoorbell:
		must(v.program.rings.Write(body))
		for _, q := range v.qps {
			q.doorbell()
		}
	case stepLoseDevice:
		v.host.dev.Close()
		v.deviceLost = true
	case stepCloseFile:
		v.explained(v.backend.Do(uverbs.Request{Action: uverbs.CloseFile, File: uverbs.File(arg)}))
	}
}

// explained checks that a refusal has a cause, unless the library expects it.
func (v *victim) explained(r uverbs.Reply) {
	v.t.Helper()
	if r.Errno != 0 && r.Why == "" && r.Errno != syscall.EAGAIN && r.Errno != syscall.EAFNOSUPPORT {
		v.t.Errorf("%q has no reason", r.Errno)
	}
}

// FuzzCommands has a program send any commands and write anything into its rings,
// while it may lose its device or its daemon. Its end frees all that it had, and
// another program on the device notices nothing but the loss of that.
func FuzzCommands(f *testing.F) {
	const producer, consumer, firstSlot = 128, 256, 384
	traffic := slices.Concat(step(stepRecv, 0), step(stepSend, byte(rxe.OpSend)), step(stepSend, 0x80|byte(rxe.OpSend)))
	var everything []byte
	for op := range byte(41) {
		// Handle 3 is the CQ, 4 the first QP and 5 the SRQ. ID 1 exists too.
		for i, body := range [][]byte{bytes.Repeat(words(4), 40), bytes.Repeat(words(1, 3), 40), bytes.Repeat(words(5, 1), 8), words(3, 15)} {
			commands := slices.Concat(step(stepVerb, op, body...), step(stepExtended, op, body...), step(stepCM, op, body...))
			everything = append(everything, commands...)
			if i == 0 {
				f.Add(slices.Concat(commands, traffic))
			}
		}
	}
	for _, loss := range []byte{stepDoorbell, stepLoseDevice} {
		f.Add(slices.Concat(traffic, step(loss, 0), traffic, everything, step(stepCloseFile, byte(verbsFile)), traffic))
		for ring := range byte(5) {
			var noise []byte
			for _, at := range []uint32{0, producer, consumer, firstSlot + 28} {
				noise = append(noise, step(stepScribble, ring, words(at, 0xfffffffd, 0xffffffff)...)...)
			}
			f.Add(slices.Concat(traffic, noise, step(loss, 0), step(stepDoorbell, 0), traffic))
		}
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		h := newHost(t)
		bystander := newProgram(t, h.server.Connect)
		bystander.psn = rand.Uint32N(1 << 24) // a peer that knows it can break any connection
		cq := bystander.newCQ(3)
		q := bystander.newQP(cq)
		v := newVictim(t, h)
		for steps := 0; len(script) >= 3 && steps < 600; steps++ {
			end := 3 + min(int(script[2])*4, (len(script)-3)&^3)
			v.run(script[0], script[1], script[3:end])
			script = script[end:]
		}
		q.send(1, rxe.OpWrite, signaled)
		if v.deviceLost {
			cq.expect(1, rxe.StatusFlushed)
			return
		}
		cq.expect(1, rxe.StatusSuccess)
		v.backend.Close()
		if qps, ids := h.dev.QPs(), h.manager.IDs(); len(qps) != 2 || len(ids) != 0 {
			t.Errorf("besides QP1 and the bystander's QP, the program leaves %v and %v", qps, ids)
		}
	})
}
