package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/ifstate"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
)

// maxListedGIDs is how many entries a finding spells out.
const maxListedGIDs = 8

// describePort reports on an interface, its GIDs and its MTU. trouble is the
// verdict on one that cannot carry traffic.
func describePort(port gidtable.Port, gids []gidtable.Entry, missing []gidtable.Missing, trouble Verdict, report func(Finding)) (usable bool) {
	iface := port.Interface
	if cause, remedy := ifstate.Trouble(iface, false); cause != "" {
		report(checkInterface.is(trouble, "%s", cause).remedy("%s", remedy))
		return false
	}
	report(checkInterface.is(OK, "%s is up, with MAC %v", iface.Name, iface.MAC))
	// Advice to add an address would be wrong if there is one that lacks its GID.
	if f := describeGIDs(iface.Name, gids); f.Verdict == OK || len(missing) == 0 {
		report(f)
	}
	for _, m := range missing[:min(len(missing), maxListedGIDs)] {
		cause, remedy, _ := strings.Cut(m.String(), "; ")
		report(checkGIDs.is(Warn, "%s", cause).remedy("%s", remedy))
	}
	if need := packetSize(port.MTU, netip.IPv4Unspecified()); iface.MTU < need {
		report(checkMTU.is(trouble, "%s has MTU %d, and the smallest path MTU needs %d", iface.Name, iface.MTU, need).
			remedy("run `ip link set %s mtu 1500`", iface.Name))
		return false
	}
	report(checkMTU.is(OK, "%s has MTU %d, which gives a path MTU of %d", iface.Name, iface.MTU, port.MTU))
	return true
}

// describeGIDs recommends the first IPv4 entry, or else the first routable IPv6 one.
func describeGIDs(name string, gids []gidtable.Entry) Finding {
	gids = slices.DeleteFunc(slices.Clone(gids), func(e gidtable.Entry) bool { return e.State != gidtable.StateValid })
	var listed []string
	for _, e := range gids[:min(len(gids), maxListedGIDs)] {
		listed = append(listed, fmt.Sprintf("%d is %v", e.Index, e.GID))
	}
	if more := len(gids) - len(listed); more > 0 {
		listed = append(listed, fmt.Sprintf("and %d more", more))
	}
	table := strings.Join(listed, ", ")
	best := slices.IndexFunc(gids, func(e gidtable.Entry) bool { return e.GID.Is4() })
	if best < 0 {
		best = slices.IndexFunc(gids, func(e gidtable.Entry) bool { return !e.GID.IsLinkLocalUnicast() })
	}
	if best < 0 {
		return checkGIDs.is(Warn, "%s reaches only link-local peers: GID index %s", name, table).
			remedy("give it an address with `ip address add ADDRESS/PREFIX dev %s`", name)
	}
	return checkGIDs.is(OK, "use GID index %d on %s: %s", gids[best].Index, name, table).using(gids[best].Index)
}

// packetSize returns the size of the largest IP packet of a connection to dst: a
// full WRITE with immediate data.
func packetSize(mtu roce.MTU, dst netip.Addr) int {
	h := roce.Header{Dst: dst}
	return h.IPLen() + roce.WriteOnlyImm.HeaderLen() + int(mtu) + roce.ICRCLen
}

// describeDrops reports the losses of a device that point at a wrong set-up.
func describeDrops(counters rxe.Counters, report func(Finding)) {
	for _, d := range counters.Drops {
		if remedy := dropRemedy(d.Reason); d.Count > 0 && remedy != "" {
			last := ""
			if d.LastSrc.IsValid() {
				last = fmt.Sprintf(", the last from %v to %v", d.LastSrc, d.LastDst)
			}
			report(checkDrops.is(Warn, "the device has dropped %d as %s%s: %s", d.Count, d.Reason, last, d.Meaning).remedy("%s", remedy))
		}
	}
}

func dropRemedy(reason string) string {
	switch reason {
	case "bad_icrc", "bad_ip_length", "bad_udp_length", "bad_ip_checksum", "short_frame", "ip_options", "ip_fragment",
		"wrong_port", "wrong_ethertype", "wrong_mac", "broadcast_mac", "unknown_vlan":
		return "`gorxe stats` names the sender's mistake"
	case "unknown_gid", "wrong_address":
		return "give each end the GID index that `gorxe doctor PEER` recommends there"
	case "firewall":
		return "to serve that host, let its packets to UDP port 4791 in: see `nft list ruleset`, `sysctl -ar rp_filter` and `ip address`"
	case "no_route_back":
		return "to serve that host, give it a route through this interface: see `ip route get`"
	case "ipsec":
		return "exempt UDP port 4791 in `ip xfrm policy`, or use a VXLAN interface over the protected path"
	case "port_queue_full":
		return "raise net.core.rmem_max, or give gorxe CAP_NET_ADMIN"
	case "invalid_request":
		return "check that both ends use one path MTU; `gorxe qps` shows why a QP failed"
	case "bad_pkey":
		return "use the default partition key, 0xffff, at the sender"
	case "bad_qkey":
		return "give the sender the receiving QP's Q_Key"
	}
	return ""
}
