package uverbs

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"net/netip"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	portNumber = 1
	// maxEntries is the capacity of the largest ring that the engine can match.
	maxEntries = rxe.MaxDepth - 1
	// compVectors is only a number here. Programs spread their CQs over that many.
	compVectors = 64
	// neighbourTimeout is the kernel's wait for a next hop's MAC.
	neighbourTimeout = time.Second
)

// What the verbs, sysfs and netlink all report.
const (
	DeviceCaps = abi.CapBadPKeyCounter | abi.CapBadQKeyCounter | abi.CapCurQPStateMod | abi.CapPortActive |
		abi.CapSysImageGUID | abi.CapRNRNAK | abi.CapSRQResize | abi.CapMemWindow | abi.CapMemExtensions | abi.CapMemWindow2B |
		abi.CapFlushGlobal | abi.CapFlushPersistent | abi.CapAtomicWrite
	PortCaps = hasCM | ipBasedGIDs
	PortRate = "25 Gb/sec (1X EDR)"

	hasCM, ipBasedGIDs = 1 << 16, 1 << 26
	width1x, speedEDR  = 1, 32
)

func (c *verbsContext) getContext(command) (Reply, error) {
	c.state, c.creator = contextReady, c.caller
	return Reply{Data: abi.Encode(abi.GetContextReply{CompVectors: compVectors}), TrapDoorbells: c.strict}, nil
}

func guidBytes(dev *rxe.Device) (b [8]byte) {
	binary.BigEndian.PutUint64(b[:], dev.GUID())
	return b
}

func (c *verbsContext) queryDevice(cmd command) (Reply, error) {
	const (
		softRoCE  = 0xffffff // the vendor number of the kernel's rxe
		atomicHCA = 1
		ackDelay  = 15
	)
	attr := abi.DeviceAttr{
		NodeGUID: guidBytes(c.dev), SysImageGUID: guidBytes(c.dev), Vendor: softRoCE, Caps: DeviceCaps & math.MaxUint32,
		MaxMRSize: math.MaxInt64, PageSizes: 0xfffff000, AtomicCap: atomicHCA,
		MaxQP: rxe.MaxObjects, MaxCQ: rxe.MaxObjects, MaxMR: rxe.MaxObjects, MaxPD: rxe.MaxObjects,
		MaxMW: rxe.MaxObjects, MaxAH: rxe.MaxObjects, MaxSRQ: rxe.MaxObjects,
		MaxQPWR: maxEntries, MaxCQE: maxEntries, MaxSRQWR: maxEntries,
		MaxSGE: rxe.MaxSGE, MaxSGERd: rxe.MaxSGE, MaxSRQSGE: rxe.MaxSGE,
		MaxQPRdAtom: rxe.MaxRdAtomic, MaxQPInitRdAtom: rxe.MaxRdAtomic, MaxResRdAtom: rxe.MaxRdAtomic * rxe.MaxObjects,
		MaxGroups: rxe.MaxMulticastGroups, MaxGroupQPs: rxe.MaxMulticastQPs,
		MaxAllGroupQPs: rxe.MaxMulticastGroups * rxe.MaxMulticastQPs,
		MaxPKeys:       1, AckDelay: ackDelay, Ports: 1,
	}
	if !cmd.Extended {
		return Reply{Data: abi.Encode(attr)}, nil
	}
	ex := abi.DeviceAttrEx{
		DeviceAttr: attr, OnDemand: onDemandCaps, CapsEx: DeviceCaps,
	}
	ex.Length = uint32(min(binary.Size(ex), cmd.Out[0].Size))
	return Reply{Data: abi.Encode(ex)[:ex.Length]}, nil
}

func checkPort(number uint8) error {
	if number != portNumber {
		return failf(syscall.EINVAL, "the device's only port is %d, not %d", portNumber, number)
	}
	return nil
}

func (c *verbsContext) queryPort(_ command, r abi.QueryPortRequest) (Reply, error) {
	if err := checkPort(r.Port); err != nil {
		return Reply{}, err
	}
	const (
		down, active = 1, 4
		ethernet     = 2
		needsGRH     = 1
	)
	state, counters := c.dev.Port(), c.dev.Counters()
	attr := abi.PortAttr{
		Caps: PortCaps, MaxMessage: uint32(rxe.MaxMessage), GIDs: uint32(len(c.port.shown.Load().GIDs)), PKeys: 1,
		BadPKeys: uint32(counters.Dropped("bad_pkey")), BadQKeys: uint32(counters.Dropped("bad_qkey")),
		State: down, PhysState: uint8(state.Physical), MaxMTU: roce.MTU(roce.MaxPayload).Code(), ActiveMTU: state.MTU.Code(),
		MaxVL: 1, Width: width1x, Speed: speedEDR, LinkLayer: ethernet, Flags: needsGRH,
	}
	if state.Active {
		attr.State = active
	}
	return Reply{Data: abi.Encode(attr)}, nil
}

func (c *verbsContext) allocPD(command) (Reply, error) {
	pd, err := c.dev.AllocPD()
	if err != nil {
		return Reply{}, err
	}
	o := c.add(pd, nil, 0)
	return Reply{Data: abi.Encode(o.handle)}, nil
}

func decodeAH(a abi.AHAttr) (rxe.AHAttr, error) {
	if a.IsGlobal == 0 {
		return rxe.AHAttr{}, failf(syscall.EINVAL, "RoCE addresses a peer by its GID: set is_global and the GRH, "+
			"or give the program a GID index, often by -g 1 or -x 1")
	}
	const flowLabelBits = 1<<20 - 1
	return rxe.AHAttr{
		Dest: netip.AddrFrom16(a.DGID).Unmap(), GIDIndex: int(a.SGIDIndex),
		TrafficClass: a.TrafficClass, FlowLabel: a.FlowLabel & flowLabelBits, HopLimit: a.HopLimit,
	}, checkPort(a.Port)
}

// resolving runs f, which may wait for the next hop of a path, without the context's lock.
func (c *verbsContext) resolving(path rxe.AHAttr, f func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(c.s.ctx, neighbourTimeout)
	defer cancel()
	c.mu.Unlock()
	defer c.mu.Lock()
	err := f(ctx)
	if errors.Is(err, link.ErrNoRoute) && path.Dest.Is4() { // Linux asks for such a peer on the source's link, in vain
		return failf(syscall.ETIMEDOUT, "%v", err)
	}
	return err
}

func (c *verbsContext) createAH(_ command, r abi.CreateAHRequest) (Reply, error) {
	pd, _, err := find[*rxe.PD](c, r.PD)
	if err != nil {
		return Reply{}, err
	}
	attr, err := decodeAH(r.Attr)
	if err != nil {
		return Reply{}, err
	}
	var ah *rxe.AH
	if err := c.resolving(attr, func(ctx context.Context) (err error) {
		ah, err = pd.CreateAH(ctx, attr)
		return err
	}); err != nil {
		return Reply{}, err
	}
	if c.state == contextClosed { // while the lock was free
		_ = ah.Close()
		private.Of(c.dev).Abandon(pd) // the handle may have kept close from freeing it
		return Reply{}, failf(syscall.EBADF, "the device file was closed")
	}
	o := c.add(ah, nil, 0)
	// The handle is also the number that work requests carry. That is never 0,
	// with which the provider would put a whole address vector in each of them.
	return Reply{Data: abi.Encode([]uint32{o.handle, o.handle, 0})}, nil
}
