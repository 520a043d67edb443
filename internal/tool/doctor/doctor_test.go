package doctor

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/roce"
)

var (
	here, there   = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	here6, there6 = netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("2001:db8::2")
)

func want(t *testing.T, f Finding, verdict Verdict, text string) {
	t.Helper()
	if f.Verdict != verdict || !strings.Contains(f.Detail+"; "+f.Remedy, text) {
		t.Errorf("got %+v, want %s with %q", f, verdict, text)
	}
}

// machineWith takes names and contents in turn. "-> x" makes a link.
func machineWith(files ...string) machine {
	root := fstest.MapFS{}
	for i := 0; i < len(files); i += 2 {
		text, isLink := strings.CutPrefix(files[i+1], "-> ")
		if root[files[i]] = (&fstest.MapFile{Data: []byte(text)}); isLink {
			root[files[i]].Mode = fs.ModeSymlink
		}
	}
	return machine{root: root}
}

func TestMachine(t *testing.T) {
	const (
		udp, unix, release = "proc/thread-self/net/udp", "proc/thread-self/net/unix", "proc/sys/kernel/osrelease"
		held               = " 7: 00000000:12B7 00000000:0000 07 00000000:00000000 00:00000000 00000000 0 0 41 2 0 0\n"
		owned              = "0000: 00000002 00000000 00010000 0001 01 42 @gorxe/interface/3\n"
		packet, opened     = "proc/thread-self/net/packet", "0000 2 3 0000 3 0 0 0 43\n"
	)
	want(t, machineWith().port(), OK, "is free")
	want(t, machineWith(udp, held).port(), Unknown, "ss -ulpn")
	want(t, machineWith(udp, held, "sys/module/rdma_rxe/refcnt", "0").port(), OK, "rdma_rxe")
	want(t, machineWith(udp, held, unix, owned, packet, opened).port(), OK, "another user's gorxe")
	want(t, machineWith(udp, held, unix, owned).port(), OK, "another user's gorxe") // on the UDP link
	want(t, machineWith(udp, held, unix, owned, "proc/9/fd/3", "-> socket:[41]", "proc/9/fd/4", "-> socket:[42]", "proc/9/comm", "app\n").port(), OK, "app (pid 9)")
	want(t, machineWith(udp, held, unix, owned, "proc/9/fd/4", "-> socket:[42]").port(), Unknown, "ss -ulpn")
	want(t, machineWith(udp, held, "proc/9/fd/3", "-> socket:[41]", "proc/9/comm", "nc\n").port(), Warn, "nc (pid 9)")
	want(t, machineWith(udp, held, unix, owned, packet, opened, "proc/9/fd/3", "-> socket:[41]", "proc/9/fd/4", "-> socket:[42]", "proc/9/comm", "app\n").port(),
		OK, "app (pid 9)")

	const reserved = "0000: 00000002 00000000 00010000 0001 01 44 /run/gorxe/4026531840-interface-3\n"
	want(t, machineWith(udp, held, unix, owned+reserved, packet, opened, "proc/9/fd/3", "-> socket:[41]", "proc/9/fd/4", "-> socket:[42]", "proc/9/comm", "app\n",
		"proc/8/fd/3", "-> socket:[44]").port(), Warn, "app (pid 9), which gets the same packets")

	want(t, machineWith().privileges(false), Warn, "UDP link")
	want(t, machineWith(udp, held, "sys/module/rdma_rxe/refcnt", "0").privileges(false), Fail, "modprobe -r")
	want(t, machineWith(unix, owned, packet, opened).privileges(false), Warn, "--group")
	want(t, machineWith(unix, owned).privileges(false), Warn, "setcap")

	want(t, machineWith().kernel(), Unknown, "/proc")
	want(t, machineWith(release, "6.12.1").kernel(), Warn, "af_packet")
	want(t, machineWith(release, "6.1.0-28-amd64", "proc/thread-self/net/packet", "").kernel(), Warn, "6.2")
	want(t, machineWith(release, "7.0.1", "proc/thread-self/net/packet", "").kernel(), OK, "super-frames")

	var found []Finding
	m := machineWith("sys/class/net/eth0/address", "02:00:00:00:00:01\n", "sys/class/infiniband/rxe4/parent", "eth0\n")
	for _, mac := range []string{"02:00:00:00:00:01", "02:00:00:00:00:09"} {
		m.rivals(3, "eth0", mac, Fail, func(f Finding) { found = append(found, f) })
	}
	if len(found) != 1 {
		t.Fatalf("rivals: %+v", found)
	}
	want(t, found[0], Fail, "rdma link delete rxe4")

	found = nil
	for _, table := range []string{opened, "0000 2 3 0003 3 1 0 0 43\n0000 2 3 0000 4 0 0 0 44\n"} {
		machineWith(unix, owned, packet, table).rivals(3, "eth0", "", Fail, func(f Finding) { found = append(found, f) })
	}
	if len(found) != 2 {
		t.Fatalf("rivals: %+v", found)
	}
	want(t, found[0], OK, "owned by another user's gorxe")
	want(t, found[1], Fail, "has not opened it")

	found = nil
	m = machineWith(unix, owned, packet, "0000 2 3 0000 2 0 0 0 44\n")
	m.served = func(index int) []int { return []int{index, index + 1} }
	m.rivals(3, "eth0.7", "", Fail, func(f Finding) { found = append(found, f) })
	want(t, found[0], OK, "owned by another user's gorxe")
}

