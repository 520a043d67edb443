package link

import (
	"encoding/binary"
	"slices"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/netdev"
)

const (
	ethtoolFeatureSet = 4  // ETH_SS_FEATURES
	ethtoolNameLen    = 32 // ETH_GSTRING_LEN
	maxStackDepth     = 8  // the kernel's limit on nested interfaces
)

// checkOffload turns super-frames off, unless they are forced on, if an interface that
// is new to the link sends through a NIC that would segment them.
func (s *Socket) checkOffload(events []gidtable.Event) {
	v := s.view.Load()
	var added []int
	for _, e := range events {
		if e.Kind == gidtable.LinkChanged && v.find(e.Interface.Index) == nil {
			added = append(added, e.Interface.Index)
		}
	}
	if len(added) == 0 || !s.sys.autoSuper || !s.super.Load() {
		return
	}
	var nic string
	err := s.sys.ns.do(func() error {
		all, err := s.sys.tables.links()
		for _, l := range all {
			if nic == "" && slices.Contains(added, l.Attrs().Index) {
				nic = segmentingNIC(l, all, segmentsUDP, 0)
			}
		}
		return err
	})
	if nic != "" || err != nil {
		s.super.Store(false)
		s.sys.log.Info("super-frames are off because the NIC would segment them itself; "+
			"turn its tx-udp-segmentation off with ethtool, or force them on", "nic", nic, "error", err)
	}
}

// segmentingNIC returns the name of a physical NIC at or below l that would cut
// super-frames apart itself, or "". Whether a NIC then numbers the IPv4 IDs as the
// kernel does, on which every ICRC depends, cannot be asked.
func segmentingNIC(l netlink.Link, all []netlink.Link, offloads func(name string) bool, depth int) string {
	attrs := l.Attrs()
	switch {
	case l.Type() == "veth", l.Type() == "tuntap", attrs.RawFlags&unix.IFF_LOOPBACK != 0, depth > maxStackDepth:
		return ""
	case l.Type() == "device", attrs.NetNsID >= 0: // what lies in another namespace may be physical
		if offloads(attrs.Name) {
			return attrs.Name
		}
		return ""
	}
	for _, lower := range netdev.Index(all).Below(l) {
		if name := segmentingNIC(lower, all, offloads, depth+1); name != "" {
			return name
		}
	}
	return ""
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
