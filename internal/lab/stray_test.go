package lab

import (
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// arriving is a link on which the same packets arrive every time.
type arriving struct {
	link.Link
	qps   []uint32
	woken bool
}

func (a *arriving) Receive() (packets []link.Packet) {
	for _, qpn := range a.qps {
		p := roce.KeepAlive(qpn, 0)
		packets = append(packets, link.Packet{Data: p.AppendHeaders(nil, 0), Interface: int(qpn)})
	}
	return packets
}

func (a *arriving) Wake() { a.woken = true }

func TestPacketsForAnEarlierCaseAreLeftOut(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	d, err := daemon.Start(daemon.Config{Links: []link.Link{link.NewNetwork().AddHost("a", netip.MustParsePrefix("192.0.2.1/24"))}})
	must(err)
	defer d.Close()
	dev := d.Manager().Devices()[0]
	pd, err := dev.AllocPD()
	must(err)
	cq, err := dev.CreateCQ(1)
	must(err)
	qp, err := pd.CreateQP(rxe.QPConfig{SendCQ: cq, RecvCQ: cq})
	must(err)
	var owner atomic.Pointer[daemon.Daemon]
	owner.Store(d)
	own := qp.Num()
	stray := own%0x400000 + 0x500000 // in another block
	must(qp.Close())                 // what comes late is still this case's

	wire := &arriving{qps: []uint32{stray, roce.GSIQPN, own, stray, roce.MulticastQPN}}
	var got []uint32
	for _, p := range (withoutStrays{wire, &owner}).Receive() {
		got = append(got, uint32(p.Interface))
	}
	if want := []uint32{roce.GSIQPN, own, roce.MulticastQPN}; !slices.Equal(got, want) {
		t.Errorf("got packets for %v, want %v", got, want)
	}
	if wire.qps = []uint32{stray}; len(withoutStrays{wire, &owner}.Receive()) > 0 || !wire.woken {
		t.Error("a batch of strays must be empty, and wake the receiver")
	}
}
