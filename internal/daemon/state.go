package daemon

import (
	"context"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxe"
)

// States of connection manager IDs.
const (
	stateListen      = "LISTEN"
	stateEstablished = "ESTABLISHED"
	// stateFailed is an ID that counts as established, but whose QP does not work.
	stateFailed = "FAILED"
)

func connState(id cm.IDInfo) string {
	if id.State == stateEstablished && id.Err != nil {
		return stateFailed
	}
	return id.State
}

// explain returns the cause of a failure, as far as the client may see it.
func (env Env) explain(cause error) string {
	switch {
	case cause == nil:
		return ""
	case isOwner(env.Client):
		return cause.Error()
	}
	return hideKeys(cause.Error())
}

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
	Local     netip.Addr `json:"local,omitzero"`
	Remote    netip.Addr `json:"remote,omitzero"`
	RemoteQPN uint32     `json:"remote_qpn,omitzero"`
	PathMTU   int        `json:"path_mtu,omitzero"`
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
					q.Error = env.explain(info.Err)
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
		q.Local, q.Remote, q.RemoteQPN, q.PathMTU = info.LocalGID, info.AH.Dest, info.DestQP, int(info.PathMTU)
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
	// Error says why the QP does not work.
	Error string `json:"error,omitzero"`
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
				Device: id.Device, State: connState(id), Local: id.Local, Remote: id.Remote, Passive: id.Passive,
				BuiltIn: listens && id.Fallback, QPN: id.QPN, RemoteQPN: id.RemoteQPN, Created: id.Created,
				Error: env.explain(id.Err),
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
