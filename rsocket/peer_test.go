package rsocket

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

// The memory of a scripted peer is its table and then its buffer.
const (
	peerTable  = 256 * offerLen
	peerBuffer = 1 << 16
)

// scriptedPeer is a client whose every message the test chooses.
type scriptedPeer struct {
	*cm.Conn
	w      *world
	mr     *rxe.MR
	theirs hello
}

// script connects a scripted peer that has so many receives. edit may change its hello.
// If the listener refuses, both results are nil.
func (w *world) script(cfg Config, receives int, edit func(*hello)) (*scriptedPeer, *Conn) {
	w.t.Helper()
	l, p, greeting := w.listen(cfg), &scriptedPeer{w: w}, make([]byte, helloLen)
	defer l.Close()
	var err error
	p.Conn, err = w.client.CM().Dial(w.t.Context(), w.address(), cm.ConnConfig{
		PrivateData: greeting, QP: rxe.QPConfig{SendDepth: 4096, RecvDepth: 4096}, MinRNRTimer: 31,
		Setup: func(c *cm.Conn) (err error) {
			if p.mr, err = c.RegisterMR(make([]byte, peerTable+peerBuffer), peerWrites); err != nil {
				return err
			}
			h := hello{binary.LittleEndian, 384, offer{p.mr.Remote(0), 2}, offer{p.mr.Remote(peerTable), peerBuffer}}
			edit(&h)
			h.append(greeting[:0])
			return c.QP().PostRecv(make([]rxe.RecvWR, receives)...)
		},
	})
	if _, refused := errors.AsType[*cm.RejectError](err); refused {
		return nil, nil
	}
	w.must(err)
	w.t.Cleanup(func() { p.Close() })
	p.theirs, err = parseHello(p.PrivateData())
	w.must(err)
	return p, w.keep(l.Accept())
}

func plain(*hello) {}

func (p *scriptedPeer) post(wr rxe.SendWR) {
	wr.Flags = rxe.SendUnsignaled
	p.w.must(p.QP().PostSend(wr))
	time.Sleep(time.Millisecond)
}

func (p *scriptedPeer) say(imm uint32, to rxe.Remote, data []byte) {
	p.post(rxe.SendWR{Op: rxe.OpWriteImm, Imm: imm, Remote: to, Inline: data})
}

// heard returns the messages that have come since the last call.
func (p *scriptedPeer) heard() (imms []uint32) {
	time.Sleep(time.Millisecond)
	wcs := make([]rxe.WC, 4096)
	n, _ := p.CQ().Poll(wcs)
	for _, wc := range wcs[:n] {
		if wc.Err == nil {
			imms = append(imms, wc.Imm)
		}
	}
	return imms
}

func (p *scriptedPeer) memory(offset, n int) []byte {
	b := make([]byte, n)
	p.mr.ReadAt(b, int64(offset))
	return b
}

func TestHelloOnTheWire(t *testing.T) {
	h := hello{binary.BigEndian, 0x0180, offer{rxe.Remote{Addr: 0x1112131415161718, RKey: 0x21222324}, 2}, offer{rxe.Remote{Addr: 0x3132333435363738, RKey: 0x41424344}, 1 << 16}}
	const want = "0101" + "0180" + "00000000" + "1112131415161718" + "21222324" + "00000002" + "3132333435363738" + "41424344" + "00010000"
	if got := hex.EncodeToString(h.append(nil)); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if back, err := parseHello(h.append(nil)); back != h || err != nil {
		t.Errorf("parsed %v, %v", back, err)
	}
}

// The peer plays a sender that empties a slot only with the last byte of its buffer.
func TestOffersFitThePeersTable(t *testing.T) {
	for _, order := range []byteOrder{binary.LittleEndian, binary.BigEndian} {
		for _, slots := range []int{1, 2, 3, 7} {
			t.Run(fmt.Sprint(order, slots), func(t *testing.T) {
				inBubble(t, func(t *testing.T, w *world) {
					p, c := w.script(Config{Buffer: minBuffer}, 100, func(h *hello) { h.order, h.table.length = order, uint32(slots) })
					p.mr.WriteAt(p.theirs.first.append(nil, order), 0)
					data := noise(8000)
					done := later(func() error { w.reads(c, data); return nil })
					for rest, slot := data, 0; len(rest) > 0; {
						o := parseOffer(p.memory(slot*offerLen, offerLen), order)
						n := min(len(rest), int(o.length), 100)
						if n == 0 {
							t.Fatalf("slot %d is empty with %d bytes to go", slot, len(rest))
						}
						left := offer{rxe.Remote{Addr: o.Addr + uint64(n), RKey: o.RKey}, o.length - uint32(n)}
						if p.mr.WriteAt(left.append(nil, order), int64(slot*offerLen)); left.length == 0 {
							slot = (slot + 1) % slots
						}
						p.say(uint32(n), o.Remote, rest[:n])
						rest = rest[n:]
					}
					p.say(msgShutdown, rxe.Remote{}, nil)
					if <-done; !bytes.Equal(p.memory(slots*offerLen, offerLen), make([]byte, offerLen)) {
						t.Error("an offer went beyond the table")
					}
					p.Close()
				})
			})
		}
	}
}

