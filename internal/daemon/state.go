package daemon

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
)

// States of connection manager IDs.
const (
	stateListen      = "LISTEN"
	stateEstablished = "ESTABLISHED"
)

// The states of a device.
const (
	StateActive  = "active"
	StateDown    = "down"
	StateRemoved = "removed"
)

// query returns a call that reads the daemon's state, once that has caught up
// with the changes made to its interfaces.
func query[Result any](name string, read func(Env) Result) Call[None, None, Result] {
	return Call[None, None, Result]{Name: name, Serve: func(ctx context.Context, env Env, _ None, _ func(None)) (Result, error) {
		env.sync(ctx)
		return read(env), nil
	}}
}

func (env Env) sync(ctx context.Context) {
	for _, s := range env.slots {
		_ = s.current().dev.Sync(ctx) // A removed device has nothing to catch up with.
	}
}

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
}

// StatusCall returns the call that describes the daemon and its devices.
func StatusCall() Call[None, None, Status] {
	return query("status", func(env Env) Status {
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
		for _, id := range d.manager.IDs() {
			if id.State == stateEstablished {
				status.Connections++
			}
		}
		for _, s := range env.slots {
			status.Devices = append(status.Devices, s.status())
		}
		return status
	})
}

func (s *slot) status() DeviceStatus {
	st := s.current()
	port, guid := st.dev.Port(), st.dev.GUID()
	status := DeviceStatus{
		Device: s.name, Netdev: s.netdev(), State: StateDown, MAC: port.Interface.MAC.String(), MTU: int(port.MTU),
		GUID:      fmt.Sprintf("%04x:%04x:%04x:%04x", guid>>48, uint16(guid>>32), uint16(guid>>16), uint16(guid)),
		Addresses: []netip.Addr{}, QPs: len(st.dev.QPs()), Faults: len(st.faults.List()),
	}
	if socket, ok := link.Find[*link.Socket](st.faults); ok {
		status.SuperFrames = socket.SuperFrames()
	}
	for _, e := range st.dev.GIDs() {
		if e.State == gidtable.StateValid && !slices.Contains(status.Addresses, e.GID) {
			status.Addresses = append(status.Addresses, e.GID)
		}
	}
	if st.removed {
		status.State = StateRemoved
	} else if port.Active {
		status.State = StateActive
	}
	status.Problem = problem(st, status)
	return status
}

func problem(st stack, status DeviceStatus) string {
	iface, name := st.dev.Port().Interface, status.Netdev
	for _, rule := range st.faults.List() {
		if rule.InForce || st.removed && removedByRule(st.faults) {
			return "a fault rule simulates an outage; end it with `gorxe fault clear`"
		}
	}
	switch {
	case st.removed:
		return name + " was deleted; the device returns when an interface has that name again"
	case !iface.Up:
		return fmt.Sprintf("%s is down; bring it up with `ip link set %[1]s up`", name)
	case !iface.Carrier:
		return name + " has no carrier; check the cable and the other end"
	case !slices.ContainsFunc(status.Addresses, func(a netip.Addr) bool { return a.Is4() || !a.IsLinkLocalUnicast() }):
		return fmt.Sprintf("%s has only link-local addresses; add one with `ip addr add ADDRESS/BITS dev %[1]s`", name)
	}
	return ""
}

// GID is an occupied slot of a device's GID table.
type GID struct {
	Device string `json:"device"`
	Index  int    `json:"index"`
	// GID is in IPv6 notation, as in ::ffff:192.0.2.1.
	GID    netip.Addr `json:"gid"`
	State  string     `json:"state"`
	Netdev string     `json:"netdev"`
	Refs   int        `json:"refs"`
}

// GIDsCall returns the call that lists the GID tables.
func GIDsCall() Call[None, None, []GID] {
	return query("gids", func(env Env) []GID {
		gids := []GID{}
		for _, s := range env.slots {
			for _, e := range s.current().dev.GIDs() {
				gids = append(gids, GID{s.name, e.Index, netip.AddrFrom16(e.GID.As16()), e.State.String(), e.Interface.Name, e.Refs})
			}
		}
		return gids
	})
}

