package daemon

import (
	"context"
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/drop"
	"github.com/gorxe/gorxe/internal/vswitch"
	"github.com/gorxe/gorxe/rxe"
)

// QP describes a queue pair.
type QP = attach.QP

// Conn describes a connection, or an attempt at one, or a listener.
type Conn = attach.Conn

// query returns a call that reads the daemon's state, once that has caught up
// with the changes made to its interfaces.
func query[Result any](name string, read func(context.Context, Env) Result) Call[None, None, Result] {
	return Call[None, None, Result]{Name: name, Serve: func(ctx context.Context, env Env, _ None, _ func(None)) (Result, error) {
		env.sync(ctx)
		return read(ctx, env), nil
	}}
}

// listing is query for a call that collects the programs' QPs or connections.
func listing[Result any](name string, read func(context.Context, Env) Result) Call[None, None, Result] {
	c := query(name, read)
	c.lists = true
	return c
}

func (env Env) sync(ctx context.Context) {
	for _, s := range env.slots {
		_ = s.current().Sync(ctx) // A removed device has nothing to catch up with.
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
	return query("gids", func(_ context.Context, env Env) []GID {
		gids := []GID{}
		for _, s := range env.slots {
			for _, e := range s.current().GIDs() {
				gids = append(gids, GID{s.name, e.Index, netip.AddrFrom16(e.GID.As16()), e.State.String(), e.Interface.Name, e.Refs})
			}
		}
		return gids
	})
}

// QPsCall returns the call that lists the queue pairs.
func QPsCall() Call[None, None, []QP] {
	return listing("qps", func(ctx context.Context, env Env) []QP {
		all := []QP{}
		for _, s := range env.slots {
			qps, programs := s.qps(ctx, func(uid int) bool { return env.Client.IsOwner() || uid == env.Client.UID })
			for _, q := range qps {
				q.Error = env.redact(q.Error)
				all = append(all, q)
			}
			for _, p := range programs {
				if p.Silent {
					all = append(all, QP{Device: s.name, State: StateSilent, Owner: p.Owner})
				}
			}
		}
		return all
	})
}

// ConnsArgs says what to list.
type ConnsArgs struct {
	// Listeners are left out unless this is set.
	Listeners bool `json:"listeners"`
}

// ConnsCall returns the call that lists the connection manager's IDs.
func ConnsCall() Call[ConnsArgs, None, []Conn] {
	return Call[ConnsArgs, None, []Conn]{Name: "conns", lists: true, Serve: func(ctx context.Context, env Env, args ConnsArgs, _ func(None)) ([]Conn, error) {
		all := slices.DeleteFunc(conns(ctx, env.slots), func(c Conn) bool { return c.State == attach.StateListen && !args.Listeners })
		for i := range all {
			all[i].Error = env.redact(all[i].Error)
		}
		return all, nil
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
	// Silent has the programs whose counts are as they last reported them.
	Silent []attach.Owner `json:"silent,omitzero"`
}

// DeviceStats is what a device has counted since its interface was opened.
type DeviceStats struct {
	Device string `json:"device"`
	Netdev string `json:"netdev"`
	rxe.Counters
}

// StatsCall returns the call that reads the counters.
func StatsCall() Call[None, None, Stats] {
	return query("stats", func(ctx context.Context, env Env) Stats {
		stats := env.daemon.stats(ctx, env.slots)
		for _, device := range stats.Devices {
			for i, d := range device.Drops {
				if drop.Confidential(d.Reason) {
					device.Drops[i].LastDetail = env.redact(d.LastDetail)
				}
			}
		}
		return stats
	})
}

// stats returns the counts of the slots' devices, and of connection management on all.
func (d *Daemon) stats(ctx context.Context, slots []*slot) Stats {
	var stats Stats
	total := vswitch.Counters{CM: d.host.CM.Counters()}
	for _, s := range d.slots {
		s.mu.Lock()
		st, counts := s.stack, s.past
		s.mu.Unlock()
		if counts.Device = st.Counters(); st.Switch != nil {
			for _, p := range st.Switch.Programs(ctx) {
				if p.Silent {
					stats.Silent = append(stats.Silent, p.Owner)
				}
			}
			counts = st.Switch.Counters(counts)
		}
		if total.Add(counts); slices.Contains(slots, s) {
			stats.Devices = append(stats.Devices, DeviceStats{s.name, s.netdev(), counts.Device})
		}
	}
	stats.CM = total.CM
	return stats
}

// Packets returns how many packets all engines on the daemon's devices have sent and received.
func (d *Daemon) Packets() (sent, received uint64) {
	stats, _ := StatsCall().On(context.Background(), d, "", None{}, nil) // it fails only for a wrong interface
	for _, device := range stats.Devices {
		sent, received = sent+device.PacketsSent, received+device.PacketsReceived
	}
	return sent, received
}
