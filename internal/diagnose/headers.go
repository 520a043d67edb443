package diagnose

import (
	"fmt"
	"math/bits"

	"github.com/gorxe/gorxe/internal/checksum"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/roce"
)

const (
	ipv4Len, ipv6Len, udpLen = 20, 40, 8
	ipChecksumAt             = 10

	// SwappedPort is [roce.Port] in the other byte order.
	SwappedPort = roce.Port>>8 | roce.Port&0xff<<8
)

// Datagram is an IP packet that is, or was meant to be, RoCEv2.
type Datagram struct {
	// Reason is what is wrong with its IP and UDP headers, or [drop.None].
	Reason drop.Reason
	// Transport is what there is of the bytes from the BTH to the ICRC, and Length how many
	// the wire had. Where the headers are wrong, both are a guess.
	Transport []byte
	Length    int

	ip        []byte
	headerLen int // of IP
	// The bytes after the IP header: by that header, by the UDP header, and on the wire.
	byIP, byUDP, onWire int
}

// Headers parses the IP packet at the start of ip into h, and checks its IP and UDP headers.
// The wire had missing bytes more. It reports false if the packet is not meant as RoCEv2.
func Headers(h *roce.Header, ip []byte, missing int) (d Datagram, isRoCE bool) {
	_, err := h.ParseIP(ip)
	d = Datagram{ip: ip, headerLen: ipv6Len}
	if h.Dst.Is4() {
		d.headerLen = int(ip[0]&0x0f) * 4
	}
	if !h.Dst.IsValid() || len(ip) < d.headerLen+udpLen {
		d.Reason = drop.BadFrame
		return d, err != roce.ErrNotRoCE //nolint:errorlint // never wrapped
	}
	udp := ip[d.headerLen:]
	d.byIP, d.byUDP, d.onWire = int(be.Uint16(ip[4:])), int(be.Uint16(udp[4:])), len(udp)+missing
	if h.Dst.Is4() {
		d.byIP = int(be.Uint16(ip[2:])) - d.headerLen
	}
	d.setLength(d.byUDP)
	switch {
	case be.Uint16(udp[2:]) != roce.Port:
		d.Reason = drop.WrongPort
		d.setLength(min(d.byUDP, d.onWire))
		return d, looksLikeBTH(d.Transport)
	case err == roce.ErrIPOptions: //nolint:errorlint // never wrapped
		d.Reason = drop.IPOptions
	case err == roce.ErrFragment: //nolint:errorlint // never wrapped
		d.Reason = drop.IPFragment
	default:
		d.Reason = d.checkLengths(h)
	}
	if d.Reason == drop.None && h.Dst.Is4() && checksum.Of(ip[:ipv4Len]) != 0 { // the ICRC leaves it out
		d.Reason = drop.BadIPChecksum
	}
	return d, true
}

// setLength takes n as the length of the UDP datagram.
func (d *Datagram) setLength(n int) {
	rest := d.ip[d.headerLen+udpLen:]
	d.Length = max(n-udpLen, 0)
	d.Transport = rest[:min(d.Length, len(rest))]
}

// looksLikeBTH tells RoCE from whatever else uses a port, but for one random datagram in 10^8.
func looksLikeBTH(b []byte) bool {
	return len(b) >= bthLen && roce.Opcode(b[0]).Valid() && b[1]&0x0f == 0 && IsDefaultPKey(be.Uint16(b[2:])) && b[8]&0x7f == 0
}

// checkLengths holds the two length fields against each other and against the frame, which
// may go on with padding or a trailer. It sets the length that the sender meant.
func (d *Datagram) checkLengths(h *roce.Header) drop.Reason {
	fits := func(n int) bool { return n >= udpLen && n <= d.onWire }
	whole := d.headerLen+d.onWire == len(d.ip)
	switch {
	case d.byIP == d.byUDP && d.byIP > d.onWire:
		return drop.ShortFrame
	case !fits(d.byIP) && !fits(d.byUDP):
		d.setLength(d.onWire)
		return drop.BadIPLength
	case !fits(d.byIP) || fits(d.byUDP) && d.byUDP > d.byIP:
		return drop.BadIPLength
	case !fits(d.byUDP) || d.byUDP < d.byIP && whole && !verify(h, d.Transport): // Linux ignores a surplus
		d.setLength(d.byIP)
		return drop.BadUDPLength
	case whole && d.byIP == d.byUDP && d.icrcFollows(h):
		d.setLength(d.byUDP + roce.ICRCLen)
		return drop.BadIPLength
	}
	return drop.None
}

