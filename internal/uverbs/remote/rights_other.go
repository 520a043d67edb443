//go:build !linux

package remote

import (
	"errors"
	"net"
	"os"
)

func rights(*os.File) []byte { return nil }

func readWithDescriptor(*net.UnixConn, []byte) (int, *os.File, error) {
	return 0, nil, errors.ErrUnsupported
}
