package decode

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/conntrack"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

func track(frames ...dissect.Frame) []conntrack.Connection {
	var t conntrack.Tracker
	for i, f := range frames {
		f.Number = i + 1
		dissect.Dissect(f, func(p *dissect.Packet) { t.Add(p) })
	}
	return t.Connections()
}

// Each capture's fault is the one that was provoked to make it. The rest have none.
func TestSummariesOfCaptures(t *testing.T) {
	want := map[string]struct{ fault, outcome string }{
		"cm-drep-lost":              {"DREQ again after 4.63s: its answer was lost", "disconnected by 192.0.2.1"},
		"cm-dreq-timeout":           {"DREQ again", "no answer to 16 DREQs"},
		"cm-mra":                    {"REQ again", "disconnected"},
		"cm-rej-consumer":           {`(reason 28), private data "no thanks"`, "rejected by 192.0.2.2"},
		"cm-rej-destroy":            {"(reason 28)", "rejected"},
		"cm-rej-no-listener":        {"(reason 8)", "rejected"},
		"cm-rej-stale":              {"stale connection", "rejected"},
		"cm-rep-timeout":            {"REP again after 4.16s: no answer", "rejected"},
		"cm-req-timeout":            {"REQ again after 4.61s: no answer", "no answer to 16 REQs"},
		"cm-rtu-lost":               {"REP again after 4.17s: its answer was lost", "disconnected"},
		"cm-sidr-no-listener":       {"(status 1)", "refused"},
		"cm-sidr-timeout":           {"SIDR_REQ again", "no answer to 16 SIDR_REQs"},
		"rc-ack-lost":               {"0x1000 again after 286ms: its acknowledgement was lost", ""},
		"rc-atomic-duplicate":       {"its acknowledgement was lost", ""},
		"rc-nak-remote-access":      {"0x1001 with NAK remote access error", "both QPs failed"},
		"rc-nak-remote-access-read": {"0x1000 with NAK remote access error", "both QPs failed"},
		"rc-nak-send-too-long":      {"receive that is too small", "both QPs failed"},
		"rc-read-response-lost":     {"0x1002 again after 1.1s: a READ response was lost", ""},
		"rc-retry-exhausted":        {"no acknowledgement came in time", "never acknowledged in 4 tries"},
		"rc-rnr-exhausted":          {"no receive was posted", "in 3 tries, the last answer being RNR NAK"},
		"rc-rnr-nak":                {"no receive was posted", ""},
		"rc-seq-nak-send":           {"0x1002 with NAK sequence error", ""},
		"rc-seq-nak-write":          {"0x1002 with NAK sequence error", ""},
		"ulp-srp-login-rej":         {`private data "\xc2\x00`, "rejected"},
	}
	connections := map[string]int{"cm-rej-stale": 2, "cm-sidr-udaddy": 3, "ulp-nvme-rdma": 2, "ulp-rtrs": 2}
	paths, _ := filepath.Glob("../../../roce/testdata/*.pcap")
	packets := 0
	for _, path := range paths {
		name := strings.TrimSuffix(filepath.Base(path), ".pcap")
		frames, _ := readAll(capture(t, name))
		all := track(frames...)
		if len(all) != max(1, connections[name]) {
			t.Fatalf("%s: %d connections", name, len(all))
		}
		for i, c := range all {
			packets += c.Packets
			w, faulty := want[name]
			if faulty = faulty && i == len(all)-1; !faulty {
				w.fault, w.outcome = "", ""
			}
			if (c.Fault != "") != faulty || !strings.Contains(c.Fault, w.fault) || !strings.Contains(c.Outcome, w.outcome) ||
				w.outcome == "" && strings.Contains(c.Outcome, "never") || c.BadICRCs != 0 {
				t.Errorf("%s: got %q, want %+v", name, c.Lines(), w)
			}
		}
	}
	if packets != 1315 {
		t.Errorf("the connections hold %d packets, want 1315", packets)
	}
}

