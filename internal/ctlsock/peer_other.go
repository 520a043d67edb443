//go:build !linux

package ctlsock

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
)

func PeerOf(*net.UnixConn) (Peer, error) {
	return Peer{}, fmt.Errorf("the control socket needs Linux: %w", errors.ErrUnsupported)
}

func ownerOf(fs.FileInfo) int { return -1 }
