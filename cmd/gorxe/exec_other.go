//go:build !linux || !(amd64 || arm64)

package main

import (
	"context"

	"github.com/gorxe/gorxe/internal/supervisor"
)

func runExec(context.Context, *app, *execOptions, []string) error {
	_, err := supervisor.Probe()
	return err
}
