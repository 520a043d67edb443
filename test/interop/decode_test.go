//go:build interop && linux

package interop

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/rig"
)

// The captures are joined by Wireshark's own writer, which also tests reading its pcapng.
func TestDecodeAgreesWithTshark(t *testing.T) {
	output := func(program string, args ...string) string {
		t.Helper()
		var stderr strings.Builder
		cmd := exec.Command(program, args...)
		cmd.Stderr = &stderr
		out, err := cmd.Output()
		if err != nil {
			t.Fatalf("%s: %v\n%s", program, err, &stderr)
		}
		return string(out)
	}
	captures, _ := filepath.Glob("../../roce/testdata/*.pcap")
	file := filepath.Join(t.TempDir(), "all.pcapng")
	output(netnstest.Tool(t, "mergecap"), append([]string{"-a", "-w", file}, captures...)...)
	want := output(netnstest.Tool(t, "tshark"), "-r", file, "-Y", "infiniband.bth", "-T", "fields",
		"-e", "frame.number", "-e", "infiniband.bth.opcode", "-e", "infiniband.bth.destqp", "-e", "infiniband.bth.psn")

	var got strings.Builder
	for line := range strings.Lines(output(rig.Gorxe(t), "decode", "--json", file)) {
		var p struct {
			Frame, Opcode, PSN int
			DestQP             int `json:"dest_qp"`
			ICRC               string
		}
		if err := json.Unmarshal([]byte(line), &p); err != nil || p.ICRC != "ok" {
			t.Fatalf("%v: %s", err, line)
		}
		fmt.Fprintf(&got, "%d\t%d\t0x%06x\t%d\n", p.Frame, p.Opcode, p.DestQP, p.PSN)
	}
	if diff := cmp.Diff(want, got.String()); diff != "" || strings.Count(want, "\n") != 1315 {
		t.Errorf("tshark dissects %d packets (-tshark +gorxe):\n%s", strings.Count(want, "\n"), diff)
	}
}

// A capture on a veth shows super-frames as they were handed to the kernel.
func TestDecodeLiveSuperFrames(t *testing.T) {
	const size = 200_001
	r := rig.Shared(t)
	x := newExchange(t, r)
	live := r.Host.Start(t, "%s -q -B 16 -i %s -f 'udp port 4791' -w - | %s decode --json -",
		netnstest.Tool(t, "dumpcap"), rig.Interface, rig.Gorxe(t))
	live.WaitFor(t, "File: ")
	x.connect(rxe.RC, false)
	x.transfer(rxe.OpWrite, size)

	sizes, packed := map[int]int{}, 0
	for total := 0; total < size; {
		var p struct {
			Segment, PSN, Bytes int
			ICRC                string
		}
		line := live.ReadLine(t)
		if err := json.Unmarshal([]byte(line), &p); err != nil || p.ICRC != "ok" || p.Bytes > 1024 {
			t.Fatalf("%v: %s", err, line)
		}
		if p.Bytes > 0 {
			total += p.Bytes - sizes[p.PSN]
			sizes[p.PSN] = p.Bytes
		}
		packed = max(packed, p.Segment)
	}
	if packed < 2 {
		t.Error("the capture held no super-frame")
	}
}
