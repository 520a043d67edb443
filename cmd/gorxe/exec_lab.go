//go:build linux && (amd64 || arm64)

package main

import (
	"cmp"
	"context"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/internal/supervisor/devices"
)

// joinLab tells the lab of this gorxe exec, and adds what that wants to the options.
// Outside a lab it returns nil.
func (a *app) joinLab(ctx context.Context, args []string, opts *devices.Options) (*lab.Member, error) {
	if lab.Inside() == "" {
		return nil, nil
	}
	m, err := lab.Inside().Join(ctx, a.host, args)
	if err != nil {
		return nil, err
	}
	opts.NoProbes = true // on a busy machine they would show as trouble
	if opts.Events, opts.Strict = m.Events(), opts.Strict || m.Check.Strict; m.Check.Waits {
		opts.Checker = cmp.Or(opts.Checker, new(check.Checker))
		opts.Checker.Suppressions = append(opts.Checker.Suppressions, m.Check.Suppressions...)
	}
	return m, nil
}
