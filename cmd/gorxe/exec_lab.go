//go:build linux && (amd64 || arm64)

package main

import (
	"context"
	"sync"
	"syscall"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/internal/supervisor"
	"github.com/gorxe/gorxe/internal/supervisor/devices"
)

// labMember tells a lab about this gorxe exec. Outside one it is nil, and does nothing.
type labMember struct {
	*lab.Member
	findings func() []check.Finding // up to its first call
}

// joinLab adds what the lab wants to the options.
func (a *app) joinLab(ctx context.Context, args []string, opts *devices.Options) (*labMember, error) {
	if lab.Inside() == "" {
		return nil, nil
	}
	m, err := lab.Inside().Join(ctx, a.host, args)
	if err != nil {
		return nil, err
	}
	if opts.Events = m.Events(); m.Check.On && opts.Checker == nil {
		opts.Checker = new(check.Checker)
	}
	return &labMember{m, sync.OnceValue(func() []check.Finding {
		if !m.Check.On {
			return nil
		}
		return opts.Checker.Findings()
	})}, nil
}

func (m *labMember) started(p *supervisor.Process) {
	if m != nil {
		m.Started(p.PID(), func() { m.findings() })
	}
}

func (m *labMember) ended(status syscall.WaitStatus) {
	if m != nil {
		m.Ended(status)
	}
}

func (m *labMember) leave() {
	if m != nil {
		m.Leave(func(p *lab.Program) { p.Findings = m.findings() })
	}
}
