package link

import (
	"encoding/binary"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netdev"
	"github.com/gorxe/gorxe/roce"
)

const (
	ethtoolFeatureSet = 4  // ETH_SS_FEATURES
	ethtoolNameLen    = 32 // ETH_GSTRING_LEN
	maxStackDepth     = 8  // the kernel's limit on nested interfaces
)

// cutter is what cuts the super-frames that leave by an interface. Of several, the greatest counts.
type cutter int32

const (
	byKernel cutter = iota
	byFarEnd        // of a veth or tap, which may also pass them on whole
	byNIC           // whose IPv4 IDs, on which every ICRC depends, may differ from the kernel's
)

// offloadAge is how long a look at the interfaces' offloads counts. Changing them raises no event.
const offloadAge = time.Second

// offloads knows whether UC and UD packets may share frames. Nothing would tell of a loss
// of those, so they do only where they reach the wire as the kernel cuts them.
type offloads struct {
	safe atomic.Bool
	// fresh says that safe is recent, or is being brought up to date. Only sending asks
	// for that, so an idle link does nothing.
	fresh atomic.Bool

	mu     sync.Mutex
	timer  *time.Timer
	closed bool
}

// packs reports whether p may leave in a super-frame now.
func (s *Socket) packs(p *Packet) bool {
	if !s.super.Load() || !packable(p) {
		return false
	}
	if !s.sys.autoSuper || serviceOf(p) == roce.ServiceRC {
		return true
	}
	o := &s.sys.offloads
	if !o.fresh.Load() && !o.fresh.Swap(true) {
		go s.checkOffloads()
	}
	return o.safe.Load()
}

func (s *Socket) checkOffloads() {
	o := &s.sys.offloads
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed {
		return
	}
	o.safe.Store(s.cutter() == byKernel)
	o.timer = time.AfterFunc(offloadAge, func() {
		o.safe.Store(false)
		o.fresh.Store(false)
	})
}

func (o *offloads) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed = true; o.timer != nil {
		o.timer.Stop()
	}
}

// NICSegments implements [Offloader].
func (s *Socket) NICSegments() bool { return s.super.Load() && s.cutter() == byNIC }

// cutter looks at all the link's interfaces. What it cannot find out counts as a NIC.
func (s *Socket) cutter() (worst cutter) {
	v := s.view.Load()
	err := s.sys.ns.do(func() error {
		all, err := s.sys.tables.links()
		index := netdev.Index(all)
		for _, l := range all {
			if v.find(l.Attrs().Index) != nil {
				worst = max(worst, cutterOf(l, index, segmentsUDP, 0))
			}
		}
		return err
	})
	if err != nil {
		return byNIC
	}
	return worst
}

func cutterOf(l netlink.Link, all netdev.Links, offloads func(name string) bool, depth int) (worst cutter) {
	switch attrs := l.Attrs(); {
	case !offloads(attrs.Name):
		return byKernel
	case l.Type() == "veth", l.Type() == "tuntap", depth > maxStackDepth:
		return byFarEnd
	case l.Type() == "device", attrs.NetNsID >= 0: // what lies in another namespace may be physical
		return byNIC
	}
	below := all.Below(l)
	if len(below) == 0 {
		return byFarEnd
	}
	for _, lower := range below {
		worst = max(worst, cutterOf(lower, all, offloads, depth+1))
	}
	return worst
}

// segmentsUDP reports whether an interface has tx-udp-segmentation on, or will not say.
func segmentsUDP(name string) bool {
	on := true
	_ = withSocket(unix.AF_INET, unix.SOCK_DGRAM, func(fd int) error { // an error leaves the cautious answer
		active, err := featureActive(fd, name, "tx-udp-segmentation")
		on = active || err != nil
		return nil
	})
	return on
}

// featureActive looks a feature up by name, since the bits differ between kernels.
func featureActive(fd int, iface, feature string) (bool, error) {
	order := binary.NativeEndian
	// struct ethtool_sset_info: command, padding, 64-bit mask of sets, their sizes.
	info := order.AppendUint64(order.AppendUint32(order.AppendUint32(nil, unix.ETHTOOL_GSSET_INFO), 0), 1<<ethtoolFeatureSet)
	sizes, err := ethtool(fd, iface, info, 4)
	if err != nil {
		return false, err
	}
	count := order.Uint32(sizes)

	// struct ethtool_gstrings: command, set, count, names.
	query := order.AppendUint32(order.AppendUint32(order.AppendUint32(nil, unix.ETHTOOL_GSTRINGS), ethtoolFeatureSet), count)
	names, err := ethtool(fd, iface, query, int(count)*ethtoolNameLen)
	if err != nil {
		return false, err
	}

	// struct ethtool_gfeatures: command, count, and four words for every 32 features, the third "active".
	blocks := (count + 31) / 32
	state, err := ethtool(fd, iface, order.AppendUint32(order.AppendUint32(nil, unix.ETHTOOL_GFEATURES), blocks), int(blocks)*16)
	if err != nil {
		return false, err
	}
	for i := range count {
		if unix.ByteSliceToString(names[i*ethtoolNameLen:][:ethtoolNameLen]) == feature {
			return order.Uint32(state[i/32*16+8:])>>(i%32)&1 != 0, nil
		}
	}
	return false, nil
}

// ethtool makes a request and returns the size bytes that the kernel put after it.
func ethtool(fd int, iface string, request []byte, size int) ([]byte, error) {
	buffer := slices.Concat(request, make([]byte, size))
	ifreq := struct {
		name [unix.IFNAMSIZ]byte
		data *byte
		_    [16]byte
	}{data: &buffer[0]}
	copy(ifreq.name[:unix.IFNAMSIZ-1], iface)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&ifreq))); errno != 0 {
		return nil, errno
	}
	return buffer[len(request):], nil
}
