package decode

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gopacket/gopacket/layers"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/plural"
)

const maxTrafficKinds, maxKindsShown = 4096, 8

// sign is something about other traffic that may be why RoCEv2 is not seen.
type sign uint8

const (
	noSign sign = iota
	signUnreachable
	signIWARP
	signEncrypted
	signSamples
	signFragment
	signSetup
)

var signs = [...]string{
	signUnreachable: "these answer RoCEv2 packets that were not delivered, as to a host without an RDMA device",
	signIWARP:       "it starts iWARP, which is not RoCE; tshark reads it",
	signEncrypted:   "it is encrypted, and may hide RoCEv2",
	signSamples:     "sFlow has only samples of packets",
	signFragment:    "the headers are in each packet's first fragment",
	signSetup:       "perftest and rdma-core's examples connect their QPs there",
}

// trafficKind is a kind of frame that is not RoCEv2.
type trafficKind struct {
	etherType layers.EthernetType // or 0 for IP
	protocol  layers.IPProtocol
	port      uint16
	sign      sign
	tunnel    string
}

func kindOfTraffic(n dissect.Network, ip *ipPacket, isIP bool) trafficKind {
	const etherMACsec, portPerftest, shortestType = 0x88e5, 18515, 0x600
	switch {
	case !isIP && n.EtherType == etherMACsec:
		return trafficKind{etherType: etherMACsec, sign: signEncrypted}
	case !isIP && n.EtherType < shortestType: // it is a length
		return trafficKind{etherType: shortestType - 1}
	case !isIP:
		return trafficKind{etherType: layers.EthernetType(n.EtherType)}
	}
	k := trafficKind{protocol: ip.protocol}
	src, dst, _ := ip.ports()
	// The server's port is usually the lower.
	switch k.port = min(src, dst); {
	case ip.Offset > 0:
		k.sign = signFragment
	case ip.protocol == layers.IPProtocolESP:
		k.sign = signEncrypted
	case ip.protocol == layers.IPProtocolICMPv4 || ip.protocol == layers.IPProtocolICMPv6:
		if quoted := after(ip.Payload, 8); len(quoted) > 0 && isRoCE(quoted) {
			k.sign = signUnreachable
		}
	case ip.protocol == layers.IPProtocolUDP && dst == portSFlow:
		k.port, k.sign = dst, signSamples
	case ip.protocol != layers.IPProtocolTCP:
	case len(ip.Payload) > 12 && bytes.HasPrefix(after(ip.Payload, int(ip.Payload[12]>>4)*4), []byte("MPA ID Re")):
		k.sign = signIWARP
	case src == portPerftest || dst == portPerftest:
		k.port, k.sign = portPerftest, signSetup
	}
	return k
}

func (k trafficKind) String() string {
	var s string
	switch {
	case k.etherType != 0:
		known := map[layers.EthernetType]string{0x5ff: "LLC, such as STP", 0x8808: "MAC control", 0x8809: "LACP", 0x88cc: "LLDP", 0x88e5: "MACsec", 0x88f7: "PTP"}
		s = cmp.Or(known[k.etherType], nameOr(k.etherType.String(), fmt.Sprintf("EtherType %#04x", uint16(k.etherType))))
	case k.sign == signFragment:
		s = "later fragments of " + trafficKind{protocol: k.protocol}.String()
	case k.port != 0:
		s = fmt.Sprintf("%v port %d", k.protocol, k.port)
	default:
		s = nameOr(k.protocol.String(), fmt.Sprintf("IP protocol %d", k.protocol))
	}
	if k.tunnel != "" {
		s += " in " + k.tunnel
	}
	if k.sign != noSign {
		s += ": " + signs[k.sign]
	}
	return s
}

// nameOr returns gopacket's name for a number, if it has one.
func nameOr(name, number string) string {
	if name == "" || strings.HasPrefix(name, "Unknown") {
		return number
	}
	return name
}

// otherTraffic counts the frames that are not RoCEv2.
type otherTraffic struct {
	kinds  map[trafficKind]int
	frames int
}

func (o *otherTraffic) add(k trafficKind) {
	if o.kinds == nil {
		o.kinds = map[trafficKind]int{}
	}
	if _, known := o.kinds[k]; !known && len(o.kinds) >= maxTrafficKinds {
		k.port = 0
	}
	if _, known := o.kinds[k]; known || len(o.kinds) < 2*maxTrafficKinds {
		o.kinds[k]++
	}
	o.frames++
}

// lines names the most common kinds, those with a sign first. Beside RoCEv2 it names only those that bear on it.
func (o *otherTraffic) lines(besideRoCE bool) (lines []string) {
	kinds := slices.SortedFunc(maps.Keys(o.kinds), func(a, b trafficKind) int {
		return cmp.Or(cmp.Compare(min(b.sign, 1), min(a.sign, 1)), cmp.Compare(o.kinds[b], o.kinds[a]),
			cmp.Compare(a.etherType, b.etherType), cmp.Compare(a.protocol, b.protocol), cmp.Compare(a.port, b.port),
			cmp.Compare(a.sign, b.sign), cmp.Compare(a.tunnel, b.tunnel))
	})
	rest := o.frames
	for _, k := range kinds {
		if len(lines) < maxKindsShown && (!besideRoCE || k.sign == signUnreachable || k.sign == signFragment) {
			lines, rest = append(lines, fmt.Sprintf("%s of %v", plural.Count(o.kinds[k], "frame"), k)), rest-o.kinds[k]
		}
	}
	if rest > 0 && !besideRoCE {
		lines = append(lines, plural.Count(rest, "frame")+" of other kinds")
	}
	return lines
}
