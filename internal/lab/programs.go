package lab

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/escape"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	// NoHost stands for the host of a gorxe exec that names none, and has a device of its own.
	NoHost = "localhost"
	// stopGrace is how long a gorxe exec may take to kill its program and give its account.
	stopGrace = 10 * time.Second
	// hostCrashed is one of the reasons to stop.
	hostCrashed = "its host crashed"
)

// Check says how programs are checked.
type Check struct {
	// On has the lifecycle checker watch them, and fails a run that tests nothing.
	On bool `json:"on"`
	// Strict gives them devices with [rxe.Config.Strict].
	Strict       bool                `json:"strict"`
	Suppressions []check.Suppression `json:"suppressions,omitzero"`
	// Waits finds out what they wait for, as On and a timeline do too.
	Waits bool `json:"waits"`
}

// Program is one gorxe exec in a lab.
type Program struct {
	Host string   `json:"host"`
	Args []string `json:"args"`
	// Status is how it ended, if Ended.
	Status syscall.WaitStatus `json:"status"`
	Ended  bool               `json:"ended"`
	// Killed says why the lab killed it, if it did.
	Killed string `json:"killed"`
	// Tally is from when it ended, or from just before it was killed.
	Tally verdict.Tally `json:"tally"`
}

// programs are those that have joined a lab. The zero value is ready.
type programs struct {
	mu       sync.Mutex
	running  map[int]*member // by the PID of the supervisor
	accounts []Program
	attached verdict.Attached
	over     bool // none may join
}

// member is the lab's end of a [Member].
type member struct {
	host string
	conn *net.UnixConn
	left chan struct{}
	// account is guarded by programs.mu.
	account Program
}

type joinArgs struct {
	Host string `json:"host"`
	Name string `json:"name"`
}

// welcome answers a join. The only message after it is the reason to stop.
type welcome struct {
	Check  Check `json:"check"`
	Record bool  `json:"record"`
}

func (l *Lab) join(conn *net.UnixConn, pid int, args joinArgs) (serve func(), err error) {
	m := &member{host: args.Host, conn: conn, left: make(chan struct{}), account: Program{Host: args.Host, Args: []string{args.Name}}}
	// This stands unless the member gives its own account.
	m.account.Tally.Unchecked = []string{escape.Line(m.account.Name()) +
		" was not checked, since the supervisor of its gorxe exec was killed; signal the program, or the process that the shell started"}
	p := &l.programs
	p.mu.Lock()
	defer p.mu.Unlock()
	if h, err := l.find(args.Host); err == nil && h.life.Running() == nil {
		return nil, crashedError(h.Name)
	}
	if p.over {
		return nil, errEnded
	}
	// Under the lock, so that no reason to stop comes first.
	accept(conn, nil)
	checks := l.cfg.Check
	checks.Waits = l.cfg.tallies()
	_ = json.NewEncoder(conn).Encode(welcome{checks, l.cfg.Timeline != nil}) // if it has gone, reading ends
	if p.running == nil {
		p.running = map[int]*member{}
	}
	p.running[pid] = m
	return func() {
		l.receive(m)
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.running, pid)
		p.accounts = append(p.accounts, m.account)
		close(m.left)
	}, nil
}

// receive reads the name of a member's process, and then its entries until it leaves.
func (l *Lab) receive(m *member) {
	var process string
	line, err := ctlsock.ReadLine(m.conn, time.Hour)
	if err != nil || json.Unmarshal(line, &process) != nil {
		return
	}
	t := l.cfg.Timeline
	if t == nil {
		_, _ = m.conn.Read(make([]byte, 1)) // nothing comes but the end
	} else if err := t.Receive(m.conn, m.host, process); err != nil && l.ctx.Err() == nil {
		l.note(m.host, timeline.KindStep, fmt.Sprintf("some events of %s are missing: %v", process, err))
	}
}

// takeAccount takes the account of a member that is about to leave.
func (p *programs) takeAccount(pid int, account Program) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if m := p.running[pid]; m != nil {
		m.account = account
		m.account.Host = m.host
	}
}

// on returns the members on a host, or on all if host is "".
func (p *programs) on(host string) map[int]*member {
	p.mu.Lock()
	defer p.mu.Unlock()
	found := map[int]*member{}
	for pid, m := range p.running {
		if host == "" || m.host == host {
			found[pid] = m
		}
	}
	return found
}

// stop has the members on a host, or on all if host is "", kill their programs and leave.
func (p *programs) stop(host, reason string) {
	members := p.on(host)
	for _, m := range members {
		_ = json.NewEncoder(m.conn).Encode(reason) // it may be leaving
	}
	ctx, cancel := context.WithTimeout(context.Background(), stopGrace)
	defer cancel()
	for pid, m := range members {
		if !chans.Wait(ctx, m.left) && !chans.Poll(m.left) {
			killDescendants(pid)
			kill(pid)
			_ = m.conn.Close()
			<-m.left
		}
	}
}

// end stops every program, and lets no more join.
func (p *programs) end(reason string) {
	p.mu.Lock()
	p.over = true
	p.mu.Unlock()
	p.stop("", reason)
}

// follow returns what takes the events of a Go program that attaches to a host, or nil if
// they are not wanted. A gorxe exec follows its own.
func (l *Lab) follow(h *host, o attach.Owner) func(trace.Event, uint64) {
	p := &l.programs
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.running[o.PID] != nil || !l.cfg.tallies() {
		return nil
	}
	return p.attached.Follow(verdict.Owner{Host: h.Name, Program: o.Process, PID: o.PID})
}

// sum returns the programs that have left, and the tally of all.
func (p *programs) sum() (all []Program, sum verdict.Tally) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, account := range p.accounts {
		sum.Add(account.Host, account.Tally)
	}
	p.attached.AddTo(&sum)
	return slices.Clone(p.accounts), sum
}
