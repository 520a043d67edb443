//go:build !linux

package shm

import (
	"errors"
	"os"

	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// Map fails on this system.
func Map(*os.File, uint64, abi.Geometry) (*Ring, error) { return nil, errors.ErrUnsupported }

// Erase does nothing on this system.
func (r *Ring) Erase() {}

// Unmap does nothing on this system.
func (r *Ring) Unmap() {}

// WriteOrdered fails on this system.
func WriteOrdered(*os.File, []byte, int64) (int, error) { return 0, errors.ErrUnsupported }
