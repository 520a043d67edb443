//go:build !linux

package gidtable

import (
	"context"
	"errors"
	"fmt"
)

type netlinkSource struct{}

func openSource(cfg WatchConfig, _ func([]Event)) (*netlinkSource, error) {
	return nil, fmt.Errorf("watching interface %s needs Linux: %w", cfg.Interface, errors.ErrUnsupported)
}

func (*netlinkSource) sync(context.Context) error { return errors.ErrUnsupported }
func (*netlinkSource) exclusions() []Exclusion    { return nil }
func (*netlinkSource) close()                     {}
