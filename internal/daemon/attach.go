package daemon

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/vswitch"
	"github.com/gorxe/gorxe/rxe/trace"
)

// attachHandler hands a client to the switch of the device that it picks, or of the first.
func attachHandler() Handler {
	return Handler{name: attach.Call, memory: func(json.RawMessage) int { return vswitch.Memory }, takeOver: admitProgram}
}

func admitProgram(env Env) (serve func(context.Context, *net.UnixConn) error, refusal error) {
	s := env.slots[0]
	st := s.current()
	switch {
	case st.removed:
		return nil, fmt.Errorf("%s: %s", s.name, s.status().Problem)
	case s.shared: // with a socket of its own, this daemon shares only the default one's
		return nil, &ctlsock.SharedError{Device: s.iface}
	}
	owner := attach.Owner{PID: env.Client.PID, Process: processName(env.Client.PID)}
	var follower func(trace.Event, uint64)
	if follow := env.daemon.cfg.Follow; follow != nil {
		follower = follow(owner)
	}
	client := vswitch.Client{Owner: owner, UID: env.Client.UID, Traced: follower != nil, Events: func(e trace.Event, lost uint64) {
		e.Device, e.PID, e.Process = s.name, owner.PID, owner.Process
		if env.daemon.clientTraces.record(e, lost); follower != nil {
			follower(e, lost)
		}
	}}
	return func(ctx context.Context, conn *net.UnixConn) error { return st.Switch.Serve(ctx, conn, client) }, nil
}

// processName returns the name of a process or, for a gorxe exec, of its program.
func processName(pid int) string {
	const maxName, maxCommand = 64, 16 << 10
	file, err := os.Open(fmt.Sprintf("/proc/%d/cmdline", pid))
	if err != nil {
		return "" // a hidden process has only its number
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, maxCommand)) // and so has one that has just ended
	args := strings.Split(string(text), "\x00")
	if i := slices.Index(args, "--"); slices.Contains(args[:max(i, 0)], "exec") && i+1 < len(args) {
		args = args[i+1:]
	}
	name := args[0][strings.LastIndexByte(args[0], '/')+1:]
	return name[:min(len(name), maxName)]
}

// StateSilent stands in a list for a program that does not answer.
const StateSilent = "SILENT"

// qps lists the queue pairs of every engine on the slot's device.
func (s *slot) qps(ctx context.Context, showPSNs func(uid int) bool) ([]QP, []vswitch.Program) {
	if clients := s.current().Switch; clients != nil {
		return clients.QPs(ctx, showPSNs)
	}
	return nil, nil
}

// conns lists the connections and listeners of every engine on the slots' devices.
func conns(ctx context.Context, slots []*slot) []Conn {
	all, first := []Conn{}, true
	for _, s := range slots {
		clients := s.current().Switch
		if clients == nil {
			continue
		}
		found, programs := clients.Conns(ctx)
		// Each device lists the daemon's own IDs that have none.
		all, first = append(all, slices.DeleteFunc(found, func(c Conn) bool { return c.Device == "" && !first })...), false
		for _, p := range programs {
			if p.Silent {
				all = append(all, Conn{Device: s.name, State: StateSilent, Owner: p.Owner})
			}
		}
	}
	return all
}