func TestWriterKeepsToCreditAndOffers(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		p, c := w.script(Config{}, 100, func(h *hello) { h.credits, h.first.length = 2, 7 })
		expect := func(want ...uint32) {
			t.Helper()
			if got := p.heard(); fmt.Sprint(got) != fmt.Sprint(want) {
				t.Fatalf("the peer got the messages %x, want %x", got, want)
			}
		}
		done := later(func() error {
			return errors.Join(second(c.Write([]byte("ab"))), second(c.Write([]byte("cde"))), second(c.Write([]byte("fghi"))), c.CloseWrite(), c.Close())
		})
		expect(2, 3)
		p.say(kindCredit|1<<16|9, rxe.Remote{}, nil) // librdmacm's sum may pass 16 bits
		expect(2)
		slot := p.theirs.table.Remote
		slot.Addr += offerLen
		p.say(kindCredit|9, slot, offer{p.mr.Remote(peerTable + 8), 100}.append(nil, binary.LittleEndian))
		expect(2, 0xe0000002, 0xe0000000)
		if w.must(<-done); string(p.memory(peerTable, 11)) != "abcdefg\x00hi\x00" {
			t.Errorf("the peer has %q", p.memory(peerTable, 11))
		}
	})
}

func TestHarmlessMessagesAreIgnored(t *testing.T) {
	inBubble(t, func(_ *testing.T, w *world) {
		p, c := w.script(Config{}, 1, plain)
		p.post(rxe.SendWR{Op: rxe.OpWrite}) // a keep-alive
		for _, imm := range []uint32{kindControl | 1, kindIOMap | 3, kindData} {
			p.say(imm, rxe.Remote{}, nil)
		}
		p.say(2, p.theirs.first.Remote, []byte("ok"))
		p.say(msgDisconnect, rxe.Remote{}, nil)
		w.reads(c, []byte("ok"))
	})
}

func TestViolations(t *testing.T) {
	for want, play := range map[string]func(p *scriptedPeer){
		"reserved type 5":                      func(p *scriptedPeer) { p.say(5<<29, rxe.Remote{}, nil) },
		"sent a SEND":                          func(p *scriptedPeer) { p.post(rxe.SendWR{Op: rxe.OpSendImm}) },
		"announced 99 bytes with a WRITE of 0": func(p *scriptedPeer) { p.say(99, rxe.Remote{}, nil) },
		"sent 200 bytes, and had room for 56": func(p *scriptedPeer) {
			p.say(200, p.theirs.first.Remote, make([]byte, 200))
			p.say(200, p.theirs.first.Remote, make([]byte, 200))
		},
		"after the end": func(p *scriptedPeer) {
			p.say(msgShutdown, rxe.Remote{}, nil)
			p.say(1, p.theirs.first.Remote, []byte("x"))
		},
	} {
		t.Run(want, func(t *testing.T) {
			inBubble(t, func(t *testing.T, w *world) {
				p, c := w.script(Config{Buffer: minBuffer}, 10, plain)
				play(p)
				err := second(c.Write([]byte("x")))
				if w.fails(err, "write", syscall.EPROTO); !strings.Contains(fmt.Sprint(err), want) {
					t.Error(err)
				}
			})
		})
	}
}

func TestCloseIsBounded(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		_, c := w.script(Config{}, 0, plain)
		w.must(second(c.Write([]byte("x"))))
		start := time.Now()
		if w.fails(c.Close(), "close", syscall.ETIMEDOUT); time.Since(start) != lingerTimeout {
			t.Errorf("Close took %v", time.Since(start))
		}
	})
}

// A peer that takes no messages fills the send queue with data and offers. Both ends go on once it does.
func TestFullSendQueue(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		p, c := w.script(Config{Buffer: minBuffer}, 0, func(h *hello) { h.credits, h.table.length = 5000, 4 })
		writing := later(func() (err error) {
			for i := 0; i < 1000 && err == nil; i++ {
				_, err = c.Write([]byte{1})
			}
			return err
		})
		reading := later(func() error { return second(io.Copy(io.Discard, c)) })
		for c.snapshot().room > c.snapshot().received {
			p.say(256, p.theirs.first.Remote, make([]byte, 256))
		}
		if posted := c.queue.posted.Load(); posted != creditSlots {
			t.Fatalf("%d requests are posted", posted)
		}
		w.must(p.QP().PostRecv(make([]rxe.RecvWR, 2000)...))
		w.must(<-writing)
		if time.Sleep(time.Second); c.snapshot().room-c.snapshot().received != minBuffer {
			t.Error("the reader has not made its offers")
		}
		p.say(msgDisconnect, rxe.Remote{}, nil)
		w.must(<-reading)
	})
}

