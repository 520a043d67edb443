package rsocket

import (
	"encoding/binary"

	"github.com/gorxe/gorxe/rxe"
)

// Every message is an RDMA WRITE with immediate data, which has the message's kind in its
// top three bits and a value in the others.
const (
	kindMask = 7 << 29

	// kindData carries as many bytes as its value, to the buffer that is being filled.
	kindData = 0 << 29
	// kindCredit may carry an offer. Its value is the number of data messages that the
	// receiver may have sent in all, modulo 2^16.
	kindCredit = 4 << 29
	// kindIOMap announces memory for riowrite, which a stream does not need.
	kindIOMap   = 6 << 29
	kindControl = 7 << 29

	msgDisconnect = kindControl     // the sender neither writes nor reads any more
	msgShutdown   = kindControl | 2 // the sender writes no more
)

const (
	version       = 1
	flagBigEndian = 1 << 0

	offerLen = 16
	helloLen = 8 + 2*offerLen
)

// byteOrder is [binary.LittleEndian] or [binary.BigEndian].
type byteOrder interface {
	binary.ByteOrder
	binary.AppendByteOrder
}

// offer is a buffer that its owner lets the peer fill. Each side has a table of slots,
// to which the other writes its offers in turn, in the byte order of the table's owner.
// A length of 0 marks an empty slot.
type offer struct {
	rxe.Remote
	length uint32
}

func (o offer) append(b []byte, order byteOrder) []byte {
	return order.AppendUint32(order.AppendUint32(order.AppendUint64(b, o.Addr), o.RKey), o.length)
}

func parseOffer(b []byte, order byteOrder) offer {
	return offer{rxe.Remote{Addr: order.Uint64(b), RKey: order.Uint32(b[8:])}, order.Uint32(b[12:])}
}

// hello is the private data of a request and of its acceptance. It is big-endian.
type hello struct {
	order   byteOrder // of the table
	credits uint16
	table   offer // whose length counts slots
	first   offer // for slot 0 of the receiver's table
}

func (h hello) append(b []byte) []byte {
	var flags byte
	if h.order == binary.BigEndian {
		flags = flagBigEndian
	}
	b = binary.BigEndian.AppendUint16(append(b, version, flags), h.credits)
	b = append(b, 0, 0, 0, 0) // the last is the size of the table for riomap
	return h.first.append(h.table.append(b, binary.BigEndian), binary.BigEndian)
}

// parseHello takes a whole field of private data, which is longer than a hello.
func parseHello(b []byte) (hello, error) {
	h := hello{
		order: binary.LittleEndian, credits: binary.BigEndian.Uint16(b[2:]),
		table: parseOffer(b[8:], binary.BigEndian), first: parseOffer(b[8+offerLen:], binary.BigEndian),
	}
	if b[1]&flagBigEndian != 0 {
		h.order = binary.BigEndian
	}
	switch {
	case b[0] != version:
		return h, violation("the peer is no rsocket: its private data has version %d, not %d", b[0], version)
	case h.table.length == 0:
		return h, violation("the peer is no rsocket: its private data has an empty target SGL")
	}
	return h, nil
}
