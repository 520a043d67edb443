package nldev

import (
	"bytes"
	"slices"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/rxe"
)

const testPort, testIndex, manyQPs = 77, 3, 1000

type inventory struct{}

func (inventory) Counters() []uverbs.Counter {
	return []uverbs.Counter{{Group: uverbs.DriverCounters, Name: "sent_pkts", Value: 5}}
}

// Resources has an SRQ whose QPs form no runs.
func (inventory) Resources() []uverbs.Resource {
	all := []uverbs.Resource{
		{Kind: uverbs.SRQResource, Number: 1, Creator: 9}, {Kind: uverbs.MRResource, Number: 2, Creator: 9, Key: 0x5ec2e7},
	}
	for i := range uint32(manyQPs) {
		all = append(all, uverbs.Resource{Kind: uverbs.QPResource, Number: 17 + 2*i, Type: rxe.RC, SRQ: 1, Creator: 9})
	}
	return all
}

func newClient(admin bool) *Client {
	return &Client{
		Port: testPort, Admin: func() bool { return admin }, Refused: func() {},
		Devices: []Device{{Device: uverbs.Device{Name: "rxe0", Index: testIndex, Live: inventory{}}}},
	}
}

func message(command, flags uint16, body attributes) []byte {
	return new(request).reply(0, firstType+command, unix.NLM_F_REQUEST|flags, body)
}

func onDevice() attributes { return attributes(nil).u32(attrDevice, testIndex) }

// answer returns the replies, which must be well formed, and the error in the last.
func answer(t *testing.T, c *Client, datagram []byte) (replies []syscall.NetlinkMessage, errno syscall.Errno) {
	t.Helper()
	for _, d := range c.Answer(datagram) {
		parsed, err := syscall.ParseNetlinkMessage(d)
		if err != nil || len(parsed) != 1 || len(d) > maxDatagram || parsed[0].Header.Pid != testPort {
			t.Fatalf("a reply of %d bytes is %v (%v)", len(d), parsed, err)
		}
		m := parsed[0]
		if m.Header.Type < unix.NLMSG_MIN_TYPE {
			errno = syscall.Errno(-int32(native.Uint32(m.Data)))
		} else if parseAttributes(m.Data) == nil {
			t.Fatalf("malformed attributes: %x", m.Data)
		}
		replies = append(replies, m)
	}
	return replies, errno
}

var errorCases = []struct {
	name     string
	datagram []byte
	want     syscall.Errno
}{
	{"a device", message(cmdDevice, unix.NLM_F_ACK, onDevice()), 0},
	{"another index", message(cmdDevice, 0, attributes(nil).u32(attrDevice, 0)), unix.EINVAL},
	{"a short index", message(cmdDevice, 0, attributes(nil).u8(attrDevice, testIndex)), unix.EINVAL},
	{"port 2", message(cmdPort, 0, onDevice().u32(attrPort, 2)), unix.EINVAL},
	{"a dump of no device", message(cmdQP, unix.NLM_F_DUMP, nil), unix.EINVAL},
	{"a QP that is not there", message(cmdQP, 0, onDevice().u32(attrQPN, 18)), unix.ENOENT},
	{"an SRQ with too many QPs to list", message(cmdSRQ, unix.NLM_F_DUMP, onDevice()), 0},
	{"counters", message(cmdStatistics, 0, onDevice().u32(attrPort, 1)), 0},
	{"the node of a MAD device", message(cmdNode, 0, onDevice().text(attrNodeKind, "umad")), unix.EOPNOTSUPP},
	{"a dump of what has none", message(cmdSystem, unix.NLM_F_DUMP, nil), unix.EINVAL},
	{"an unknown command", message(99, 0, nil), unix.EINVAL},
	{"a new link", message(3, 0, nil), unix.EPERM},
	{"an attribute that is too long", message(cmdSystem, 0, attributes{200, 0, 1, 0}), unix.EINVAL},
	{"a last attribute without padding", message(cmdSystem, 0, attributes{5, 0, 1, 0, 0})[:21], 0},
}

func TestEveryRequestIsAnswered(t *testing.T) {
	for _, c := range errorCases {
		if replies, errno := answer(t, newClient(false), c.datagram); len(replies) == 0 || errno != c.want {
			t.Errorf("%s: %d replies and %v, want %v", c.name, len(replies), errno, c.want)
		}
	}
}

func TestDumpIsSplitAndComplete(t *testing.T) {
	replies, _ := answer(t, newClient(false), message(cmdQP, unix.NLM_F_DUMP|unix.NLM_F_ACK, onDevice()))
	last, count := len(replies)-1, 0
	for _, m := range replies[:last] {
		entries, _ := nl.ParseRouteAttr(parseAttributes(m.Data)[attrQPs])
		count += len(entries)
	}
	if count != manyQPs || replies[last].Header.Type != unix.NLMSG_DONE {
		t.Errorf("%d QPs, and then a message of type %d", count, replies[last].Header.Type)
	}
}

func TestOnlyAnAdministratorSeesKeys(t *testing.T) {
	for _, admin := range []bool{false, true} {
		replies := newClient(admin).Answer(message(cmdMR, unix.NLM_F_DUMP, onDevice()))
		if shown := bytes.Contains(slices.Concat(replies...), nl.Uint32Attr(0x5ec2e7)); shown != admin {
			t.Errorf("admin is %v, and the key is shown: %v", admin, shown)
		}
	}
}

func FuzzAnswer(f *testing.F) {
	for i, c := range errorCases {
		f.Add(slices.Concat(errorCases[i/2].datagram, c.datagram))
	}
	f.Fuzz(func(t *testing.T, datagram []byte) {
		replies, _ := answer(t, newClient(true), datagram)
		for r := range requests(datagram) {
			isReply := func(m syscall.NetlinkMessage) bool { return m.Header.Seq == r.Seq }
			if r.Flags&unix.NLM_F_REQUEST != 0 && r.Type >= unix.NLMSG_MIN_TYPE && !slices.ContainsFunc(replies, isReply) {
				t.Errorf("%x would wait for ever", r.raw)
			}
		}
	})
}
