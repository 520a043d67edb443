// Package drop names the reasons for which a device discards a packet.
package drop

// Reason is why a packet was discarded.
type Reason uint8

// The reasons, roughly in the order of the checks. None means that it was not. Code relies on
// two ranges: a received packet has reached its QP from WrongService on, and see [Confidential].
const (
	None Reason = iota
	BadFrame
	ForeignFrame
	WrongMAC
	BroadcastMAC
	UnknownVLAN
	WrongEtherType
	WrongPort
	IPOptions
	IPFragment
	BadIPLength
	BadUDPLength
	ShortFrame
	BadIPChecksum
	ReceiveQueueFull
	UnknownGID
	Truncated
	BadOpcode
	BadVersion
	BadICRC
	Firewall
	NoRouteBack
	PortQueueFull
	IPsec
	UnknownQP
	NoMembers
	WrongService
	WrongState
	WrongAddress
	BadPKey
	BadQKey
	OutOfSequence
	DuplicateRequest
	StaleResponse
	UnexpectedResponse
	NoReceive
	ReceiveTooSmall
	InvalidRequest
	AccessDenied
	LocalError
	DatagramTooLong
	SendQueueFull
	SendFailed
	NoRoute
	Forbidden
	AtomicBusy

	// Count is one more than the last reason.
	Count
)

var reasons = [Count]struct{ name, meaning string }{
	BadFrame:           {"bad_frame", "the frame ends inside its IP or UDP header, or is a super-frame that cannot be cut apart"},
	ForeignFrame:       {"foreign_frame", "the frame is another host's, or is for a group that was not joined"},
	WrongMAC:           {"wrong_mac", "the frame is for an IP address of this device, but for another MAC address"},
	BroadcastMAC:       {"broadcast_mac", "the frame is for an IP address of this device, but for the broadcast MAC address"},
	UnknownVLAN:        {"unknown_vlan", "the frame has the tag of a VLAN that this device has no interface on"},
	WrongEtherType:     {"wrong_ethertype", "the EtherType is RoCEv1's, or is that of IP with its bytes swapped"},
	WrongPort:          {"wrong_port", "the UDP port 4791 has its bytes swapped, or is the source port"},
	IPOptions:          {"ip_options", "the IPv4 header has options"},
	IPFragment:         {"ip_fragment", "the packet is an IPv4 fragment"},
	BadIPLength:        {"bad_ip_length", "the IP header's length is not that of the packet"},
	BadUDPLength:       {"bad_udp_length", "the UDP header's length is not that of the datagram"},
	ShortFrame:         {"short_frame", "the frame is shorter than its IP and UDP headers say"},
	BadIPChecksum:      {"bad_ip_checksum", "the IPv4 header checksum is wrong"},
	ReceiveQueueFull:   {"receive_queue_full", "packets came faster than the device read them"},
	UnknownGID:         {"unknown_gid", "the destination address is no valid GID of this device"},
	Truncated:          {"truncated", "the packet is shorter than its opcode's headers"},
	BadOpcode:          {"bad_opcode", "the opcode is not one of RC, UC or UD"},
	BadVersion:         {"bad_version", "the transport header version is not 0"},
	BadICRC:            {"bad_icrc", "the ICRC is wrong: the packet was damaged, or its sender computes it wrongly"},
	Firewall:           {"firewall", "the host's own IP stack did not pass the packet: a firewall rule, an IPsec policy or rp_filter drops it, or the interface lacks the address"},
	NoRouteBack:        {"no_route_back", "the interface has no route to the sender, or a null route"},
	PortQueueFull:      {"port_queue_full", "UDP port 4791 overflowed, so it is not known whether the firewall passed the packet"},
	IPsec:              {"ipsec", "an IPsec policy of this host covers the peer, and gorxe cannot apply it"},
	UnknownQP:          {"unknown_qp", "the destination QP does not exist"},
	NoMembers:          {"no_members", "no QP is attached to the multicast group"},
	WrongService:       {"wrong_service", "the opcode does not fit the QP's type"},
	WrongState:         {"wrong_state", "the QP's state does not allow the packet"},
	WrongAddress:       {"wrong_address", "the addresses are not those of the QP's path: check the GID index at both ends"},
	BadPKey:            {"bad_pkey", "the partition key is not the default one"},
	BadQKey:            {"bad_qkey", "the Q_Key is not the QP's"},
	OutOfSequence:      {"out_of_sequence", "an earlier packet is missing, or the ends disagree on the first PSN"},
	DuplicateRequest:   {"duplicate_request", "the request was executed before"},
	StaleResponse:      {"stale_response", "the response is for a request that was already answered"},
	UnexpectedResponse: {"unexpected_response", "the response fits no request that was sent"},
	NoReceive:          {"no_receive", "no receive was posted"},
	ReceiveTooSmall:    {"receive_too_small", "the receive buffer cannot hold the datagram and its 40-byte header"},
	InvalidRequest:     {"invalid_request", "the request breaks the protocol's rules or the QP's limits"},
	AccessDenied:       {"access_denied", "the request's key does not allow the access"},
	LocalError:         {"local_error", "a local buffer could not take the data"},
	DatagramTooLong:    {"datagram_too_long", "a datagram to send is longer than the port's MTU"},
	SendQueueFull:      {"send_queue_full", "the interface's send queue was full"},
	SendFailed:         {"send_failed", "the packet could not leave the interface"},
	Forbidden:          {"forbidden", "a program on the daemon sent what is not RoCEv2, or not in its own name"},
	AtomicBusy:         {"atomic_busy", "another program of the same user is stopped in an atomic on such a word"},
	NoRoute:            {"no_route", "the host's route to the destination was removed"},
}

// String returns the name under which the reason is counted.
func (r Reason) String() string { return reasons[r].name }

// Meaning explains the reason in a clause.
func (r Reason) Meaning() string { return reasons[r].meaning }

// Routine reports whether the reason is part of ordinary recovery from loss,
// and so says nothing about why a connection fails.
func (r Reason) Routine() bool {
	return r == DuplicateRequest || r == StaleResponse || r == OutOfSequence
}

// Confidential reports whether the values that explain a drop for the reason with that name
// may be a connection's sequence numbers or keys, with which one could send into it, or its
// data: what stands in the place of a missing ICRC is that.
func Confidential(name string) bool {
	for r := BadQKey; r <= LocalError; r++ {
		if r.String() == name {
			return true
		}
	}
	return name == BadICRC.String()
}