// QP describes a queue pair.
type QP struct {
	Device string `json:"device"`
	QPN    uint32 `json:"qpn"`
	Type   string `json:"type"`
	State  string `json:"state"`
	// The path of a connected QP.
	Local   netip.Addr `json:"local,omitzero"`
	Remote  netip.Addr `json:"remote,omitzero"`
	DestQPN uint32     `json:"dest_qpn,omitzero"`
	MTU     int        `json:"mtu,omitzero"`
	// The next sequence numbers to send and to expect.
	SendPSN uint32 `json:"sq_psn"`
	RecvPSN uint32 `json:"rq_psn"`
	// The requests that have not completed.
	Sends       int    `json:"sends"`
	Recvs       int    `json:"recvs"`
	Retransmits uint64 `json:"retransmits"`
	Error       string `json:"error,omitzero"`
}

// QPsCall returns the call that lists the queue pairs.
func QPsCall() Call[None, None, []QP] {
	return query("qps", func(env Env) []QP {
		qps := []QP{}
		for _, s := range env.slots {
			for _, qp := range s.current().dev.QPs() {
				if info, err := qp.Query(); err == nil {
					q := describeQP(s.name, qp, info)
					if !isOwner(env.Client) {
						q.Error = hideKeys(q.Error)
					}
					qps = append(qps, q)
				}
			}
		}
		return qps
	})
}

func describeQP(device string, qp *rxe.QP, info rxe.QPInfo) QP {
	q := QP{
		Device: device, QPN: qp.Num(), Type: qp.Config().Type.String(), State: info.State.String(),
		SendPSN: uint32(info.SQPSN), RecvPSN: uint32(info.RQPSN),
		Sends: info.Sends, Recvs: info.Recvs, Retransmits: info.Retransmits,
	}
	if info.AH.Dest.IsValid() {
		q.Local, q.Remote, q.DestQPN, q.MTU = info.LocalGID, info.AH.Dest, info.DestQP, int(info.PathMTU)
	}
	if info.Err != nil {
		q.Error = info.Err.Error()
	}
	return q
}

// Conn describes a connection, or an attempt at one, or a listener.
type Conn struct {
	// Device is empty for a listener on every device.
	Device  string         `json:"device"`
	State   string         `json:"state"`
	Local   netip.AddrPort `json:"local"`
	Remote  netip.AddrPort `json:"remote,omitzero"`
	Passive bool           `json:"passive"`
	// BuiltIn marks a listener that gives way to a program.
	BuiltIn   bool      `json:"built_in,omitzero"`
	QPN       uint32    `json:"qpn,omitzero"`
	RemoteQPN uint32    `json:"remote_qpn,omitzero"`
	Created   time.Time `json:"created"`
}

// ConnsArgs says what to list.
type ConnsArgs struct {
	// Listeners are left out unless this is set.
	Listeners bool `json:"listeners"`
}

// ConnsCall returns the call that lists the connection manager's IDs.
func ConnsCall() Call[ConnsArgs, None, []Conn] {
	return Call[ConnsArgs, None, []Conn]{Name: "conns", Serve: func(_ context.Context, env Env, args ConnsArgs, _ func(None)) ([]Conn, error) {
		conns := []Conn{}
		for _, id := range env.Manager.IDs() {
			listens := id.State == stateListen
			if listens && !args.Listeners || !env.covers(id.Device) {
				continue
			}
			conns = append(conns, Conn{
				Device: id.Device, State: id.State, Local: id.Local, Remote: id.Remote, Passive: id.Passive,
				BuiltIn: listens && id.Fallback, QPN: id.QPN, RemoteQPN: id.RemoteQPN, Created: id.Created,
			})
		}
		return conns, nil
	}}
}

// covers reports whether the call is about the named device. What belongs to
// no device concerns every call.
func (env Env) covers(device string) bool {
	return device == "" || env.Device == nil || env.Device.Name() == device
}

// Stats is what the daemon has counted.
type Stats struct {
	Devices []DeviceStats `json:"devices"`
	CM      cm.Counters   `json:"cm"`
}

// DeviceStats is what a device has counted since its interface was opened.
type DeviceStats struct {
	Device string `json:"device"`
	Netdev string `json:"netdev"`
	rxe.Counters
}

// StatsCall returns the call that reads the counters.
func StatsCall() Call[None, None, Stats] {
	return query("stats", func(env Env) Stats { return env.daemon.stats(env.slots) })
}

func (d *Daemon) stats(slots []*slot) Stats {
	stats := Stats{CM: d.manager.Counters()}
	for _, s := range slots {
		stats.Devices = append(stats.Devices, DeviceStats{s.name, s.netdev(), s.current().dev.Counters()})
	}
	return stats
}
