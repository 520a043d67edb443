// Package link is what a device plugs into. A [Link] carries its packets, reports
// interface changes and finds next hops.
//
//   - [Open] gives the packet link or the UDP link to a real interface; see [Kind].
//   - [NewNetwork] is a switch with hosts in memory, for tests on any OS.
//   - [NewLoopback] reaches only itself.
//   - [NewCapture] shows another link's packets to taps, such as [PcapWriter.Record].
//
// A link or wrapper of your own needs only [Link]. To save the cost of splitting runs of
// packets, also make it a [RunCarrier], and call the link below through [Runs].
//
// docs/links.md says how a real interface is shared with the host. The rest of this
// comment has the details. The package's benchmarks measure the links without a transport.
//
// # Privileges
//
// The packet link needs CAP_NET_RAW, which root of a user namespace has for the interfaces
// there. A [Config.Namespace] other than the caller's needs CAP_SYS_ADMIN.
//
// CAP_NET_ADMIN is optional. Without it, socket buffers are limited by net.core.rmem_max and
// wmem_max, and a neighbour is solicited by an empty datagram to its UDP port 9. IPsec
// policies are then inferred from what they do to a connected UDP socket, which sends
// nothing but asks the key manager for a missing SA. A new policy applies within 100 ms,
// or 1 ms for each active peer up to 1 s.
//
// # Ownership
//
// A link owns its interface and the uppers that it serves, in the same network namespace.
// A second link that would serve one of those, such as on a bridge and its port or on two
// ports of one bridge, gets [ErrInUse] with the owner's pid. The claim is the abstract socket
// @gorxe/interface/INDEX, which "ss -xlp" shows, and ends with its process. If owned
// interfaces are joined later, each upper stays with the link that had it first.
//
// An upper's packets are sent and received on the upper itself. So the kernel adds the tags
// and picks the port, and containers on the same bridge or macvlan parent are reached. The
// link's own captures show only the innermost VLAN ID, without the priority.
//
// # Routes
//
// Paths follow the host's routes and neighbours; see [RouteWatcher]. When a route is removed
// its packets are dropped as no_route, and RC retries as after any loss. When the host forgets
// a neighbour, packets go to the last known MAC. Routing rules on users see the link's owner.
// An address of the link is looped only within its VRF, and looping needs no carrier.
//
// # The firewall
//
// The packet link holds UDP port 4791 on its interfaces, so that the host sends no "port
// unreachable", and to learn each UD packet's [Verdict]. If another has the port, it asks
// through raw sockets. A new firewall rule applies to the next packet. A new null route applies
// to the next connection request, and to the rest within 100 ms.
//
// # Buffers
//
// The packet link asks for a receive buffer of 8 MiB, and for a second if it was opened without
// uppers and gets one. If it is granted less than 2 MiB, it adds a ring of 8 MiB. That holds
// single packets only: at an rmem_max of 212992, the buffer still takes only about 7 super-frames.
// The stack's copies of UD packets then wait in ten sockets, which hold 3,300 connection requests.
// Multicast uses one of those, and a raw socket has no others. The UDP link has no ring.
//
// # Super-frames
//
// A super-frame holds up to 64 packets of one size, in under 64 KiB. Connection management
// never uses one. The packet link falls back to single frames before Linux 6.2, and logs that.
// The UDP link does so under IPsec, and before 6.2 without checksum offload.
//
// Generic receive offload joins the packets again. On the packet link that needs Linux 6.2, the
// port held by the link, and a UDP checksum, which kernel rxe does not send.
package link
