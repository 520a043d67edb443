//go:build interop && linux

package rig

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"io"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// Patience is how long any wait lasts before the test fails. It is long because
// the guest is emulated and may share its core with other work.
const Patience = 3 * time.Minute

// Machine is a place to run bash scripts as root: a namespace or the guest.
// Scripts stop at their first failing command, and start in the test's directory.
type Machine struct {
	name string

	sendMu sync.Mutex
	enc    *gob.Encoder

	mu     sync.Mutex // also guards every Proc's output and status
	procs  map[int]*Proc
	lastID int
	gone   bool
}

func newMachine(name string, r io.Reader, w io.Writer) *Machine {
	m := &Machine{name: name, enc: gob.NewEncoder(w), procs: map[int]*Proc{}}
	go m.receive(gob.NewDecoder(r))
	return m
}

func (m *Machine) receive(dec *gob.Decoder) {
	for {
		var r reply
		err := dec.Decode(&r)
		m.mu.Lock()
		if err != nil {
			m.gone = true
			for _, p := range m.procs {
				p.abandon()
			}
			m.mu.Unlock()
			return
		}
		if p := m.procs[r.ID]; p != nil {
			p.apply(r)
		}
		m.mu.Unlock()
	}
}

func (m *Machine) send(req request) {
	m.sendMu.Lock()
	defer m.sendMu.Unlock()
	_ = m.enc.Encode(req) // receive notices a broken channel
}

func (m *Machine) alive() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return !m.gone
}

func (m *Machine) start(script string) *Proc {
	m.mu.Lock()
	m.lastID++
	p := &Proc{m: m, id: m.lastID, script: script, changed: make(chan struct{})}
	m.procs[p.id] = p
	if m.gone {
		p.abandon()
	}
	m.mu.Unlock()
	m.send(request{ID: p.id, Script: script})
	return p
}

// Start starts the script that format and args make, as with fmt.Sprintf. It is
// killed when the test ends, and its output is logged if the test failed.
// C programs buffer their output unless they run under "stdbuf -oL".
func (m *Machine) Start(t testing.TB, format string, args ...any) *Proc {
	t.Helper()
	p := m.start(fmt.Sprintf(format, args...))
	t.Cleanup(func() {
		if !p.stop(syscall.SIGKILL) {
			t.Errorf("%v survives SIGKILL", p)
		}
		if out := p.Output(); t.Failed() && out != "" {
			t.Logf("%v:\n%s", p, tail(out))
		}
	})
	return p
}

// Run runs a script to its end and returns its standard output. The test fails
// unless the script succeeds.
func (m *Machine) Run(t testing.TB, format string, args ...any) string {
	t.Helper()
	return m.Start(t, format, args...).Succeed(t)
}

// Until repeats a script until it succeeds.
func (m *Machine) Until(t testing.TB, format string, args ...any) {
	t.Helper()
	m.Run(t, "until { %s\n} >/dev/null 2>&1; do sleep 0.1; done", fmt.Sprintf(format, args...))
}

// Proc is a script that has been started.
type Proc struct {
	m      *Machine
	id     int
	script string

	changed        chan struct{} // closed and replaced on every reply
	output, stdout []byte
	unread         int // where ReadLine goes on in stdout
	exited         bool
	status         int
}

func (p *Proc) apply(r reply) {
	p.output = append(p.output, r.Output...)
	if !r.Stderr {
		p.stdout = append(p.stdout, r.Output...)
	}
	if r.Exited {
		p.exited, p.status = true, r.Status
		delete(p.m.procs, p.id)
	}
	close(p.changed)
	p.changed = make(chan struct{})
}

func (p *Proc) abandon() {
	p.apply(reply{Output: []byte("\nthe " + p.m.name + " has stopped\n"), Stderr: true, Exited: true, Status: -1})
}

// await reports whether done, which runs under the lock, became true before the
// script ended or Patience ran out.
func (p *Proc) await(done func() bool) bool {
	deadline := time.After(Patience)
	for {
		p.m.mu.Lock()
		ok, exited, changed := done(), p.exited, p.changed
		p.m.mu.Unlock()
		if ok || exited {
			return ok
		}
		select {
		case <-changed:
		case <-deadline:
			return false
		}
	}
}

func (p *Proc) stop(sig syscall.Signal) bool {
	if p.Running() {
		p.Signal(sig)
	}
	return p.await(func() bool { return p.exited })
}

// String names the machine and the script.
func (p *Proc) String() string { return p.m.name + "$ " + p.script }

// Running reports whether the script has not ended yet.
func (p *Proc) Running() bool {
	p.m.mu.Lock()
	defer p.m.mu.Unlock()
	return !p.exited
}

// Output returns the standard output and standard error so far.
func (p *Proc) Output() string {
	p.m.mu.Lock()
	defer p.m.mu.Unlock()
	return string(p.output)
}

// Stdout returns the standard output so far.
func (p *Proc) Stdout() string {
	p.m.mu.Lock()
	defer p.m.mu.Unlock()
	return string(p.stdout)
}

// Signal signals the script's process group.
func (p *Proc) Signal(sig syscall.Signal) { p.m.send(request{ID: p.id, Signal: sig}) }

// WriteLine writes a line to the script's standard input.
func (p *Proc) WriteLine(line string) { p.m.send(request{ID: p.id, Stdin: []byte(line + "\n")}) }

// ReadLine waits for the next line of standard output.
func (p *Proc) ReadLine(t testing.TB) string {
	t.Helper()
	var line []byte
	if !p.await(func() (found bool) {
		if line, _, found = bytes.Cut(p.stdout[p.unread:], []byte("\n")); found {
			p.unread += len(line) + 1
		}
		return found
	}) {
		t.Fatalf("%v printed no further line", p)
	}
	return string(line)
}

// WaitFor waits until the script has printed text on either output.
func (p *Proc) WaitFor(t testing.TB, text string) {
	t.Helper()
	if !p.await(func() bool { return bytes.Contains(p.output, []byte(text)) }) {
		t.Fatalf("%v did not print %q", p, text)
	}
}

// Wait waits for the script to end and returns its exit status, which is 128
// plus the signal's number if one killed it.
func (p *Proc) Wait(t testing.TB) int {
	t.Helper()
	if !p.await(func() bool { return p.exited }) {
		t.Fatalf("%v is still running after %v", p, Patience)
	}
	return p.status
}

// Succeed waits for the script to end with status 0 and returns its standard output.
func (p *Proc) Succeed(t testing.TB) string {
	t.Helper()
	if status := p.Wait(t); status != 0 {
		t.Fatalf("%v ended with status %d", p, status)
	}
	return p.Stdout()
}

func tail(text string) string {
	lines := strings.Split(strings.TrimRight(text, "\n"), "\n")
	return strings.Join(lines[max(0, len(lines)-60):], "\n")
}
