//go:build interop && linux

package interop

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/tool/peer"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/rig"
)

// lineProgram is a program in a namespace whose output is read line by line.
type lineProgram struct {
	t   *testing.T
	cmd *exec.Cmd
	in  io.Writer
	out *bufio.Scanner
}

// startLines reads the program's standard error too if both is set.
func startLines(t *testing.T, ns *netns.Namespace, both bool, args ...string) *lineProgram {
	ctx, cancel := context.WithTimeout(t.Context(), 2*rig.Patience)
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	in, err := cmd.StdinPipe()
	orFatal(t, err)
	out, err := cmd.StdoutPipe()
	orFatal(t, err)
	if cmd.Stderr = t.Output(); both {
		cmd.Stderr = cmd.Stdout
	}
	orFatal(t, ns.Start(cmd))
	t.Cleanup(func() {
		cancel()
		cmd.Wait()
	})
	return &lineProgram{t, cmd, in, bufio.NewScanner(out)}
}

// until returns the next line that has the text.
func (p *lineProgram) until(text string) string {
	p.t.Helper()
	for p.out.Scan() {
		if strings.Contains(p.out.Text(), text) {
			return p.out.Text()
		}
	}
	p.t.Fatalf("%v has ended without %q", p.cmd.Args, text)
	return ""
}

// startPeer returns once the QP is ready.
func startPeer(t *testing.T, ns *netns.Namespace, format string, args ...any) *lineProgram {
	t.Helper()
	p := startLines(t, ns, false, append([]string{rig.Gorxe(t), "peer", "--json"}, strings.Fields(fmt.Sprintf(format, args...))...)...)
	p.until(`"type":"ready"`)
	return p
}

// finishPeer waits for the peer to succeed, and returns its lines of one type.
func (p *lineProgram) finishPeer(kind string) (lines []peer.Line) {
	p.t.Helper()
	for p.out.Scan() {
		var line peer.Line
		p.t.Log(p.out.Text())
		if orFatal(p.t, json.Unmarshal(p.out.Bytes(), &line)); line.Type == kind {
			lines = append(lines, line)
		}
	}
	orFatal(p.t, p.cmd.Wait())
	return lines
}

func counter(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(i)
	}
	return b
}

// peerOps are the requests that each type of QP has.
var peerOps = map[string][]string{
	"rc": {"send", "send-imm", "write", "write-imm", "read", "fetch-add", "compare-swap"},
	"uc": {"send", "send-imm", "write", "write-imm"},
	"ud": {"send", "send-imm"},
}

// The numbers of testdata/peer_core.py.
const coreFlags = "--qpn 0x11 --remote-qpn 0x22 --psn 0x100 --remote-psn 0xfffffe --rkey 0x42 --va 0x10000 --size 4k --qkey 0x5555 --mtu 256 --dscp 26"

