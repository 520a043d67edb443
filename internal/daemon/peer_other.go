//go:build !linux

package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
)

func peerOf(*net.UnixConn) (Peer, error) {
	return Peer{}, fmt.Errorf("the control socket needs Linux: %w", errors.ErrUnsupported)
}

func ownerOf(fs.FileInfo) int { return -1 }
