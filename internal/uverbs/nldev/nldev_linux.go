package nldev

import (
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// Node is a character device.
type Node struct {
	Name   string
	Number uint64
}

// Device is a device with what its programs see of it.
type Device struct {
	uverbs.Device
	Node Node
	// Netdev is Interface, or what stands for it where the programs cannot see that.
	Netdev      string
	NetdevIndex int
}

// Client is a socket, and what it is shown.
type Client struct {
	Port    uint32
	Devices []Device
	CM      Node
	// Admin reports whether the sender has CAP_NET_ADMIN.
	Admin func() bool
	// Refused is called for a request to change something.
	Refused func()
}

// Answer returns the datagrams that answer one from the client.
func (c *Client) Answer(datagram []byte) (replies [][]byte) {
	for r := range requests(datagram) {
		var bodies []attributes
		var errno syscall.Errno
		isCommand := r.Flags&unix.NLM_F_REQUEST != 0 && r.Type >= unix.NLMSG_MIN_TYPE
		run := c.handler(r)
		if isCommand && run == nil {
			errno = c.refuse(r)
		} else if isCommand {
			bodies, errno = run(r)
		}
		if isCommand && run != nil && r.isDump() {
			for _, body := range bodies {
				replies = append(replies, r.reply(c.Port, r.Type, unix.NLM_F_MULTI, body))
			}
			replies = append(replies, r.reply(c.Port, unix.NLMSG_DONE, unix.NLM_F_MULTI, status(errno)))
			continue
		}
		for _, body := range bodies {
			replies = append(replies, r.reply(c.Port, r.Type, 0, body))
		}
		if errno != 0 || r.Flags&unix.NLM_F_ACK != 0 {
			replies = append(replies, r.acknowledge(c.Port, errno))
		}
	}
	return replies
}

// handler returns the bodies of the messages that answer a request.
type handler func(*request) ([]attributes, syscall.Errno)

// handler returns nil if there is no such command, or none that dumps.
func (c *Client) handler(r *request) handler {
	command := r.Type - firstType
	if i := slices.IndexFunc(kinds[:], func(k kind) bool { return k.command == command }); i >= 0 {
		return func(r *request) ([]attributes, syscall.Errno) {
			return c.resources(r, uverbs.ResourceKind(i), c.describe)
		}
	}
	switch {
	case r.attributes == nil:
		return nil
	case command == cmdDevice:
		return c.eachDevice(describeDevice)
	case command == cmdSummary:
		return c.eachDevice(summarize)
	case command == cmdPort:
		return c.port
	case command == cmdStatistics:
		return c.statistics
	case r.isDump():
		return nil
	case command == cmdSystem:
		return system
	case command == cmdNode:
		return c.node
	case command == cmdCounterStatus:
		return c.counterStatus
	}
	return nil
}

func (c *Client) refuse(r *request) syscall.Errno {
	if !slices.Contains(privileged, r.Type-firstType) {
		return unix.EINVAL
	}
	c.Refused()
	if c.Admin() {
		return unix.EOPNOTSUPP
	}
	return unix.EPERM
}

// onlyPort is the number of a device's port.
const onlyPort = 1

// device returns the device that r names, or nil if there is none or r names a port that it lacks.
func (c *Client) device(r *request) *Device {
	index, named := r.number(attrDevice)
	i := slices.IndexFunc(c.Devices, func(d Device) bool { return d.Index == index })
	if port, _ := r.number(attrPort); !named || i < 0 || r.has(attrPort) && port != onlyPort {
		return nil
	}
	return &c.Devices[i]
}

// handle starts every message about a device.
func (d *Device) handle() attributes {
	return attributes(nil).u32(attrDevice, d.Index).text(attrDeviceName, d.Name)
}

func (d *Device) portHandle() attributes { return d.handle().u32(attrPort, onlyPort) }

// eachDevice handles a command that is about one device, or in a dump about all.
func (c *Client) eachDevice(describe func(*Device) attributes) handler {
	return func(r *request) (bodies []attributes, _ syscall.Errno) {
		if r.isDump() {
			for i := range c.Devices {
				bodies = append(bodies, describe(&c.Devices[i]))
			}
			return bodies, 0
		}
		if d := c.device(r); d != nil {
			return []attributes{describe(d)}, 0
		}
		return nil, unix.EINVAL
	}
}

func describeDevice(d *Device) attributes {
	const channelAdapter = 1
	return d.portHandle().u64(attrCaps, uverbs.DeviceCaps).u64(attrNodeGUID, d.GUID).u64(attrImageGUID, d.GUID).
		u8(attrNodeType, channelAdapter).u8(attrModeration, 0).text(attrProtocol, "roce")
}

func (c *Client) port(r *request) ([]attributes, syscall.Errno) {
	d := c.device(r)
	if d == nil || !r.isDump() && !r.has(attrPort) {
		return nil, unix.EINVAL
	}
	const down, active = 1, 4
	state := uint8(down)
	if d.Active {
		state = active
	}
	return []attributes{d.portHandle().u8(attrPortState, state).u8(attrPhysicalState, uint8(d.Physical)).
		u32(attrInterfaceIndex, uint32(d.NetdevIndex)).text(attrInterfaceName, d.Netdev)}, 0
}

// system reports copy-on-fork, as regions follow the addresses of the process that
// registered them. ibv_fork_init then takes no pages from a child.
func system(*request) ([]attributes, syscall.Errno) {
	return []attributes{attributes(nil).u8(attrSharedNetns, 1).u8(attrPrivilegedQKey, 0).u8(attrCopyOnFork, 1)}, 0
}

func (c *Client) node(r *request) ([]attributes, syscall.Errno) {
	const rxeDriver = 14
	d, kind := c.device(r), unix.ByteSliceToString(r.attributes[attrNodeKind])
	switch {
	case !r.has(attrNodeKind) || d == nil && (r.has(attrDevice) || r.has(attrPort)):
		return nil, unix.EINVAL
	case kind == "uverbs" && d != nil:
		return []attributes{d.Node.describe(abi.ProviderVersion).u32(attrDriver, rxeDriver)}, 0
	case kind == "rdma_cm" && d == nil:
		return []attributes{c.CM.describe(abi.CMVersion)}, 0
	}
	return nil, unix.EOPNOTSUPP
}

func (n Node) describe(version uint64) attributes {
	return attributes(nil).u64(attrNodeNumber, n.Number).u64(attrNodeABI, version).text(attrNodeName, n.Name)
}

// statistics shows a port's counters. No counter set can be bound to a QP, and MRs have no counters.
func (c *Client) statistics(r *request) ([]attributes, syscall.Errno) {
	d := c.device(r)
	switch of, _ := r.number(attrStatResource); {
	case of == attrMRs:
		return c.resources(r, uverbs.MRResource, func(res *uverbs.Resource, _ []uverbs.Resource) attributes {
			return attributes(nil).u32(attrMR, res.Number)
		})
	case d == nil:
	case of == attrQPs && r.isDump():
		return nil, 0
	case of == attrQPs && r.has(attrCounterSet):
		return nil, unix.ENOENT
	case r.isDump() || !r.has(attrPort):
	case of == attrQPs && r.has(attrStatMode):
		return []attributes{d.portHandle().u32(attrStatMode, 0)}, 0
	case !r.has(attrStatResource):
		return d.counters(func(a attributes, _ int, value uint64) attributes { return a.u64(attrCounterValue, value) }), 0
	}
	return nil, unix.EINVAL
}

func (c *Client) counterStatus(r *request) ([]attributes, syscall.Errno) {
	d := c.device(r)
	if d == nil || !r.has(attrPort) {
		return nil, unix.EINVAL
	}
	return d.counters(func(a attributes, i int, _ uint64) attributes { return a.u32(attrCounterIndex, uint32(i)) }), 0
}

// counters lists the driver's counters by name, each with what more adds.
func (d *Device) counters(more func(a attributes, index int, value uint64) attributes) []attributes {
	var table attributes
	for i, c := range d.Live.Counters() {
		if c.Group == uverbs.DriverCounters {
			table = table.bytes(attrCounter, more(attributes(nil).text(attrCounterName, c.Name), i, c.Value))
		}
	}
	return []attributes{d.portHandle().bytes(attrCounters, table)}
}
