//go:build !linux || !(amd64 || arm64)

package main

import "github.com/gorxe/gorxe/internal/supervisor"

func runExec(*app, *execOptions, []string) error {
	_, err := supervisor.Probe()
	return err
}
