package fault

import (
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// maxFlows bounds the memory that peers can make a link spend. Beyond it, every
// QP counts afresh.
const maxFlows = 1 << 15

// flowKey names the requests, or the responses, that go to one QP.
type flowKey struct {
	src, dst netip.Addr
	qp       uint32
	response bool
}

// answerable reports whether a response may belong to the flow's packets.
func (k flowKey) answerable() bool { return !k.response && k.qp != roce.GSIQPN }

// route is the way from one host to another.
type route struct{ src, dst netip.Addr }

type flow struct {
	first, last roce.PSN
	round       int // 0 until a packet has been seen
}

// flows works out the relative PSN and the round of packets.
type flows struct {
	all map[flowKey]flow
	// starts has the first PSN of each answerable flow that has had a packet, sorted.
	starts map[route][]roce.PSN
}

func newFlows() *flows { return &flows{map[flowKey]flow{}, map[route][]roce.PSN{}} }

// observe records a packet that parsed.
func (fs *flows) observe(h *roce.Header, p *roce.Packet, k kind) (psn, round int) {
	if len(fs.all) >= maxFlows {
		clear(fs.all)
		clear(fs.starts)
	}
	if k >= kindCM {
		fs.observeCM(h, p.Payload)
	}
	key := flowKey{h.Src, h.Dst, p.DestQP, p.Opcode.Traits().Any(roce.IsResponse)}
	f, known := fs.all[key]
	if !known {
		f.first = p.PSN
		if key.response {
			f.first = fs.firstRequest(key, p.PSN)
		}
	}
	if f.round == 0 && key.answerable() {
		fs.addStart(route{key.src, key.dst}, f.first)
	}
	if f.round == 0 || p.PSN.Sub(f.last) <= 0 {
		f.round++
	}
	f.last = p.PSN
	fs.all[key] = f
	return p.PSN.Since(f.first), f.round
}

// firstRequest returns the first PSN of the requests that a response answers.
// A packet does not name the QP that it comes from, so this takes the requests in
// the other direction that started most closely before it.
func (fs *flows) firstRequest(response flowKey, psn roce.PSN) roce.PSN {
	starts := fs.starts[route{response.dst, response.src}]
	if len(starts) == 0 {
		return psn
	}
	later, _ := slices.BinarySearch(starts, psn+1)
	first := starts[(later+len(starts)-1)%len(starts)] // before the lowest comes the highest
	if psn.Since(first) >= int(roce.MaxPSN/2) {
		return psn
	}
	return first
}

func (fs *flows) addStart(r route, first roce.PSN) {
	i, _ := slices.BinarySearch(fs.starts[r], first)
	fs.starts[r] = slices.Insert(fs.starts[r], i, first)
}

func (fs *flows) removeStart(r route, first roce.PSN) {
	if i, found := slices.BinarySearch(fs.starts[r], first); found {
		fs.starts[r] = slices.Delete(fs.starts[r], i, i+1)
	}
}

// observeCM starts a QP's count afresh when a new connection names it.
func (fs *flows) observeCM(h *roce.Header, payload []byte) {
	m, _ := mad.Parse(payload)
	key := flowKey{src: h.Dst, dst: h.Src}
	var first roce.PSN
	switch m := m.Message.(type) {
	case *mad.REQ:
		key.qp, first = m.QPN, m.StartingPSN
	case *mad.REP:
		key.qp, first = m.QPN, m.StartingPSN
	default:
		return
	}
	if f, known := fs.all[key]; !known || f.first != first {
		if f.round > 0 && key.answerable() {
			fs.removeStart(route{key.src, key.dst}, f.first)
		}
		fs.all[key] = flow{first: first}
		key.response = true
		delete(fs.all, key)
	}
}