func TestFaults(t *testing.T) {
	out := func(op roce.Opcode, psn roce.PSN, size int) dissect.Frame { return sealed(v4, packet(op, psn, size)) }
	back := func(op roce.Opcode, psn roce.PSN, size int) dissect.Frame {
		return sealed(reversed(v4), packet(op, psn, size))
	}
	read := packet(roce.ReadRequest, 1, 0)
	read.Length = 2000
	for want, frames := range map[string][]dissect.Frame{
		"skipped from PSN 0x2 to 0x4": {out(roce.SendOnly, 1, 0), out(roce.SendOnly, 4, 0)},
		"which is no path MTU":        {out(roce.SendFirst, 1, 1000)},
		"path MTUs differ":            {out(roce.SendFirst, 1, 1024), back(roce.Ack, 1, 0), back(roce.SendFirst, 9, 4096)},
		"bad ICRC":                    {frame(v4, make([]byte, 16))},
		"duplicated or reordered":     {out(0x24, 1, 0), out(0x24, 1, 0)},
		"passes for a duplicate": {
			sealed(v4, read), back(roce.ReadResponseFirst, 1, 1024), back(roce.ReadResponseLast, 2, 976), out(roce.SendOnly, 2, 0),
		},
	} {
		if got := track(frames...); len(got) != 1 || !strings.Contains(got[0].Fault, want) || got[0].FaultFrame != len(frames) {
			t.Errorf("got %+v, want %q", got, want)
		}
	}
}

func TestRequestsThatNeedAnAnswerAwaitItWithoutAckReq(t *testing.T) {
	for _, op := range []roce.Opcode{roce.ReadRequest, roce.FetchAdd, roce.AtomicWrite, roce.Flush} {
		if got := track(sealed(v4, packet(op, 1, 0))); len(got) != 1 || !strings.Contains(got[0].Outcome, "never acknowledged") {
			t.Errorf("%v: %+v", op, got)
		}
	}
}

// Two pairs of QPs with the same PSNs, both sides sending before any answer.
func TestPairingWithoutCM(t *testing.T) {
	var frames []dissect.Frame
	for _, op := range []roce.Opcode{roce.SendOnly, roce.Ack} {
		for i := range uint32(4) {
			h, p := v4, packet(op, 100, 0)
			if i%2 == 1 {
				h = reversed(h)
			}
			h.SrcPort, p.DestQP = uint16(i/2), 20+i
			frames = append(frames, sealed(h, p))
		}
	}
	got := track(frames...)
	if len(got) != 2 {
		t.Fatalf("got %+v", got)
	}
	for i, c := range got {
		if c.From.QP+c.To.QP != uint32(41+4*i) || c.Packets != 4 || c.Fault != "" {
			t.Errorf("got %+v", c)
		}
	}
}

// A damaged packet's PSN may be anything, so those after it are no retransmissions.
func TestADamagedPSNIsNotBelieved(t *testing.T) {
	request := func(psn roce.PSN) dissect.Frame {
		p := packet(roce.SendOnly, psn, 0)
		p.AckReq = true
		return sealed(v4, p)
	}
	ack := func(psn roce.PSN) dissect.Frame { return sealed(reversed(v4), packet(roce.Ack, psn, 0)) }
	damaged := func(f dissect.Frame) dissect.Frame {
		f.Data[14+v4.IPLen()+9] ^= 0x10 // the PSN's first byte
		return f
	}
	for outcome, frames := range map[string][]dissect.Frame{
		"": {request(1), damaged(request(2)), request(2), request(3), ack(3)},
		"PSN 0x2 of 192.0.2.1 was never acknowledged": {request(1), ack(1), request(2), damaged(ack(2))},
	} {
		if got := track(frames...); len(got) != 1 || got[0].BadICRCs != 1 || got[0].Retransmits != 0 || got[0].Outcome != outcome {
			t.Errorf("got %+v, want the outcome %q", got, outcome)
		}
	}
}
