//go:build !linux

package rxetest

import (
	"errors"
	"fmt"
	"os"
)

func openTerminal() (r, w *os.File, err error) {
	return nil, nil, fmt.Errorf("programs need Linux: %w", errors.ErrUnsupported)
}
