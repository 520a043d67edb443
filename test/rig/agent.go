//go:build interop && linux

package rig

import (
	"encoding/gob"
	"io"
	"os/exec"
	"sync"
	"syscall"
	"time"
)

// agentEnv makes the test binary serve requests in place of running tests. It
// names the device to serve on, or is "-" for standard input and output.
const agentEnv = "GORXE_RIG_AGENT"

// request starts a script, or feeds or signals the one with its ID.
type request struct {
	ID     int
	Script string
	Stdin  []byte
	Signal syscall.Signal
}

// reply carries a script's output, and last of all its exit status.
type reply struct {
	ID     int
	Output []byte
	Stderr bool
	Exited bool
	Status int
}

// agent runs scripts where it was started: in a namespace or in the guest.
type agent struct {
	sendMu sync.Mutex
	enc    *gob.Encoder

	mu   sync.Mutex
	jobs map[int]job
}

type job struct {
	pid   int
	stdin io.Writer
}

// serve handles requests until r ends and then kills what is left, so nothing
// outlives a test binary that crashes.
func serve(r io.Reader, w io.Writer) {
	a := &agent{enc: gob.NewEncoder(w), jobs: map[int]job{}}
	for dec := gob.NewDecoder(r); ; {
		var req request
		if dec.Decode(&req) != nil {
			break
		}
		a.handle(req)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, j := range a.jobs {
		_ = syscall.Kill(-j.pid, syscall.SIGKILL)
	}
}

func (a *agent) handle(req request) {
	a.mu.Lock()
	j, running := a.jobs[req.ID]
	a.mu.Unlock()
	switch {
	case req.Script != "":
		if err := a.start(req); err != nil {
			a.send(reply{ID: req.ID, Output: []byte(err.Error()), Stderr: true, Exited: true, Status: 127})
		}
	case !running:
	case req.Signal != 0:
		_ = syscall.Kill(-j.pid, req.Signal)
	default:
		_, _ = j.stdin.Write(req.Stdin) // the script's exit is reported anyway
	}
}

func (a *agent) start(req request) error {
	cmd := exec.Command("bash", "-e", "-o", "pipefail", "-c", req.Script)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Stdout, cmd.Stderr = &stream{a, req.ID, false}, &stream{a, req.ID, true}
	cmd.WaitDelay = 5 * time.Second // a child left in the background holds the pipes
	stdin, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	a.mu.Lock()
	a.jobs[req.ID] = job{cmd.Process.Pid, stdin}
	a.mu.Unlock()
	go func() {
		_ = cmd.Wait()
		a.mu.Lock()
		delete(a.jobs, req.ID)
		a.mu.Unlock()
		status := cmd.ProcessState.ExitCode()
		if s, ok := cmd.ProcessState.Sys().(syscall.WaitStatus); ok && s.Signaled() {
			status = 128 + int(s.Signal())
		}
		a.send(reply{ID: req.ID, Exited: true, Status: status})
	}()
	return nil
}

func (a *agent) send(r reply) {
	a.sendMu.Lock()
	defer a.sendMu.Unlock()
	_ = a.enc.Encode(r) // serve notices a broken channel
}

// stream turns a script's output into replies.
type stream struct {
	agent  *agent
	id     int
	stderr bool
}

func (s *stream) Write(b []byte) (int, error) {
	s.agent.send(reply{ID: s.id, Output: b, Stderr: s.stderr})
	return len(b), nil
}
