//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/netip"
	"time"

	"github.com/mdlayher/packet"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/tool/ping"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/test/testbed"
)

const (
	floodRequests = 100_000
	floodBurst    = 500 // few enough that no socket drops any
	floodLimitMB  = 256
)

// flood sends B's daemon connection requests that never finish. It fails if the
// daemon grows past the limit, or if a real client fails during or after them.
func flood(gorxe string) error {
	t, err := testbed.New(gorxe, 0)
	if err != nil {
		return err
	}
	defer t.Close()
	if err := t.StartDaemons("--log-level", "error"); err != nil {
		return err
	}
	client := func() error { return t.Do(t.A, "ping", "-c", "1", t.B.IPv4.Addr().String()) }

	ctx, stop := context.WithCancel(context.Background())
	served, clientErr := 0, make(chan error)
	go func() {
		var err error
		for ; err == nil && ctx.Err() == nil; served++ {
			err = client()
		}
		clientErr <- err
	}()
	begun := time.Now()
	counters, err := sendRequests(t)
	stop()
	if err := errors.Join(err, <-clientErr, client()); err != nil {
		return err
	}

	peakKiB, err := testbed.MemoryKiB(t.Daemons[1].Process.Pid, "VmHWM")
	if err != nil {
		return err
	}
	peak := int(peakKiB * 1024 / 1e6)
	log.Printf("flood: %d requests in %v, %d clients served meanwhile, the daemon's peak %d MB, %+v",
		floodRequests, time.Since(begun).Round(time.Second), served, peak, counters)
	switch {
	case counters.Evicted == 0:
		return errors.New("the requests never filled the daemon")
	case peak > floodLimitMB:
		return fmt.Errorf("the daemon took %d MB, where the limit is %d", peak, floodLimitMB)
	}
	return nil
}

// sendRequests sends the flood from a host that is not there, as fast as the daemon reads it.
func sendRequests(t *testbed.Testbed) (counters cm.Counters, err error) {
	wire, err := openWire(t.A)
	if err != nil {
		return counters, err
	}
	defer wire.Close()
	header := roce.Header{
		Src: t.B.IPv4.Addr().Next(), SrcMAC: roce.MAC{2, 0, 0, 0, 0, 0xff},
		Dst: t.B.IPv4.Addr(), DstMAC: t.B.MAC,
		HopLimit: 64, IPFlags: roce.DontFragment, SrcPort: 0xc000,
	}
	for sent := uint64(0); sent < floodRequests; {
		before := counters.Received + counters.Shed
		for range floodBurst {
			sent++
			if _, err := wire.WriteTo(requestFrame(&header, uint32(sent)), &packet.Addr{HardwareAddr: t.B.MAC[:]}); err != nil {
				return counters, err
			}
		}
		err := testbed.Retry(func() error {
			stats, err := ask[daemon.Stats](t, t.B, "stats")
			if counters = stats.CM; err == nil && counters.Received+counters.Shed < before+floodBurst {
				err = fmt.Errorf("the daemon has not read %d requests: %+v", sent, counters)
			}
			return err
		})
		if err != nil {
			return counters, err
		}
	}
	return counters, nil
}

// openWire returns a socket that only sends, beside the host's daemon.
func openWire(h *netns.Host) (wire *packet.Conn, err error) {
	err = h.Do(func() error {
		iface, err := net.InterfaceByName(h.Link)
		if err == nil {
			wire, err = packet.Listen(iface, packet.Raw, 0, nil)
		}
		return err
	})
	return wire, err
}

// requestFrame returns the nth request for the ping service.
func requestFrame(h *roce.Header, n uint32) []byte {
	req := &mad.REQ{
		LocalID: n, QPN: n + 1, GUID: 0xf100d, ServiceID: mad.NewServiceID(mad.PortSpaceTCP, ping.DefaultPort),
		ResponderResources: 1, InitiatorDepth: 1, RetryCount: 7, RNRRetryCount: 7, PKey: roce.DefaultPKey, PathMTU: 1024,
		RemoteResponseTimeout: 20, LocalResponseTimeout: 20, MaxCMRetries: 15,
		Primary: mad.Path{
			LocalLID: mad.PermissiveLID, RemoteLID: mad.PermissiveLID, LocalGID: h.Src, RemoteGID: h.Dst,
			HopLimit: h.HopLimit, ACKTimeout: 17,
		},
	}
	mad.IPHeader{Src: netip.AddrPortFrom(h.Src, uint16(n)), Dst: h.Dst}.Append(req.PrivateData[:0])
	p := roce.Packet{
		Opcode: roce.SendOnly.In(roce.ServiceUD), PKey: roce.DefaultPKey,
		DestQP: roce.GSIQPN, SrcQP: roce.GSIQPN, QKey: roce.GSIQKey,
		Payload: mad.MAD{TID: uint64(n), Message: req}.Append(nil),
	}
	transport := p.Append(nil, h)
	return append(h.AppendFrame(nil, len(transport)), transport...)
}
