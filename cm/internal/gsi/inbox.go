package gsi

import (
	"net/netip"
	"sync"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

// The inbox takes memory only as it fills. When it gets crowded it sheds new
// requests, first of the peers that send many, and keeps room for the messages
// that finish a handshake.
const (
	inboxSize = 4096
	crowded   = inboxSize / 2
	veryFull  = inboxSize * 3 / 4
	fairShare = 8
)

type datagram struct {
	from Origin
	data [mad.Size]byte
}

type completion struct {
	status rxe.Status
	err    error
}

// inbox is QP1's receive queue and completion queue. The device writes each
// datagram to the one landing buffer and completes it before the next.
type inbox struct {
	landing [roce.GRHLen + mad.Size]byte
	sge     rxe.SGE
	ready   chan struct{}

	mu              sync.Mutex
	datagrams       []datagram
	bySource        map[netip.Addr]int
	results         []completion
	malformed, shed uint64
}

var (
	_ rxe.RecvSource     = (*inbox)(nil)
	_ rxe.CompletionSink = (*inbox)(nil)
)

func (in *inbox) Take(wr *rxe.RecvWR) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	wr.SGL = append(wr.SGL, in.sge)
	return len(in.datagrams) < inboxSize
}

// Len is 0, since there is nothing to flush.
func (in *inbox) Len() int { return 0 }

func (in *inbox) Complete(wc rxe.WC) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	switch {
	case !wc.Op.IsRecv():
		in.results = append(in.results, completion{wc.Status, wc.Err})
	case wc.Status == rxe.StatusSuccess:
		in.file(&wc)
	}
	chans.Signal(in.ready)
	return true
}

func (in *inbox) file(wc *rxe.WC) {
	var h roce.Header
	payload := in.landing[roce.GRHLen:wc.ByteLen]
	attribute, err := mad.Peek(payload)
	if err != nil || h.ParseGRH(in.landing[:roce.GRHLen]) != nil || !answerable(&h, wc.SrcMAC) {
		in.malformed++
		return
	}
	if n := len(in.datagrams); (attribute == mad.AttrREQ || attribute == mad.AttrSIDRREQ) &&
		(n >= veryFull || n >= crowded && in.bySource[h.Src] >= fairShare) {
		in.shed++
		return
	}
	if in.bySource == nil {
		in.bySource = map[netip.Addr]int{}
	}
	in.bySource[h.Src]++
	reply := Path{
		Dest: h.Src, DestMAC: wc.SrcMAC, LearnedMAC: wc.SrcMAC, GIDIndex: wc.GIDIndex,
		TrafficClass: h.TrafficClass &^ roce.ECNMask, FlowLabel: h.FlowLabel,
	}
	in.datagrams = append(in.datagrams, datagram{Origin{reply, h.Dst}, [mad.Size]byte(payload)})
}

// answerable reports whether a reply would go to one host, without a lookup that could wait.
func answerable(h *roce.Header, mac roce.MAC) bool {
	const groupBit = 1
	return !h.Src.IsMulticast() && !h.Src.IsUnspecified() && mac[0]&groupBit == 0 &&
		(mac != roce.MAC{} || h.Src == h.Dst)
}

func (in *inbox) pop(d *datagram) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.datagrams) == 0 {
		return false
	}
	*d, in.datagrams = in.datagrams[0], in.datagrams[1:]
	if in.bySource[d.from.Reply.Dest]--; in.bySource[d.from.Reply.Dest] == 0 {
		delete(in.bySource, d.from.Reply.Dest)
	}
	if len(in.datagrams) == 0 {
		in.datagrams = nil
	}
	return true
}

func (in *inbox) takeResults() []completion {
	in.mu.Lock()
	defer in.mu.Unlock()
	results := in.results
	in.results = nil
	return results
}

func (in *inbox) losses() (malformed, shed uint64) {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.malformed, in.shed
}
