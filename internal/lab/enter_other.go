//go:build !linux

package lab

import "errors"

func enter(_, _, _ string) error { return errors.ErrUnsupported }
