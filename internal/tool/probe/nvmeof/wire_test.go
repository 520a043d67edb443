package nvmeof

import (
	"fmt"
	"testing"

	pt "github.com/gorxe/gorxe/internal/tool/probe/probetest"
	"github.com/gorxe/gorxe/rxe"
)

func TestCapturedMessages(t *testing.T) {
	done, _ := parseCompletion(pt.Captured(t, "nvme-rdma", 16))
	pt.Equal(t, done, completion{id: 0x1000})
	done, _ = parseCompletion(pt.Captured(t, "nvme-rdma", 12))
	pt.Equal(t, capabilities(done.result).configuration(), 0x460001)
	id, discovery, err := parseController(pt.Captured(t, "nvme-rdma", 36, 37, 38, 39))
	pt.Equal(t, fmt.Sprintln(id.Model, id.Serial, id.Version, discovery, err), "Linux 6488650b6b9c6321ff72 NVMe 1.3 false <nil>\n")

	c := newCommand(opFabrics, fabricsConnect, 0, 31, 5000)
	c.setData(rxe.Remote{Addr: 0xffff8ad403ac0c00, RKey: 0x2374c}, 1024)
	c[39] |= 0xf // Linux has its key invalidated
	pt.Equal(t, *c, command(pt.Captured(t, "nvme-rdma", 4)))
}

func TestMetadataInsideBlocks(t *testing.T) {
	ns, err := parseNamespace([]byte{0: 100, 25: 1, 26: 0x11, 132: 8, 134: 9, 4095: 0}, 1)
	pt.Equal(t, err, nil)
	data := ns.withoutMetadata([]byte{512: 0xee, 520: 1, 1039: 0xee})
	pt.Equal(t, string(data), string([]byte{512: 1, 1023: 0}))
}

func TestDefaultHostIsAUUID(t *testing.T) {
	_, ok := parseUUIDNQN(DefaultInitiator(0xfffe000001))
	pt.Equal(t, ok, true)
}

func FuzzReplies(f *testing.F) {
	f.Add(pt.Captured(f, "nvme-rdma", 8))
	f.Add(pt.Captured(f, "nvme-rdma", 36, 37, 38, 39))
	f.Add([]byte{0: 100, 130: 9, 4095: 0})
	f.Fuzz(func(t *testing.T, b []byte) {
		done, _ := parseCompletion(b)
		connectRefusal(done, "", "")
		queueRefusal(b)
		parseController(b)
		parseNamespaceList(b)
		parseLogHeader(b)
		parseLogEntries(b)
		if ns, err := parseNamespace(b, 1); err == nil && ns.FirstBlocks()*ns.stride > maxTransfer {
			t.Errorf("the start of %+v does not fit the window", ns)
		}
	})
}
