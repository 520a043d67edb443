package mad_test

import (
	"bytes"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/google/gopacket/pcapgo"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// captured returns the MADs of the kernel's captures that match a pattern.
func captured(t testing.TB, pattern string) [][]byte {
	t.Helper()
	names, _ := filepath.Glob(filepath.Join("..", "testdata", pattern+".pcap"))
	var all [][]byte
	for _, name := range names {
		file, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		r, err := pcapgo.NewReader(bytes.NewReader(file))
		if err != nil {
			t.Fatal(err)
		}
		for frame, _, err := r.ReadPacketData(); err == nil; frame, _, err = r.ReadPacketData() {
			var p roce.Packet
			if transport, err := new(roce.Header).ParseFrame(frame); err == nil && p.Parse(transport) == nil && p.DestQP == roce.GSIQPN {
				all = append(all, p.Payload)
			}
		}
	}
	if len(all) == 0 {
		t.Fatalf("no MAD in %s", pattern)
	}
	return all
}

// first returns the first message of type M in a capture.
func first[M mad.Message](t *testing.T, capture string) M {
	t.Helper()
	for _, b := range captured(t, capture) {
		m, _ := mad.Parse(b)
		if msg, ok := m.Message.(M); ok {
			return msg
		}
	}
	panic("no such message in " + capture)
}

func TestCapturesRoundTrip(t *testing.T) {
	seen := map[mad.Attribute]int{}
	for _, b := range captured(t, "*") {
		m, err := mad.Parse(b)
		if err != nil {
			t.Fatalf("%v: %x", err, b)
		}
		seen[m.Message.Attribute()]++
		if got := m.Append(nil); !bytes.Equal(got, b) {
			t.Errorf("%v encodes to\n%x, want\n%x", m.Message, got, b)
		}
	}
	for a := mad.AttrREQ; a <= mad.AttrSIDRREP; a++ {
		if seen[a] == 0 {
			t.Errorf("no capture has a %v", a)
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

// A round trip would not notice two fields that changed places.
func TestCapturedFields(t *testing.T) {
	const capture = "cm-connect-disconnect"
	req, rep, dreq := first[*mad.REQ](t, capture), first[*mad.REP](t, capture), first[*mad.DREQ](t, capture)
	a, b := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	equal(t, "the service", req.ServiceID.String(), "tcp/7471")
	equal(t, "the MTU", req.PathMTU, 1024)
	equal(t, "the timeouts", [3]roce.Timeout{req.LocalResponseTimeout, req.RemoteResponseTimeout, rep.TargetACKDelay}, [3]roce.Timeout{20, 20, 15})
	equal(t, "the CM retries", req.MaxCMRetries, 15)
	equal(t, "the P_Key", req.PKey, roce.DefaultPKey)
	equal(t, "the path", req.Primary, mad.Path{
		LocalLID: mad.PermissiveLID, RemoteLID: mad.PermissiveLID, LocalGID: a, RemoteGID: b,
		FlowLabel: req.Primary.FlowLabel, HopLimit: 64, ACKTimeout: 17,
	})
	equal(t, "the alternate path", req.Alternate, mad.Path{})
	equal(t, "the REP's remote ID", rep.RemoteID, req.LocalID)
	equal(t, "the DREQ's QPN", dreq.RemoteQPN, rep.QPN)

	h, rest, err := mad.ParseIPHeader(req.PrivateData[:])
	if err != nil || h.Src.Addr() != a || h.Dst != b || len(rest) != 56 {
		t.Errorf("the IP header is %v with %d bytes left: %v", h, len(rest), err)
	}
	equal(t, "the flow label", req.Primary.FlowLabel, (uint32(h.Src.Port())*31+7471)&0xfffff)

	equal(t, "the MRA's timeout", first[*mad.MRA](t, "cm-mra").ServiceTimeout, 24)
	equal(t, "the stale reason", first[*mad.REJ](t, "cm-rej-stale").Reason.Name(), "REJ_STALE_CONN")
	equal(t, "the stale QPN", first[*mad.REQ](t, "cm-rej-stale").QPN, 0x1234)
	equal(t, "the reject's data", string(first[*mad.REJ](t, "cm-rej-consumer").PrivateData[:9]), "no thanks")
	equal(t, "the Q_Key", first[*mad.SIDRREP](t, "cm-sidr-udaddy").QKey, 0x01234567)
	equal(t, "the SIDR status", first[*mad.SIDRREP](t, "cm-sidr-no-listener").Status, mad.SIDRUnsupported)
}

func TestIPHeaderRoundTrip(t *testing.T) {
	for _, capture := range []string{"rping-ipv4", "rping-ipv6"} {
		private := first[*mad.REQ](t, capture).PrivateData[:mad.IPHeaderLen]
		h, _, err := mad.ParseIPHeader(private)
		if got := h.Append(nil); err != nil || !bytes.Equal(got, private) {
			t.Errorf("%s: %v encodes to %x, want %x: %v", capture, h, got, private, err)
		}
	}
	for _, bad := range [][]byte{nil, make([]byte, 36), append([]byte{1, 0x40}, make([]byte, 34)...)} {
		if _, _, err := mad.ParseIPHeader(bad); !errors.Is(err, mad.ErrIPHeader) {
			t.Errorf("%x: got %v", bad, err)
		}
	}
}

// No capture has these fields, so their places come from the specification's tables.
func TestRareFields(t *testing.T) {
	for _, c := range []struct {
		m    mad.Message
		want map[int]byte
	}{
		{&mad.REQ{VendorID: 0x0002c9, Transport: mad.TransportUC, SRQ: true}, map[int]byte{6: 2, 7: 0xc9, 43: 2, 51: 8}},
		{&mad.REQ{RNRRetryCount: 5, RetryCount: 3, InitiatorDepth: 9}, map[int]byte{50: 5, 47: 3, 39: 9}},
		{&mad.REP{VendorID: 0x010203, SRQ: true, RNRRetryCount: 7}, map[int]byte{15: 1, 19: 2, 23: 3, 27: 0xf0}},
		{&mad.LAP{RemoteQPN: 5, Path: mad.Path{TrafficClass: 6, HopLimit: 7, PacketRate: 8}}, map[int]byte{14: 5, 59: 6, 60: 7, 61: 8}},
		{&mad.APR{Status: 2}, map[int]byte{9: 2}},
	} {
		want := make([]byte, 232)
		for at, b := range c.want {
			want[at] = b
		}
		if got := (mad.MAD{Message: c.m}).Append(nil)[24:]; !bytes.Equal(got, want) {
			t.Errorf("%v encodes to\n%x, want\n%x", c.m, got, want)
		}
	}
}

func TestBadHeaders(t *testing.T) {
	good := mad.MAD{Message: &mad.RTU{}}.Append(nil)
	for at, want := range map[int]error{0: mad.ErrVersion, 1: mad.ErrClass, 2: mad.ErrVersion, 3: mad.ErrVersion, 17: mad.ErrAttribute} {
		b := bytes.Clone(good)
		b[at] ^= 0x40
		if _, err := mad.Parse(b); !errors.Is(err, want) {
			t.Errorf("byte %d: got %v, want %v", at, err, want)
		}
	}
	if _, err := mad.Parse(good[:255]); !errors.Is(err, mad.ErrLength) {
		t.Errorf("a short MAD: got %v", err)
	}
}

func TestNames(t *testing.T) {
	equal(t, "the first attribute", mad.AttrREQ.String(), "REQ")
	equal(t, "a name of two words", mad.AttrSIDRREP.String(), "SIDR_REP")
	equal(t, "the last attribute", mad.AttrAPR.String(), "APR")
	equal(t, "reason 34", mad.RejectReason(34).String(), "unknown reason 34")
	equal(t, "a foreign service", mad.ServiceID(0x0002c90300001234).String(), "0x0002c90300001234")
}

func FuzzParse(f *testing.F) {
	for _, b := range captured(f, "cm-[cmrs][ore]*") {
		f.Add(b)
	}
	f.Add(mad.MAD{Message: &mad.LAP{}}.Append(nil))
	f.Add(mad.MAD{Message: &mad.APR{}}.Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		mad.ParseIPHeader(b)
		m, err := mad.Parse(b)
		if err != nil {
			return
		}
		if s := m.Message.String(); !strings.HasPrefix(s, m.Message.Attribute().String()+" ") {
			t.Errorf("%q does not start with its name", s)
		}
		if again, err := mad.Parse(m.Append(nil)); err != nil || !reflect.DeepEqual(again, m) {
			t.Errorf("%+v became %+v: %v", m.Message, again.Message, err)
		}
	})
}
