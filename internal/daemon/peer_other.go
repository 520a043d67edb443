//go:build !linux

package daemon

import (
	"errors"
	"fmt"
	"net"
)

func peerOf(*net.UnixConn) (Peer, error) {
	return Peer{}, fmt.Errorf("the control socket needs Linux: %w", errors.ErrUnsupported)
}

func ownedBy(string, int) bool { return false }
