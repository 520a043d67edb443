package lab

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/internal/verdict"
	"github.com/gorxe/gorxe/rxe/trace"
)

// Member is a gorxe exec's connection to its lab. Started, Ended and Leave do nothing on nil.
type Member struct {
	Check Check

	client  Client
	conn    *net.UnixConn
	in      *json.Decoder
	entries *timeline.Sender // nil if the lab keeps no timeline
	named   chan struct{}    // closed once the lab has the name of the process
	naming  sync.Once
	tally   func() verdict.Tally // nil until it has started

	mu      sync.Mutex
	account Program
	crashed bool
}

// Join tells the lab of a program that is about to run on a host, or on none if that is "".
func (c Client) Join(ctx context.Context, host string, args []string) (*Member, error) {
	m := &Member{client: c, named: make(chan struct{}), account: Program{Host: cmp.Or(host, NoHost), Args: args}}
	var err error
	if m.conn, err = dial(ctx, c, callJoin, joinArgs{m.account.Host, m.name()}); err != nil {
		return nil, err
	}
	var w welcome
	m.in = json.NewDecoder(m.conn)
	if err := m.in.Decode(&w); err != nil {
		m.conn.Close()
		return nil, fmt.Errorf("%w: %w", errEnded, err)
	}
	if m.Check = w.Check; w.Record {
		m.entries = timeline.NewSender(entryWriter{m})
	}
	return m, nil
}

func (m *Member) name() string {
	const maxName = 255
	name := filepath.Base(m.account.Args[0])
	return name[:min(len(name), maxName)]
}

// entryWriter holds the entries back until the name of the process has gone ahead.
type entryWriter struct{ *Member }

func (w entryWriter) Write(b []byte) (int, error) {
	<-w.named
	return w.conn.Write(b)
}

func (m *Member) sendName(process string) {
	m.naming.Do(func() {
		_ = json.NewEncoder(m.conn).Encode(process) // the lab may have ended
		close(m.named)
	})
}

// Events returns what takes the program's events, or nil if the lab wants none.
func (m *Member) Events() trace.Recorder {
	if m.entries == nil {
		return nil
	}
	return trace.RecorderFunc(func(e trace.Event) {
		m.mu.Lock()
		defer m.mu.Unlock()
		// The host's own device tells of its interface, and a killed program does nothing more.
		ofHost := e.Name == trace.GIDAdd || e.Name == trace.GIDDelete || e.Name == trace.PortState || e.Name == trace.DeviceRemoval
		if m.account.Killed == "" && (!ofHost || m.account.Host == NoHost) {
			m.entries.Record(e)
		}
	})
}

func (m *Member) add(e timeline.Entry) {
	if m.entries != nil {
		m.entries.Add(e)
	}
}

// Started says that the program runs. From then on, if its host crashes or the lab ends,
// every descendant of this process is killed. tally is called once: before that, or by Leave.
func (m *Member) Started(pid int, tally func() verdict.Tally) {
	if m == nil {
		return
	}
	m.tally = sync.OnceValue(tally)
	m.sendName(timeline.ProcessName(m.name(), pid))
	go func() {
		reason := "the lab was killed"
		_ = m.in.Decode(&reason)
		m.tally()
		m.mu.Lock()
		m.crashed = reason == hostCrashed
		if !m.account.Ended {
			m.account.Killed = reason
		}
		m.mu.Unlock()
		killDescendants(os.Getpid())
	}()
}

// Ended says how the program has ended. Its descendants may live on.
func (m *Member) Ended(status syscall.WaitStatus) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.account.Status, m.account.Ended = status, true
	exit := timeline.Exit("", m.name(), status)
	if why := m.account.Killed; why != "" && status.Signaled() && status.Signal() == syscall.SIGKILL {
		exit = timeline.Entry{Time: time.Now(), Note: m.name() + " was killed, since " + why}
	} else {
		m.account.Killed = "" // it was quicker
	}
	m.add(exit)
}

// Leave gives the lab the program's account, and ends the membership. It must come last.
func (m *Member) Leave() {
	if m == nil {
		return
	}
	m.mu.Lock()
	account, crashed := m.account, m.crashed
	m.mu.Unlock()
	if m.tally == nil {
		m.add(timeline.Entry{Time: time.Now(), Kind: timeline.KindBadExit, Note: m.name() + " could not be started"})
	} else if account.Tally = m.tally(); crashed {
		account.Tally.Processes = nil // what they waited for has gone with them
	}
	if !m.Check.On {
		account.Tally.Result = check.Result{}
	}
	if m.sendName(""); m.entries != nil {
		_ = m.entries.Close() // it fails only if the lab has ended, as do the others
	}
	if conn, err := dial(context.Background(), m.client, callAccount, struct{}{}); err == nil {
		_ = json.NewEncoder(conn).Encode(account)
		_, _ = io.Copy(io.Discard, conn) // until the lab has taken it
		conn.Close()
	}
	_ = m.conn.CloseWrite()
}
