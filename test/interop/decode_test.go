//go:build interop && linux

package interop

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/rig"
)

func outputOf(t *testing.T, program string, args ...string) string {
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

// compareWithTshark checks that decode finds the packets in a file that tshark does, with good
// ICRCs. It returns how many there are, and how many of them decode takes for copies.
func compareWithTshark(t *testing.T, file string) (packets, copies int) {
	t.Helper()
	want := outputOf(t, netnstest.Tool(t, "tshark"), "-r", file, "-Y", "infiniband.bth", "-T", "fields",
		"-e", "frame.number", "-e", "infiniband.bth.opcode", "-e", "infiniband.bth.destqp", "-e", "infiniband.bth.psn")
	var got strings.Builder
	for line := range strings.Lines(outputOf(t, rig.Gorxe(t), "decode", "--json", file)) {
		var p struct {
			Frame, Opcode, PSN int
			DestQP             int `json:"dest_qp"`
			ICRC               string
			Copy               bool
		}
		if err := json.Unmarshal([]byte(line), &p); err != nil || p.ICRC != "ok" {
			t.Fatalf("%v: %s", err, line)
		}
		fmt.Fprintf(&got, "%d\t%d\t0x%06x\t%d\n", p.Frame, p.Opcode, p.DestQP, p.PSN)
		if packets++; p.Copy {
			copies++
		}
	}
	if diff := cmp.Diff(want, got.String()); diff != "" {
		t.Errorf("-tshark +gorxe:\n%s", diff)
	}
	return packets, copies
}

// The captures are joined by Wireshark's own writer, which also tests reading its pcapng.
// Of their many repeats none is a copy, until each frame is there twice.
func TestDecodeAgreesWithTshark(t *testing.T) {
	const all = 1315
	captures, _ := filepath.Glob("../../roce/testdata/*.pcap")
	for times := 1; times <= 2; times++ {
		file := filepath.Join(t.TempDir(), "all")
		outputOf(t, netnstest.Tool(t, "mergecap"), append([]string{"-F", []string{1: "pcapng", 2: "pcap"}[times], "-w", file}, slices.Repeat(captures, times)...)...)
		if packets, copies := compareWithTshark(t, file); packets != times*all || packets-copies != all {
			t.Errorf("%d times: %d packets, of which %d are copies", times, packets, copies)
		}
	}
}

func TestDecodePausesAsTsharkDoes(t *testing.T) {
	const header = "0000 01 80 c2 00 00 01 02 00 00 00 00 09 88 08 "
	text, file := filepath.Join(t.TempDir(), "frames.txt"), filepath.Join(t.TempDir(), "pauses.pcapng")
	netnstest.Must(t, os.WriteFile(text, []byte(header+"01 01 00 28 00 01 00 02 00 03 12 34 00 05 00 00 00 07 00 08\n"+header+"00 01 01 02\n"), 0o600))
	outputOf(t, netnstest.Tool(t, "text2pcap"), text, file)
	f := strings.Fields(outputOf(t, netnstest.Tool(t, "tshark"), "-r", file, "-T", "fields",
		"-e", "macc.cbfc.enbv", "-e", "macc.cbfc.pause_time.c3", "-e", "macc.cbfc.pause_time.c5", "-e", "macc.pause_time"))
	if len(f) != 4 || f[0] != "0x0028" || f[2] != "0" {
		t.Fatalf("tshark reads %q", f)
	}
	wantText(t, outputOf(t, rig.Gorxe(t), "decode", file), "PFC pauses priority 3 for "+f[1]+" quanta, resumes priority 5\n", "pauses the link for "+f[3]+" quanta")
}

// The guest mirrors its interface into each of Linux's tunnels, and twice into the first.
func TestDecodeKernelMirrors(t *testing.T) {
	const v4, v6 = " local 10.9.0.1 remote 10.9.0.2", " local fd00:9::1 remote fd00:9::2"
	tunnels := []string{
		"erspan seq key 7 erspan_ver 1 erspan 123" + v4, "erspan erspan_ver 0" + v4,
		"erspan seq key 8 erspan_ver 2 erspan_dir egress erspan_hwid 3" + v4, "ip6erspan seq key 9 erspan_ver 1 erspan 5" + v6,
		"gretap key 5 csum" + v4, "gre key 6" + v4, "vxlan id 42 dstport 4789" + v4, "geneve id 44 remote 10.9.0.2",
	}
	r, tcpdump := rig.Shared(t), netnstest.Tool(t, "tcpdump")
	setup, teardown := "link add under up mtu 9000 type dummy\naddr add 10.9.0.1/24 dev under\naddr add fd00:9::1/64 dev under nodad\n", ""
	filters, actions := "qdisc add dev eth0 clsact\n", " action mirred egress mirror dev mirror0"
	for i, tunnel := range tunnels {
		setup += fmt.Sprintf("link add mirror%d up type %s\n", i, tunnel)
		teardown += fmt.Sprintf("link delete mirror%d\n", i)
		actions += fmt.Sprintf(" action mirred egress mirror dev mirror%d", i)
	}
	for _, way := range []string{"ingress", "egress"} {
		filters += "filter add dev eth0 " + way + " matchall" + actions + "\n"
	}
	t.Cleanup(func() {
		r.Guest.Run(t, "tc qdisc delete dev eth0 clsact; echo '%slink delete under' | ip -force -batch -; rm -f /tmp/mirror.pcap /tmp/plain.pcap", teardown)
	})
	// Without fallback devices, the modules leave the shared guest's interfaces as they were.
	r.Guest.Run(t, `sysctl -qw net.core.fb_tunnels_only_for_init_net=2
		modprobe -a ip_gre ip6_gre vxlan geneve act_mirred cls_matchall sch_ingress; modprobe dummy numdummies=0
		echo '%s' | ip -batch -
		echo '%s' | tc -batch -`, setup, filters)
	var dumps []*rig.Proc
	for _, args := range []string{"under -w /tmp/mirror.pcap", "eth0 -w /tmp/plain.pcap"} {
		dump := r.Guest.Start(t, "exec %s -Z root -s 2000 --immediate-mode -U -i %s", tcpdump, args)
		dump.WaitFor(t, "listening")
		dumps = append(dumps, dump)
	}
	server := r.Guest.Start(t, "rping -s -a %v -p 7300 -S 3000", rig.GuestIPv6)
	r.WaitListening(t, 7300)
	r.Host.Run(t, "%s ping -c 2 -s 3000 -p 7300 --interval 0 --timeout 60s %v", rig.Gorxe(t), rig.GuestIPv6)
	server.Wait(t)
	const dreps = "[ $(%s decode /tmp/%s.pcap | grep -c DREP) -ge %d ]"
	r.Guest.Until(t, dreps, rig.Gorxe(t), "plain", 1)
	r.Guest.Until(t, dreps, rig.Gorxe(t), "mirror", len(tunnels)+1)
	for _, dump := range dumps {
		dump.Signal(syscall.SIGTERM)
		dump.Wait(t)
	}

	fetch := func(name string) string {
		data, err := base64.StdEncoding.DecodeString(r.Guest.Run(t, "base64 /tmp/%s", name))
		file := filepath.Join(t.TempDir(), name)
		netnstest.Must(t, errors.Join(err, os.WriteFile(file, data, 0o600)))
		return file
	}
	sent, none := compareWithTshark(t, fetch("plain.pcap"))
	packets, copies := compareWithTshark(t, fetch("mirror.pcap"))
	if none != 0 || sent < 30 || packets != sent*(len(tunnels)+1) || packets-copies != sent {
		t.Errorf("the interface has %d packets and %d copies, and the mirrors %d and %d", sent, none, packets, copies)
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