// TestPeerAgainstScapy has one test of each kind, since scapy takes seconds to start.
func TestPeerAgainstScapy(t *testing.T) {
	const python = "/usr/bin/python3"
	if exec.Command(python, "-c", "import scapy").Run() != nil {
		netnstest.Skip(t, "python3-scapy is missing")
	}
	hosts := netnstest.Pair(t, 0)
	a, b := hosts.A, hosts.B
	orFatal(t, a.RemoveAddr(a.Link, a.IPv4))
	core := startLines(t, a.Namespace, false, python, "testdata/peer_core.py", a.Link, roce.MAC(b.MAC).String(), a.IPv4.Addr().String(), b.IPv4.Addr().String())
	core.until("done")
	play := func(t *testing.T, function, service string) {
		t.Helper()
		fmt.Fprintln(core.in, function, service)
		core.t = t
		core.until("done")
	}
	dir := t.TempDir()
	fill, memory := filepath.Join(dir, "fill"), filepath.Join(dir, "memory")
	orFatal(t, os.WriteFile(fill, []byte("gorxe-mr"), 0o600))

	serve := func(t *testing.T, service string) {
		p := startPeer(t, b.Namespace, "%s --type %s --count %d --expect counter --fill %s --receive-at 0x10800 -o %s %v",
			coreFlags, service, len(peerOps[service]), fill, memory, a.IPv4.Addr())
		play(t, "request", service)
		for _, line := range p.finishPeer(peer.Received) {
			if line.Reason != "" {
				t.Errorf("%+v", line)
			}
		}
		want := make([]byte, 4096)
		switch copy(want, "gorxe-mr"); service {
		case "rc":
			copy(want, "wwwwwwww")
			fallthrough
		case "uc":
			copy(want[8:], counter(600))
			copy(want[0x800:], counter(600))
		default:
			copy(want[0x800:], counter(255))
		}
		if got, err := os.ReadFile(memory); err != nil || !bytes.Equal(got, want) {
			t.Errorf("the memory is %x, %v", got, err)
		}
	}
	for _, service := range []string{"rc", "uc", "ud"} {
		t.Run(service+"/responder", func(t *testing.T) { serve(t, service) })
		t.Run(service+"/requester", func(t *testing.T) {
			length, expect := map[bool]int{true: 255, false: 600}[service == "ud"], map[string]string{"rc": "--expect counter"}[service]
			p := startPeer(t, b.Namespace, "%s --type %s --op %s --length %d --pattern counter %s --remote-va 0x10008 --imm 0xc0ffee --add 5 --compare 7 --swap 9 --ack-timeout 1m --mac %v %v",
				coreFlags, service, strings.Join(peerOps[service], ","), length, expect, roce.MAC(a.MAC), a.IPv4.Addr())
			play(t, "respond", service)
			done := p.finishPeer(peer.Completed)
			if len(done) != len(peerOps[service]) || service == "rc" && (done[5].Detail != "the word was 0xabc" || done[6].Detail != "the word was 0xdef") {
				t.Errorf("the completions are %+v", done)
			}
		})
	}

	mistakes := []struct {
		reason, words string
		decode        bool
	}{
		{"wrong_mac", "is 02:00:00:00:00:99, and should be " + roce.MAC(b.MAC).String(), false},
		{"broadcast_mac", "is ff:ff:ff:ff:ff:ff, and should be", true},
		{"unknown_vlan", "on VLAN 100, and should be on no VLAN", false},
		{"unknown_gid", "is 192.0.2.77, and should be 192.0.2.2", false},
		{"bad_ip_checksum", "is 0x1234, and should be 0x", true},
		{"bad_ip_length", "is 64, and should be 68: it leaves out the 4 bytes of the ICRC", true},
		{"bad_udp_length", "is 44, and should be 48: it leaves out the 4 bytes of the ICRC", true},
		{"wrong_port", "should be 4791 (0x12b7): its bytes are in the wrong order", true},
		{"bad_icrc", "its bytes are in the wrong order", true},
		{"bad_version", "is 2, and should be 0", true},
		{"bad_pkey", "is 0x0000, and should be 0xffff", true},
		{"unknown_qp", "is 0x110000, and should be 0x11: its bytes are in the wrong order", false},
		{"wrong_address", "from 192.0.2.66 to 192.0.2.2, and should be from 192.0.2.1", false},
		{"out_of_sequence", "is 0xffffff, and should be 0xfffffe", false},
		{"access_denied", "is 0x42000000, and should be 0x42: its bytes are in the wrong order", false},
		{"access_denied", "8 bytes at 0x10ffc are outside key 0x42's 4096 at 0x10000", false},
		{"invalid_request", "length is 12, and the packet has 8 bytes of data", false},
		{"", "wrote 8 bytes at 0x10000", false},
	}
	explain := func(t *testing.T, capture string) {
		p := startPeer(t, b.Namespace, "%s --count 1 --pcap %s %v", coreFlags, capture, a.IPv4.Addr())
		play(t, "mistakes", "rc")
		lines := p.finishPeer(peer.Received)
		if len(lines) != len(mistakes) {
			t.Fatalf("%d frames have %d lines", len(mistakes), len(lines))
		}
		for i, m := range mistakes {
			if l := lines[i]; l.Reason != m.reason || !strings.Contains(l.Detail, m.words) || !l.Src.IsValid() || l.SrcMAC != roce.MAC(a.MAC) {
				t.Errorf("got %+v, want %s with %q", l, m.reason, m.words)
			}
		}
	}
	decode := func(t *testing.T, capture string) {
		out, err := exec.Command(rig.Gorxe(t), "decode", capture).Output()
		orFatal(t, err)
		frames := slices.DeleteFunc(strings.Split(string(out), "\n"), func(line string) bool { return !strings.Contains(line, "RC_WRITE_ONLY qp=") })
		if len(frames) != len(mistakes) {
			t.Fatalf("the capture has %d of %d frames:\n%s", len(frames), len(mistakes), out)
		}
		for i, m := range mistakes {
			if m.decode && !strings.Contains(frames[i], m.words) {
				t.Errorf("decode says %q, want %q", frames[i], m.words)
			}
		}
	}
	own, daemons := filepath.Join(dir, "own.pcap"), filepath.Join(dir, "daemon.pcap")
	t.Run("mistakes", func(t *testing.T) {
		explain(t, own)
		decode(t, own)
	})
	t.Run("through a daemon", func(t *testing.T) {
		daemon := startLines(t, b.Namespace, true, rig.Gorxe(t), "daemon", "-i", b.Link, "--pcap", daemons)
		daemon.until("msg=ready")
		trace := startLines(t, b.Namespace, true, rig.Gorxe(t), "trace")
		trace.until("tracing")
		explain(t, own)
		stats, _ := (&ward{T: t}).run(b.Namespace, rig.Gorxe(t), "stats")
		for _, m := range mistakes[:11] { // the rest have words of the peer's own
			if line := trace.until("packet_drop"); !strings.Contains(line, "src=192.0.2.1 ") || !strings.Contains(line, "status="+m.reason) || !strings.Contains(line, m.words) {
				t.Errorf("the trace has %q, want %s with %q", line, m.reason, m.words)
			}
			_, after, _ := strings.Cut(stats, " 1 "+m.reason+": ")
			if lines := strings.SplitN(after, "\n", 3); len(lines) < 3 || !strings.Contains(lines[0], "from 192.0.2.1") || !strings.Contains(lines[1], m.words) {
				t.Errorf("stats lacks %s with %q:\n%s", m.reason, m.words, stats)
			}
		}
		orFatal(t, daemon.cmd.Process.Signal(os.Interrupt))
		daemon.cmd.Wait()
		decode(t, daemons)
	})
	t.Run("files through a daemon", func(t *testing.T) {
		startLines(t, b.Namespace, true, rig.Gorxe(t), "daemon", "-i", b.Link).until("msg=ready")
		serve(t, "rc")
	})
}

