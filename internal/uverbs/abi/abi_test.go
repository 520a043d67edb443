package abi

import (
	"encoding/binary"
	"net/netip"
	"testing"
)

// The sizes are those of the kernel's headers, less the address of the reply in requests.
func TestSizes(t *testing.T) {
	for name, c := range map[string][2]int{
		"DeviceAttr":       {binary.Size(DeviceAttr{}), 176},
		"DeviceAttrEx":     {binary.Size(DeviceAttrEx{}), 232},
		"PortAttr":         {binary.Size(PortAttr{}), 40},
		"RegMRRequest":     {binary.Size(RegMRRequest{}), 32},
		"ReregMRRequest":   {binary.Size(ReregMRRequest{}), 40},
		"CreateCQRequest":  {binary.Size(CreateCQRequest{}), 28},
		"CreateAHRequest":  {binary.Size(CreateAHRequest{}), 48},
		"CreateQPRequest":  {binary.Size(CreateQPRequest{}), 56},
		"CreateQPReply":    {binary.Size(CreateQPReply{}), 32},
		"ModifyQPRequest":  {binary.Size(ModifyQPRequest{}), 112},
		"QueryQPReply":     {binary.Size(QueryQPReply{}), 128},
		"CreateSRQReply":   {binary.Size(CreateSRQReply{}), 40},
		"ModifySRQRequest": {binary.Size(ModifySRQRequest{}), 24},
		"AsyncEvent":       {binary.Size(AsyncEvent{}), AsyncEventSize},
		"PathRecord":       {binary.Size(PathRecord{}), 64},
		"RouteReply":       {binary.Size(RouteReply{}), 208},
		"ConnParam":        {binary.Size(ConnParam{}), 272},
		"UDParam":          {binary.Size(UDParam{}), 304},
		"QPAttrReply":      {binary.Size(QPAttrReply{}), 144},
		"CMEvent":          {binary.Size(CMEvent{}), 336},
	} {
		if c[0] != c[1] {
			t.Errorf("%s has %d bytes, want %d", name, c[0], c[1])
		}
	}
}

func TestGeometryLeavesOneSlotUnused(t *testing.T) {
	for entries, mask := range map[uint32]uint32{0: 1, 1: 1, 2: 3, 255: 255, 256: 511} {
		if g := NewGeometry(entries, CQESize); g != (Geometry{6, mask}) {
			t.Errorf("%d entries: %+v", entries, g)
		}
	}
}

func TestSockAddrRoundTrip(t *testing.T) {
	for _, text := range []string{"192.0.2.1:7174", "[2001:db8::1]:1", "[fe80::1%7]:65535"} {
		want := netip.MustParseAddrPort(text)
		if got, ok := NewSockAddr(want, 7).AddrPort(); !ok || got != want {
			t.Errorf("%v became %v", want, got)
		}
	}
	if got := NewSockAddr(netip.MustParseAddrPort("192.0.2.1:7174"), 0); [8]byte(got[:]) != [8]byte{2, 0, 0x1c, 0x06, 192, 0, 2, 1} {
		t.Errorf("sockaddr_in is % x", got)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(ioctl(0, 0, Attr{ID: 2, Length: 8, Data: uint64(CreateCQ)}, Attr{Length: 32}, Attr{ID: 1, Length: 8, Data: 16}))
	f.Add(ioctl(7, 2, Attr{ID: 3, Length: 32}))
	f.Add([]byte{12, 0, 0, 0, 8, 0, 0x50, 1, 15: 0})
	f.Fuzz(func(t *testing.T, b []byte) {
		if c, err := ReadIoctl(0, reader(b)); err == nil && (c.Args == nil || len(c.Answer(b)) > 4) {
			t.Errorf("parsed %+v", c)
		}
		if c, err := ParseCMCommand(b); err == nil && ((c.Args == nil) != (cmOps[c.Op].decode == nil) || c.Op.String() == "") {
			t.Errorf("parsed %+v", c)
		}
		slot := make([]byte, 256)
		copy(slot[180:], b)
		if list, ok := SendWQE(slot).SGEs(); ok && len(list)%SGESize != 0 {
			t.Errorf("a list of %d bytes", len(list))
		}
		if data, ok := SendWQE(slot).Inline(); ok && len(data) > len(slot)-SendWQESize {
			t.Errorf("%d inline bytes", len(data))
		}
	})
}
