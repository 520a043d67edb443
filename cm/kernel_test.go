package cm_test

import (
	"bytes"
	"os"
	"testing"

	"github.com/google/gopacket/pcapgo"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// kernelHandshake returns a REQ from 192.0.2.1 to 192.0.2.2, and the REP to it, as two kernels sent them.
func kernelHandshake() (*mad.REQ, *mad.REP) {
	r := must(pcapgo.NewReader(bytes.NewReader(must(os.ReadFile("../roce/testdata/cm-connect-disconnect.pcap")))))
	var messages []mad.Message
	for len(messages) < 2 {
		frame, _, err := r.ReadPacketData()
		check(err)
		var p roce.Packet
		if transport, err := new(roce.Header).ParseFrame(frame); err == nil && p.Parse(transport) == nil {
			messages = append(messages, must(mad.Parse(p.Payload)).Message)
		}
	}
	return messages[0].(*mad.REQ), messages[1].(*mad.REP)
}

func TestREQIsTheKernels(t *testing.T) {
	want, _ := kernelHandshake()
	header, private, _ := mad.ParseIPHeader(want.PrivateData[:])
	withPeer(t, func(h *host, p *peer) {
		id := h.id()
		check(id.Bind(header.Src))
		check(h.route(id, ap("192.0.2.2:7471")).Connect(&cm.ConnParam{
			QPN: want.QPN, PrivateData: private, FlowControl: want.FlowControl,
			ResponderResources: want.ResponderResources, InitiatorDepth: want.InitiatorDepth,
			RetryCount: want.RetryCount, RNRRetryCount: want.RNRRetryCount,
		}))
		got := expect[*mad.REQ](p)
		got.LocalID, got.GUID, got.StartingPSN = want.LocalID, want.GUID, want.StartingPSN
		equal(h.t, "the REQ", *got, *want)
	})
}

func TestREPIsTheKernels(t *testing.T) {
	req, want := kernelHandshake()
	inEmptyWorld(t, func(w *world) {
		wire, addr := w.plug() // the REQ is from the first address, whose owner gets the REP
		h := w.host()
		p := w.peer(h)
		p.wire, p.header.Src, p.header.SrcMAC = wire, addr, wire.Interface().MAC
		listener := h.id()
		check(listener.Bind(h.at(7471)))
		check(listener.Listen(0))
		p.send(req)
		check(h.own(h.next(cm.EventConnectRequest).ID).Accept(&cm.ConnParam{
			QPN: want.QPN, PrivateData: want.PrivateData[:], FlowControl: want.FlowControl,
			ResponderResources: want.ResponderResources, InitiatorDepth: want.InitiatorDepth, RNRRetryCount: want.RNRRetryCount,
		}))
		got := expect[*mad.REP](p)
		got.LocalID, got.GUID, got.StartingPSN = want.LocalID, want.GUID, want.StartingPSN
		equal(w.t, "the REP", *got, *want)
	})
}