// dice deals out a fuzzer's bytes, and zeros after them.
type dice struct{ bytes.Buffer }

func (d *dice) roll(n int) int {
	b, _ := d.ReadByte()
	return int(b) % n
}

// number is usual, near it, or anything.
func (d *dice) number(usual uint64) uint64 {
	switch d.roll(8) {
	case 5:
		return usual + uint64(d.roll(256)) - 128
	case 6:
		return uint64(d.roll(256))
	case 7:
		var b [8]byte
		d.Read(b[:])
		return binary.LittleEndian.Uint64(b[:])
	}
	return usual
}

func (d *dice) bend(o offer) offer {
	return offer{rxe.Remote{Addr: d.number(o.Addr), RKey: uint32(d.number(uint64(o.RKey)))}, uint32(d.number(uint64(o.length)))}
}

// FuzzHostilePeer lets a peer bend every number of the protocol while the victim reads
// and writes. The victim must read no byte that the peer did not write, send none that
// it was not given, keep to its memory, and close in time.
func FuzzHostilePeer(f *testing.F) {
	f.Add([]byte{})
	for seed := range 16 {
		script := noise(400 + seed)
		for i := range script {
			if i < 8 || script[i]%8 >= 5 && i%(3*seed+1) != 0 { // later seeds bend less, and get further
				script[i] &^= 4
			}
		}
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		inBubble(t, func(t *testing.T, w *world) {
			var d dice
			d.Write(script[:min(len(script), 2000)])
			const buffer = 4 * minBuffer
			p, c := w.script(Config{Buffer: buffer}, 4096, func(h *hello) {
				h.credits, h.table, h.first = uint16(d.number(20)), d.bend(h.table), d.bend(offer{h.first.Remote, 3000})
			})
			if p == nil {
				return
			}
			for v := (victim{Conn: c, t: t}); d.Len() > 0; {
				if v.step(&d, p); held(c) > 2*buffer {
					t.Fatalf("the connection holds %d bytes", held(c))
				}
			}
			start := time.Now()
			if c.Close(); time.Since(start) > lingerTimeout {
				t.Errorf("Close took %v", time.Since(start))
			}
		})
	})
}

const peersByte, victimsByte = 0xaa, 0x55

type victim struct {
	*Conn
	t                       *testing.T
	announced, got          int
	written, sent, nextSlot int
}

func (v *victim) step(d *dice, p *scriptedPeer) {
	size := d.roll(256) << d.roll(5)
	v.SetDeadline(time.Now().Add(time.Millisecond))
	switch d.roll(8) {
	case 0, 1, 2: // data, to one of the victim's buffers
		target, data := v.reader.segments[0].offer(), bytes.Repeat([]byte{peersByte}, min(size, rxe.MaxInline))
		if s := &v.reader.segments[d.roll(segments)]; s.mr != nil {
			target = s.offer()
		}
		op := []rxe.Op{rxe.OpWriteImm, rxe.OpWrite, rxe.OpSend, rxe.OpSendImm}[d.number(0)%4]
		p.post(rxe.SendWR{Op: op, Imm: uint32(d.number(0))<<29 | uint32(d.number(uint64(len(data)))), Remote: d.bend(target).Remote, Inline: data})
		v.announced += len(data)
	case 3: // an offer
		slot := p.theirs.table.Remote
		v.nextSlot++
		slot.Addr += d.number(uint64(v.nextSlot % segments * offerLen))
		p.say(kindCredit|uint32(uint16(d.number(1000))), slot, d.bend(offer{p.mr.Remote(peerTable), uint32(size)}).append(nil, binary.LittleEndian))
	case 4, 5:
		b := make([]byte, size)
		n, err := v.Read(b)
		if v.got += n; v.got > v.announced || len(bytes.Trim(b[:n], "\x00\xaa")) > 0 {
			v.t.Fatalf("read %d of the peer's %d bytes, lastly %x", v.got, v.announced, b[:n])
		}
		v.expected(err)
	default:
		n, err := v.Write(bytes.Repeat([]byte{victimsByte}, size))
		v.written += n
		for _, imm := range p.heard() {
			if imm&kindMask == kindData {
				v.sent += int(imm)
			}
		}
		if v.expected(err); v.sent > v.written {
			v.t.Fatalf("sent %d bytes of %d", v.sent, v.written)
		}
	}
}

func (v *victim) expected(err error) {
	for _, known := range []error{nil, io.EOF, os.ErrDeadlineExceeded, syscall.EPIPE, syscall.EPROTO, syscall.ECONNRESET, syscall.ECONNABORTED} {
		if errors.Is(err, known) {
			return
		}
	}
	v.t.Fatal(err)
}
