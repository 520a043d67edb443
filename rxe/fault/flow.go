package fault

import (
	"net/netip"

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

type flow struct {
	first, last roce.PSN
	round       int // 0 until a packet has been seen
}

// flows works out the relative PSN and the round of packets.
type flows map[flowKey]flow

// observe records a packet that parsed.
func (fs flows) observe(h *roce.Header, p *roce.Packet, k kind) (psn, round int) {
	if len(fs) >= maxFlows {
		clear(fs)
	}
	if k >= kindCM {
		fs.observeCM(h, p.Payload)
	}
	key := flowKey{h.Src, h.Dst, p.DestQP, p.Opcode.Traits().Any(roce.IsResponse)}
	f, known := fs[key]
	if !known {
		f.first = p.PSN
		if key.response {
			f.first = fs.firstRequest(key, p.PSN)
		}
	}
	if f.round == 0 || p.PSN.Sub(f.last) <= 0 {
		f.round++
	}
	f.last = p.PSN
	fs[key] = f
	return p.PSN.Since(f.first), f.round
}

// firstRequest returns the first PSN of the requests that a response answers.
// A packet does not name the QP that it comes from, so this takes the requests in
// the other direction that started most closely before it.
func (fs flows) firstRequest(response flowKey, psn roce.PSN) roce.PSN {
	first, best := psn, int(roce.MaxPSN/2)
	for key, f := range fs {
		answered := !key.response && key.qp != roce.GSIQPN && key.src == response.dst && key.dst == response.src
		if since := psn.Since(f.first); answered && f.round > 0 && since < best {
			first, best = f.first, since
		}
	}
	return first
}

// observeCM starts a QP's count afresh when a new connection names it.
func (fs flows) observeCM(h *roce.Header, payload []byte) {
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
	if f, known := fs[key]; !known || f.first != first {
		fs[key] = flow{first: first}
		key.response = true
		delete(fs, key)
	}
}