func verify(h *roce.Header, transport []byte) bool {
	return len(transport) >= bthLen+roce.ICRCLen && (roce.Verify(h, transport) || roce.VerifyRxeFlush(h, transport))
}

// icrcFollows reports whether the packet's ICRC comes after the end that both lengths name.
func (d *Datagram) icrcFollows(h *roce.Header) bool {
	end := d.headerLen + d.byUDP
	if d.Length < bthLen || end+roce.ICRCLen > len(d.ip) || verify(h, d.Transport) {
		return false
	}
	stored := le.Uint32(d.ip[end:])
	is := func(crc uint32) bool { return crc == stored || crc == bits.ReverseBytes32(stored) }
	return is(roce.ICRC(h, d.ip[d.headerLen+udpLen:end+roce.ICRCLen])) || is(icrcAsSent(h, d.ip[:end]))
}

// Explain says what is wrong, with the values that came and those that should have.
func (d *Datagram) Explain() string {
	meant := d.Length + udpLen
	switch d.Reason {
	case drop.BadFrame:
		return fmt.Sprintf("the frame ends %d bytes into its IP and UDP headers", len(d.ip))
	case drop.WrongPort:
		udp := d.ip[d.headerLen:]
		port, why := be.Uint16(udp[2:]), ""
		if port == SwappedPort {
			why = WrongOrder
		} else if be.Uint16(udp) == roce.Port {
			why = ": that is the source port"
		}
		return fmt.Sprintf("the UDP destination port is %d (%#04x), and should be %d (%#04x)%s", port, port, roce.Port, roce.Port, why)
	case drop.IPOptions:
		return fmt.Sprintf("the IPv4 header has options: its IHL is %d, and should be 5", d.headerLen/4)
	case drop.IPFragment:
		return fmt.Sprintf("the packet is a fragment: its IPv4 flags are %#03b, and should be %#03b; if a router cut it, lower the path MTU", d.ip[6]>>5, roce.DontFragment)
	case drop.ShortFrame:
		return fmt.Sprintf("the frame lacks %d of the bytes that its headers claim: the UDP length is %d, and %d bytes follow the IP header", d.byUDP-d.onWire, d.byUDP, d.onWire)
	case drop.BadIPLength:
		name, own := "IPv4 total length", d.headerLen
		if d.ip[0]>>4 == 6 {
			name, own = "IPv6 payload length", 0
		}
		text := wrongLength(name, d.byIP+own, meant+own)
		if d.byUDP != meant {
			text += "; " + wrongLength("UDP length", d.byUDP, meant)
		}
		return text
	case drop.BadUDPLength:
		return wrongLength("UDP length", d.byUDP, meant)
	case drop.BadIPChecksum:
		return d.explainChecksum()
	}
	return ""
}

func wrongLength(name string, got, want int) string {
	const ethernetLen = 14
	why := Swapped(uint64(got), uint64(want), 2)
	switch got - want {
	case -roce.ICRCLen:
		why = ": it leaves out the 4 bytes of the ICRC"
	case -udpLen:
		why = ": it leaves out the 8 bytes of the UDP header"
	case -ipv4Len:
		why = ": it leaves out the 20 bytes of the IP header"
	case roce.ICRCLen:
		why = ": it counts 4 bytes too many, such as the Ethernet FCS"
	case ethernetLen:
		why = ": it counts the Ethernet header"
	case ipv4Len, ipv6Len:
		why = ": it counts the IP header"
	}
	return fmt.Sprintf("the %s is %d, and should be %d%s", name, got, want, why)
}

func (d *Datagram) explainChecksum() string {
	header := [ipv4Len]byte(d.ip)
	got := be.Uint16(header[ipChecksumAt:])
	be.PutUint16(header[ipChecksumAt:], 0)
	want := checksum.Of(header[:])
	why := Swapped(uint64(got), uint64(want), 2)
	switch got {
	case 0:
		why = ": only UDP's may be left as zero"
	case ^want:
		why = ": the sum was not inverted"
	}
	return fmt.Sprintf("the IPv4 header checksum is %#04x, and should be %#04x%s", got, want, why)
}
