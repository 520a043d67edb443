//go:build linux

package main

import (
	"context"
	"fmt"
	"net/netip"
	"os/exec"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/tool/perf"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/test/testbed"
)

// attached measures a Go program that gets its device from rxe.Attach.
func attached(t *bed) (sample, error) { return t.withPerfServer(alone("attached")) }

// throughDaemon has a daemon own the client's interface during a measurement.
func throughDaemon(measure func(*bed) (sample, error)) func(*bed) (sample, error) {
	return func(t *bed) (sample, error) {
		daemon, err := testbed.Start(t.A, exec.Command(t.gorxe, "daemon", "-i", t.A.Link))
		if err != nil {
			return sample{}, err
		}
		defer daemon.Stop()
		if err := testbed.Retry(func() error { return t.Do(t.A, "status") }); err != nil {
			return sample{}, err
		}
		return measure(t)
	}
}

// attached prints the rate of WRITEs to gorxe perf.
func (h *helper) attached() error {
	dev, err := rxe.Attach(iface, rxe.Config{})
	if err != nil {
		return err
	}
	defer dev.Close()
	m, err := cm.New(cm.Config{}, dev)
	if err != nil {
		return err
	}
	defer m.Close()
	host := netip.AddrPortFrom(netip.MustParseAddr(h.server), perf.DefaultPort)
	result, err := perf.Run(context.Background(), m, dev, perf.Options{Op: perf.Write, Host: host, Duration: h.time}, func(perf.Progress) {})
	fmt.Println(result.GbitPerS)
	return err
}
