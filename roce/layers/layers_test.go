package layers_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"

	"github.com/gorxe/gorxe/roce"
	rocelayers "github.com/gorxe/gorxe/roce/layers"
	"github.com/gorxe/gorxe/roce/mad"
)

func packets(t testing.TB, pattern string) (all []gopacket.Packet) {
	t.Helper()
	rocelayers.Register()
	names, _ := filepath.Glob("../testdata/" + pattern + ".pcap")
	for _, name := range names {
		file, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		r, err := pcapgo.NewReader(bytes.NewReader(file))
		if err != nil {
			t.Fatal(err)
		}
		for p := range gopacket.NewPacketSource(r, r.LinkType()).Packets() {
			if roceOf(p) != nil {
				all = append(all, p)
			}
		}
	}
	return all
}

func roceOf(p gopacket.Packet) *rocelayers.RoCE {
	r, _ := p.Layer(rocelayers.LayerTypeRoCE).(*rocelayers.RoCE)
	return r
}

func decode(frame []byte) gopacket.Packet {
	return gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default)
}

func TestCaptures(t *testing.T) {
	all := packets(t, "*")
	if len(all) != 1315 {
		t.Errorf("found %d RoCE layers, want 1315", len(all))
	}
	for _, p := range all {
		r := roceOf(p)
		if err := r.VerifyICRC(); err != nil || p.ErrorLayer() != nil {
			t.Fatalf("%v: %v", err, p)
		}
		if isCM := p.Layer(rocelayers.LayerTypeCM) != nil; isCM != (r.DestQP == roce.GSIQPN) {
			t.Errorf("CM layer: %v in %v", isCM, p)
		}
		var inner []gopacket.SerializableLayer
		for _, l := range p.Layers()[slices.Index(p.Layers(), gopacket.Layer(r)):] {
			inner = append(inner, l.(gopacket.SerializableLayer))
		}
		r.ICRC = 0
		buf := gopacket.NewSerializeBuffer()
		err := gopacket.SerializeLayers(buf, gopacket.SerializeOptions{ComputeChecksums: true}, inner...)
		if want := p.TransportLayer().LayerPayload(); err != nil || !bytes.Equal(buf.Bytes(), want) {
			t.Fatalf("serialized to %x, %v, want %x", buf.Bytes(), err, want)
		}
	}
}

func TestVerifyICRC(t *testing.T) {
	frame := packets(t, "cm-rej-consumer")[0].Data()
	corrupt := slices.Clone(frame)
	corrupt[200]++
	if err := roceOf(decode(corrupt)).VerifyICRC(); !errors.Is(err, rocelayers.ErrICRC) {
		t.Errorf("a changed byte: %v", err)
	}
	if err := roceOf(decode(frame[:96])).VerifyICRC(); !errors.Is(err, roce.ErrTruncated) {
		t.Errorf("a short snap length: %v", err)
	}
	lazy := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Lazy)
	if err := roceOf(lazy).VerifyICRC(); err != nil || len(lazy.Layers()) != 5 {
		t.Errorf("decoded lazily: %v, %v", err, lazy)
	}
}

func TestSourcePortAloneIsNotRoCE(t *testing.T) {
	frame := slices.Clone(packets(t, "rc-send")[0].Data())
	copy(frame[34:], []byte{0x12, 0xb7, 0xc0, 0x00})
	if p := decode(frame); roceOf(p) != nil || p.ApplicationLayer() == nil {
		t.Errorf("got %v", p)
	}
}

func TestDecodingLayerParser(t *testing.T) {
	var (
		ip      layers.IPv6
		udp     layers.UDP
		r       rocelayers.RoCE
		cm      rocelayers.CM
		decoded []gopacket.LayerType
	)
	r.SetHeadersForICRC(&ip, &udp)
	parser := gopacket.NewDecodingLayerParser(layers.LayerTypeEthernet, &layers.Ethernet{}, &ip, &udp, &r, &cm, &gopacket.Payload{})
	var got []mad.Attribute
	for _, p := range packets(t, "rping-ipv6") {
		if err := errors.Join(parser.DecodeLayers(p.Data(), &decoded), r.VerifyICRC()); err != nil {
			t.Fatal(err)
		}
		if slices.Contains(decoded, rocelayers.LayerTypeCM) {
			got = append(got, cm.Message.Attribute())
		}
	}
	if want := []mad.Attribute{mad.AttrREQ, mad.AttrREP, mad.AttrRTU, mad.AttrDREQ, mad.AttrDREP}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestSerializeWithoutHeaders(t *testing.T) {
	buf, r := gopacket.NewSerializeBuffer(), &rocelayers.RoCE{ICRC: 0x04030201}
	if err := gopacket.SerializeLayers(buf, gopacket.SerializeOptions{}, r); err != nil || !bytes.HasSuffix(buf.Bytes(), []byte{1, 2, 3, 4}) {
		t.Errorf("a given ICRC: %x, %v", buf.Bytes(), err)
	}
	compute := gopacket.SerializeOptions{ComputeChecksums: true}
	if err := gopacket.SerializeLayers(buf, compute, r); !errors.Is(err, rocelayers.ErrNoHeaders) {
		t.Errorf("no headers: %v", err)
	}
	r.SetHeadersForICRC(&layers.IPv4{}, &layers.UDP{})
	if gopacket.SerializeLayers(buf, compute, r) == nil || gopacket.SerializeLayers(buf, compute, &rocelayers.CM{}) == nil {
		t.Error("no addresses, or no message, and no error")
	}
}

func FuzzDecode(f *testing.F) {
	for _, p := range packets(f, "rping-vlan") {
		f.Add(p.TransportLayer().LayerPayload())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		p := gopacket.NewPacket(data, rocelayers.LayerTypeRoCE, gopacket.DecodeOptions{SkipDecodeRecovery: true})
		if (roceOf(p) == nil) != (p.ErrorLayer() != nil) || p.String() == "" {
			t.Fatalf("neither a RoCE layer nor an error: %v", p)
		}
	})
}