func TestPeerAgainstKernel(t *testing.T) {
	const qpn, psn, rkey, va = 2, 0xfffffd, 0x1234, 0x1000
	r := rig.Shared(t)
	k, memory := newKernelEnd(t, r), filepath.Join(t.TempDir(), "memory")
	wantSuccess := func(t *testing.T, length int) completion {
		t.Helper()
		c := k.poll()
		if c.status != rxe.StatusSuccess || length > 0 && c.length != length {
			t.Fatalf("the kernel's completion is %+v, want %d bytes", c, length)
		}
		return c
	}
	for service, kind := range map[string]rxe.QPType{"rc": rxe.RC, "uc": rxe.UC, "ud": rxe.UD} {
		length, grh, ops := 2501, 0, peerOps[service]
		if kind == rxe.UD {
			length, grh = 1001, roce.GRHLen
		}
		// connect returns a new QP of the kernel, and the flags of its peer.
		connect := func(t *testing.T) (uint32, string) {
			k.t = t
			n := k.createQP(kind, false)
			k.connect(n, qpPath{rig.GuestIPv4, rig.HostIPv4, qpn, qpSettings{psn: psn, mtu: 1024, timeout: 20, retry: 7, rnrRetry: 7, resources: 16}})
			return n, fmt.Sprintf("--type %s --qpn %d --remote-qpn %d --psn %d --remote-psn %[4]d --rkey %d --va %d %v", service, qpn, n, psn, rkey, va, rig.GuestIPv4)
		}
		t.Run(service+"/responder", func(t *testing.T) {
			n, flags := connect(t)
			p := startPeer(t, r.Net.Namespace, "%s --count %d --expect counter -o %s", flags, len(ops), memory)
			k.load(0, append(counter(length), make([]byte, 8192-length)...))
			at := func(offset uint64) rxe.Remote { return rxe.Remote{Addr: va + offset, RKey: rkey} }
			for _, w := range []workRequest{
				{op: rxe.OpSend, length: length}, {op: rxe.OpSendImm, length: length},
				{op: rxe.OpWrite, length: length, remote: at(8)}, {op: rxe.OpWriteImm, length: length, remote: at(8)},
				{op: rxe.OpRead, offset: 4096, length: length, remote: at(8)},
				{op: rxe.OpFetchAdd, offset: 8000, length: 8, remote: at(0), compareAdd: 5},
				{op: rxe.OpCompareSwap, offset: 8000, length: 8, remote: at(0), compareAdd: 5, swap: 9},
			}[:len(ops)] {
				k.send(n, w)
				wantSuccess(t, 0)
			}
			p.finishPeer(peer.Received)
			got, err := os.ReadFile(memory)
			if orFatal(t, err); kind != rxe.UD && !bytes.Equal(got[8:][:length], counter(length)) {
				t.Error("the memory lacks the WRITE")
			}
			if word := binary.NativeEndian.Uint64; kind == rxe.RC && (word(got) != 9 || word(k.save(8000, 8)) != 5 || !bytes.Equal(k.save(4096, length), counter(length))) {
				t.Errorf("the word is %d and was %d, or the READ has other data", word(got), word(k.save(8000, 8)))
			}
		})
		t.Run(service+"/requester", func(t *testing.T) {
			n, flags := connect(t)
			k.load(0, make([]byte, 4*4096))
			receives := map[bool]int{true: 2, false: 3}[kind == rxe.UD]
			for i := range receives {
				k.recv(n, 0, (i+1)*4096, 4096)
			}
			buffer, expect := k.buffer(), map[string]string{"rc": "--expect counter"}[service]
			done := startPeer(t, r.Net.Namespace, "%s --op %s --length %d --pattern counter %s --remote-va %d --remote-rkey %d --imm 77 --add 0x10 --compare 0x0706050403020110 --swap 3",
				flags, strings.Join(ops, ","), length, expect, buffer.Addr, buffer.RKey).finishPeer(peer.Completed)
			for i := range receives {
				if c := wantSuccess(t, grh+length); i > 0 && c.imm != 77 || i < 2 && !bytes.Equal(k.save((i+1)*4096+grh, length), counter(length)) {
					t.Errorf("receive %d is %+v, or has other data", i, c)
				}
			}
			want := counter(length)
			if kind == rxe.RC {
				binary.LittleEndian.PutUint64(want, 3)
			}
			if len(done) != len(ops) || kind != rxe.UD && !bytes.Equal(k.save(0, length), want) {
				t.Errorf("the kernel's memory starts with %x after %+v", k.save(0, 16), done)
			}
		})
	}
}
