package daemon

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/ifstate"
	"github.com/gorxe/gorxe/internal/vswitch"
	"github.com/gorxe/gorxe/rxe/link"
)

// The states of a device.
const (
	stateActive  = "active"
	stateDown    = "down"
	stateRemoved = "removed"
)

// Status is the daemon at a glance.
type Status struct {
	Version string    `json:"version"`
	PID     int       `json:"pid"`
	Started time.Time `json:"started"`
	Socket  string    `json:"socket"`
	// Metrics is the address that metrics are served on.
	Metrics string `json:"metrics,omitzero"`
	Pcap    string `json:"pcap,omitzero"`
	Quirks  string `json:"quirks,omitzero"`
	// Responders has the port of each built-in responder.
	Responders  map[string]uint16 `json:"responders"`
	Connections int               `json:"connections"`
	Devices     []DeviceStatus    `json:"devices"`
}

// DeviceStatus is one device at a glance.
type DeviceStatus struct {
	Device string `json:"device"`
	Netdev string `json:"netdev"`
	State  string `json:"state"`
	// Problem says why peers may not reach the device, and the remedy.
	Problem     string       `json:"problem,omitzero"`
	GUID        string       `json:"guid"`
	MAC         string       `json:"mac"`
	MTU         int          `json:"mtu"`
	Addresses   []netip.Addr `json:"addresses"`
	SuperFrames bool         `json:"super_frames"`
	QPs         int          `json:"qps"`
	Faults      int          `json:"faults"`
	// Link is left out unless the daemon has opened a real interface.
	Link link.Kind `json:"link,omitzero"`
	// Unfiltered says where the host's firewall does not apply, as [link.Socket.Unfiltered] does.
	Unfiltered []string `json:"unfiltered,omitzero"`
	// NoGID has the addresses of the interface and its uppers that the device cannot use.
	NoGID []gidtable.Missing `json:"no_gid,omitzero"`
	// Programs are the clients, each with an engine of its own.
	Programs []vswitch.Program `json:"programs,omitzero"`
}

// StatusCall returns the call that describes the daemon and its devices.
func StatusCall() Call[None, None, Status] {
	return listing("status", func(ctx context.Context, env Env) Status {
		d := env.daemon
		status := Status{
			Version: d.cfg.Version, PID: os.Getpid(), Started: d.started, Socket: d.cfg.Socket,
			Metrics: d.metrics, Pcap: d.cfg.Pcap, Responders: map[string]uint16{},
		}
		if q := d.cfg.Device.Quirks; q != 0 {
			status.Quirks = q.String()
		}
		for _, r := range d.cfg.Responders {
			status.Responders[r.Name] = r.Port
		}
		for _, c := range conns(ctx, env.slots) {
			if c.State == attach.StateEstablished {
				status.Connections++
			}
		}
		for _, s := range env.slots {
			status.Devices = append(status.Devices, s.fullStatus(ctx))
		}
		return status
	})
}

// fullStatus is status with what the clients have to say.
func (s *slot) fullStatus(ctx context.Context) DeviceStatus {
	status := s.status()
	if qps, programs := s.qps(ctx, func(int) bool { return false }); len(programs) > 0 {
		status.QPs, status.Programs = len(qps), programs
	}
	return status
}

func (s *slot) status() DeviceStatus {
	st := s.current()
	port, guid := st.Port(), st.GUID()
	status := DeviceStatus{
		Device: s.name, Netdev: s.netdev(), State: stateDown, MAC: port.Interface.MAC.String(), MTU: int(port.MTU),
		GUID:      fmt.Sprintf("%04x:%04x:%04x:%04x", guid>>48, uint16(guid>>32), uint16(guid>>16), uint16(guid)),
		Addresses: []netip.Addr{}, QPs: len(st.QPs()), Faults: len(st.Faults.List()), NoGID: st.MissingGIDs(),
	}
	if socket, ok := link.Find[*link.Socket](st.Faults); ok {
		status.Link, status.SuperFrames, status.Unfiltered = socket.Kind(), socket.SuperFrames(), socket.Unfiltered()
	}
	for _, e := range st.GIDs() {
		if e.State == gidtable.StateValid && !slices.Contains(status.Addresses, e.GID) {
			status.Addresses = append(status.Addresses, e.GID)
		}
	}
	if st.removed {
		status.State = stateRemoved
	} else if port.Active {
		status.State = stateActive
	}
	status.Problem = problem(st, status)
	return status
}

func problem(st stack, status DeviceStatus) string {
	iface, name := st.Port().Interface, status.Netdev
	for _, rule := range st.Faults.List() {
		if rule.InForce || st.removed && removedByRule(st.Faults) {
			return "a fault rule simulates an outage; end it with `gorxe fault clear`"
		}
	}
	cause, remedy := ifstate.Trouble(iface, false)
	routable := slices.ContainsFunc(status.Addresses, func(a netip.Addr) bool { return a.Is4() || !a.IsLinkLocalUnicast() })
	switch {
	case st.removed:
		return name + " was deleted; the device returns when an interface has that name again"
	case cause != "":
		return cause + "; " + remedy
	case len(status.NoGID) > 0 && (!routable || status.NoGID[0].Interface == name):
		return status.NoGID[0].String()
	case !routable:
		return fmt.Sprintf("%s has only link-local addresses; add one with `ip addr add ADDRESS/BITS dev %[1]s`", name)
	}
	return ""
}
