//go:build !linux

package netns

import (
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
)

const noDAD = 0

func unsupported() error {
	return fmt.Errorf("network namespaces need Linux: %w", errors.ErrUnsupported)
}

func sandboxAttr() (*syscall.SysProcAttr, error) { return nil, unsupported() }
func loopbackUp() error                          { return unsupported() }
func unshare() (netns.NsHandle, error)           { return netns.None(), unsupported() }
func newHandle() (*netlink.Handle, error)        { return nil, unsupported() }
func keepUser(*syscall.SysProcAttr)              {}
func dieWithThread(*exec.Cmd)                    {}

func (n *Namespace) receivesIPv6(int) bool { return true }

// AddTap needs Linux.
func (n *Namespace) AddTap(string) error { return unsupported() }

// Flush needs Linux.
func (n *Namespace) Flush(string) error { return unsupported() }

// SeparateInterfaces needs Linux.
func (n *Namespace) SeparateInterfaces() error { return unsupported() }

// RouteFrom needs Linux.
func (n *Namespace) RouteFrom(string, netip.Prefix) error { return unsupported() }
