package decode

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"

	"github.com/gorxe/gorxe/internal/conntrack"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

func TestText(t *testing.T) {
	got, err := explain(t, capture(t, "rc-nak-remote-access-read"), Options{})
	for _, want := range []string{
		"    1    0.000000 192.0.2.1 > 192.0.2.2 icrc=ok RC_READ_REQUEST qp=0x25 psn=0x1000 addr=0x",
		"icrc=ok RC_ACK qp=0x25 psn=0x1000 NAK remote access error msn=",
		"\n\nRC 192.0.2.1 qp 0x25 to 192.0.2.2 qp 0x25\n  frames 1-2: 2 packets, 0 bytes, 1 NAK\n  first fault, frame 2: ",
		"2 frames, 2 RoCEv2 packets; ICRC: 2 ok",
	} {
		if err != nil || !strings.Contains(got, want) {
			t.Errorf("%v: no %q in\n%s", err, want, got)
		}
	}
}

func TestJSON(t *testing.T) {
	type keys struct {
		Frame       int
		Opcode, PSN *int
		DestQP      int `json:"dest_qp"`
		ICRC        string
	}
	file := pcap(le, false, dissect.LinkEthernet, dissect.Frame{Time: epoch, Data: make([]byte, 60)}, sealed(v6, packet(roce.SendFirst, 0, 256)))
	out, _ := explain(t, file, Options{Format: FormatJSON})
	var got keys
	if err := json.Unmarshal([]byte(out), &got); err != nil {
		t.Fatal(err, out)
	}
	if diff := cmp.Diff(keys{2, new(0), new(0), 17, "ok"}, got); diff != "" {
		t.Error(diff)
	}
	out, _ = explain(t, capture(t, "cm-req-timeout"), Options{Format: FormatJSON, SummaryOnly: true})
	var c conntrack.Connection
	if err := json.Unmarshal([]byte(out), &c); err != nil || c.Retransmits != 15 || c.FaultFrame != 2 {
		t.Error(err, out)
	}
}

func TestLiveInput(t *testing.T) {
	in, feed := io.Pipe()
	defer feed.Close()
	lines, out := io.Pipe()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		_, err := Explain(ctx, in, out, Options{})
		out.CloseWithError(err)
	}()
	go feed.Write(pcap(le, false, dissect.LinkEthernet, sealed(v4, packet(roce.SendOnly, 1, 5))))
	r := bufio.NewReader(lines)
	if line, err := r.ReadString('\n'); !strings.Contains(line, "RC_SEND_ONLY") {
		t.Errorf("before the input ends: %q, %v", line, err)
	}
	cancel()
	if rest, err := io.ReadAll(r); !errors.Is(err, context.Canceled) || !bytes.Contains(rest, []byte("1 packet")) {
		t.Errorf("after the interrupt: %q, %v", rest, err)
	}
}

func TestOutputError(t *testing.T) {
	r, w := io.Pipe()
	r.Close()
	if _, err := Explain(t.Context(), bytes.NewReader(capture(t, "rc-send")), w, Options{}); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}

func FuzzExplain(f *testing.F) {
	for _, name := range []string{"cm-rej-stale", "cm-sidr-udaddy", "rc-atomic-duplicate", "rc-rnr-exhausted", "rping-vlan"} {
		f.Add(capture(f, name), uint8(len(name)))
	}
	super := superFrame(v4, 1, packet(roce.SendOnly, 1, 8), packet(roce.SendOnly, 2, 8))
	f.Add(pcapng(be, 9, dissect.LinkEthernet, super, super), uint8(FormatMermaid))
	for _, tt := range tunnels {
		inside := dissect.Frame{Time: epoch, Data: tt.wrap(super.Data)}
		f.Add(fileOf(inside, inside), uint8(FormatText))
	}
	paused := connect().request(1, 3).pfc(3, 0xffff).wait(ms).pfc(3, 0).answer(2, roce.NakSequence).request(2, 2).keepAlive(0)
	f.Add(fileOf(paused.frames...), uint8(FormatLadder))
	f.Add(fileOf(new(script).bulk(0, roce.SendFirst, roce.SendMiddle, roce.SendLast, 1, 70).ack(70).cut(96)...), uint8(0xf0))
	f.Fuzz(func(t *testing.T, file []byte, format uint8) {
		opts := Options{Format: Format(format % 4)}
		if format >= 0xf0 {
			opts.Filter = &Filter{QPs: []uint32{17}}
		}
		out, err := explain(t, file, opts)
		if err != nil {
			out += err.Error()
		}
		if strings.ContainsFunc(out, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
			t.Fatalf("unescaped output: %q", out)
		}
	})
}

func BenchmarkExplain(b *testing.B) {
	file := capture(b, "ulp-nvme-rdma")
	b.SetBytes(int64(len(file)))
	for b.Loop() {
		if _, err := Explain(b.Context(), bytes.NewReader(file), io.Discard, Options{}); err != nil {
			b.Fatal(err)
		}
	}
}

// A summary without a fault must not pass for a clean bill when the fault was cut off.
func TestWhatTheSnapLengthHidesIsSaid(t *testing.T) {
	const warning = "so the summaries may miss"
	for _, tt := range []struct {
		name   string
		snap   int
		want   string
		warned bool
	}{
		{"cm-rej-consumer", 128, "CM REJ, cut by the snap length", true},
		{"cm-rej-consumer", 128, "first fault, frame 2: 192.0.2.2 rejected the connection: refused by the program", true},
		{"cm-rej-consumer", 96, "first fault, frame 2: 192.0.2.2 rejected a connection, for a reason that", true},
		{"cm-rej-consumer", 88, "first fault, frame 2: 192.0.2.2 rejected a connection, for a reason that", true},
		{"cm-req-timeout", 96, "no answer to 16 REQs", true},
		{"rping-ipv4", 128, "RC 192.0.2.1 qp 0x11 to 192.0.2.2 qp 0x11, service tcp/7174\n  frames 3-31: 29 packets, 384 bytes\n  at the end: disconnected", true},
		{"ulp-rds", 96, "connected, but the capture does not say which QPs", true},
		{"cm-rej-consumer", 64, "UD_SEND_ONLY qp=0x1 ", true},
		{"rc-nak-remote-access", 56, "RC_ACK", true},
		{"rc-nak-remote-access", 74, "NAK remote access error", false},
	} {
		frames, _ := readAll(capture(t, tt.name))
		for i, f := range frames {
			frames[i].Data = f.Data[:min(tt.snap, len(f.Data))]
		}
		got, err := explain(t, pcap(le, false, dissect.LinkEthernet, frames...), Options{})
		if err != nil || !strings.Contains(got, tt.want) || strings.Contains(got, warning) != tt.warned {
			t.Errorf("%+v: got %v and\n%s", tt, err, got)
		}
	}
}
