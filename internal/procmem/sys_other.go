//go:build !linux

package procmem

import (
	"errors"
	"os"
)

// No space can be opened on this system.

func (*Space) alive() bool                          { return false }
func isThread(int, int) bool                        { return false }
func hasMemory(int) bool                            { return false }
func copyVectored(int, []Piece, bool) (int, error)  { return 0, errors.ErrUnsupported }
func mappingFrom(*os.File, uint64) (Mapping, error) { return Mapping{}, errors.ErrUnsupported }
