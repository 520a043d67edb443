package nldev

import (
	"encoding/binary"
	"iter"
	"slices"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// maxDatagram is what iproute2 and libibverbs read at a time.
const maxDatagram = 4096

var native = binary.NativeEndian

// request is one message from a program.
type request struct {
	unix.NlMsghdr
	raw        []byte
	attributes map[uint16][]byte // nil if they are malformed
}

// requests yields the messages of a datagram, up to the first that has an impossible length.
func requests(datagram []byte) iter.Seq[*request] {
	return func(yield func(*request) bool) {
		for rest := datagram; ; {
			r := new(request)
			if _, err := binary.Decode(rest, native, &r.NlMsghdr); err != nil || r.Len < unix.SizeofNlMsghdr || uint64(r.Len) > uint64(len(rest)) {
				return
			}
			r.raw = rest[:r.Len]
			r.attributes = parseAttributes(r.raw[unix.SizeofNlMsghdr:])
			if !yield(r) {
				return
			}
			rest = rest[min(align(len(r.raw)), len(rest)):]
		}
	}
}

func align(n int) int { return (n + 3) &^ 3 }

func padded(b []byte) []byte { return append(slices.Clone(b), make([]byte, align(len(b))-len(b))...) }

func parseAttributes(b []byte) map[uint16][]byte {
	list, err := nl.ParseRouteAttr(padded(b)) // it panics unless the last one is padded
	if err != nil {
		return nil
	}
	all := map[uint16][]byte{}
	for _, a := range list {
		all[a.Attr.Type&^unix.NLA_F_NESTED] = a.Value
	}
	return all
}

func (r *request) has(attribute uint16) bool { return r.attributes[attribute] != nil }

func (r *request) number(attribute uint16) (n uint32, ok bool) {
	if b := r.attributes[attribute]; len(b) >= 4 {
		return native.Uint32(b), true
	}
	return 0, false
}

func (r *request) isDump() bool { return r.Flags&unix.NLM_F_DUMP != 0 }

// attributes are the body of a message, or of a nested attribute.
type attributes []byte

func (a attributes) bytes(kind int, value []byte) attributes {
	return append(a, nl.NewRtAttr(kind, value).Serialize()...)
}

func (a attributes) u8(kind int, v uint8) attributes   { return a.bytes(kind, nl.Uint8Attr(v)) }
func (a attributes) u32(kind int, v uint32) attributes { return a.bytes(kind, nl.Uint32Attr(v)) }
func (a attributes) u64(kind int, v uint64) attributes { return a.bytes(kind, nl.Uint64Attr(v)) }
func (a attributes) text(kind int, v string) attributes {
	return a.bytes(kind, nl.ZeroTerminated(v))
}

// reply returns a message that answers r, for the socket with that port.
func (r *request) reply(port uint32, kind, flags uint16, body []byte) []byte {
	header := unix.NlMsghdr{Len: uint32(unix.SizeofNlMsghdr + len(body)), Type: kind, Flags: flags, Seq: r.Seq, Pid: port}
	b, _ := binary.Append(nil, native, header) // it has a fixed size
	return padded(append(b, body...))
}

// acknowledge returns the message that reports errno, which is 0 for success.
func (r *request) acknowledge(port uint32, errno syscall.Errno) []byte {
	return r.reply(port, unix.NLMSG_ERROR, unix.NLM_F_CAPPED, append(status(errno), r.raw[:unix.SizeofNlMsghdr]...))
}

func status(errno syscall.Errno) []byte { return native.AppendUint32(nil, uint32(-int32(errno))) }