func TestGIDAdvice(t *testing.T) {
	table := []gidtable.Entry{
		{Index: 0, GID: netip.MustParseAddr("fe80::1"), State: gidtable.StateValid},
		{Index: 1, GID: there, State: gidtable.StatePendingDel},
		{Index: 2, GID: here6, State: gidtable.StateValid},
		{Index: 3, GID: here, State: gidtable.StateValid},
	}
	want(t, describeGIDs("eth0", table[:2]), Warn, "only link-local")
	want(t, describeGIDs("eth0", table[:3]), OK, "use GID index 2")
	want(t, describeGIDs("eth0", table), OK, "use GID index 3")
}

func TestPacketSize(t *testing.T) {
	if v4, v6 := packetSize(1024, here), packetSize(4096, here6); v4 != 1088 || v6 != 4180 {
		t.Errorf("got %d and %d", v4, v6)
	}
}

// pingedHost answers IPv4 echoes of up to limit bytes after a delay, loses every
// third, and dies after life packets.
type pingedHost struct {
	net.PacketConn
	limit, life int
	delay       time.Duration
	replies     chan []byte
	deadline    time.Time
}

func (h *pingedHost) WriteTo(b []byte, _ net.Addr) (int, error) {
	ip, _ := dissect.ParseIP(b)
	if h.life--; h.life > 0 && h.life%3 != 0 && ip.Protocol == protoICMP && !ip.More && ip.Offset == 0 && ip.Size <= h.limit {
		d := datagram{src: ip.Dst, dst: ip.Src, protocol: protoICMP, class: ip.TrafficClass, payload: ip.Payload}
		d.payload[0] = 0
		time.AfterFunc(h.delay, func() { h.replies <- d.marshal() })
	}
	return len(b), nil
}

func (h *pingedHost) SetReadDeadline(t time.Time) error {
	h.deadline = t
	return nil
}

func (h *pingedHost) ReadFrom(b []byte) (int, net.Addr, error) {
	select {
	case reply := <-h.replies:
		return copy(b, reply), nil, nil
	case <-time.After(time.Until(h.deadline)):
		return 0, nil, os.ErrDeadlineExceeded
	}
}

func examineHost(ctx context.Context, h *pingedHost) (last Finding, err error) {
	h.replies = make(chan []byte, 1000)
	e := examination{
		prober: newProber(h, nil, here, there), iface: gidtable.Interface{Name: "eth0", MTU: 9000}, mtu: roce.MaxPayload,
		report: func(f Finding) { last = f },
	}
	err = e.run(ctx)
	return last, err
}

func TestLossAndDelayAreNoLimit(t *testing.T) {
	for limit, verdict := range map[int]Verdict{576: Fail, 4159: Fail, 4160: OK, 9000: OK} {
		synctest.Test(t, func(t *testing.T) {
			f, err := examineHost(t.Context(), &pingedHost{limit: limit, life: 1 << 20, delay: 1200 * time.Millisecond})
			if err != nil || f.LargestPacket != limit || f.Verdict != verdict {
				t.Errorf("limit %d: %+v, %v", limit, f, err)
			}
		})
	}
}

func TestPeerDiesOrUserStops(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, _ := examineHost(t.Context(), &pingedHost{limit: 1500, life: 20})
		want(t, f, Fail, "stopped answering")

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := examineHost(ctx, &pingedHost{}); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
	})
}

func TestFragments(t *testing.T) {
	for _, d := range []datagram{{src: here, dst: there}, {src: here6, dst: there6}} {
		d.protocol, d.payload = protoUDP, bytes.Repeat([]byte("fragment!"), 400)
		var whole []byte
		for _, b := range d.split(1280) {
			part, ok := dissect.ParseIP(b)
			if !ok || len(b) > 1280 || part.Size != len(b) || part.Offset != len(whole) || part.Protocol != protoUDP {
				t.Fatalf("fragment of %d bytes at %d: %+v", len(b), len(whole), part)
			}
			if whole = append(whole, part.Payload...); part.More != (len(whole) < len(d.payload)) {
				t.Errorf("more is %t after %d bytes", part.More, len(whole))
			}
		}
		if !bytes.Equal(whole, d.payload) {
			t.Errorf("%v: the fragments differ from the payload", d.dst)
		}
	}
}

func FuzzReceive(f *testing.F) {
	for _, p := range []*prober{newProber(nil, nil, there, here), newProber(nil, nil, there6, here6)} {
		for _, q := range []question{p.dreq(0), p.echo(100, 0), p.echo(300, 200)} {
			packet := q(1)[0]
			f.Add(packet)
			d := datagram{src: p.src, dst: p.dst, protocol: protoICMP, payload: append([]byte{3, 4, 0, 0, 0, 0, 5, 0}, packet...)}
			f.Add(d.marshal())
		}
	}
	f.Fuzz(func(_ *testing.T, b []byte) {
		newProber(nil, nil, here, there).receive(b)
		newProber(nil, nil, here6, there6).receive(b)
	})
}

func TestAddressWithoutAGID(t *testing.T) {
	port := gidtable.Port{MTU: 1024, Interface: gidtable.Interface{Name: "eth0", MTU: 1500, Up: true, Carrier: true}}
	missing := []gidtable.Missing{{Addr: netip.MustParseAddr("192.0.2.1"), Interface: "vx0", Reason: "it is a tunnel; open it"}}
	var found []Finding
	describePort(port, nil, missing, Fail, func(f Finding) { found = append(found, f) })
	if f := (Finding{Check: "gids", Verdict: Warn, Detail: "192.0.2.1 on vx0 has no GID: it is a tunnel", Remedy: "open it"}); len(found) != 3 || found[1] != f {
		t.Errorf("found %+v", found)
	}
}
