//go:build interop && linux

// Package interop tests gorxe against the kernel's rxe, rdma-core's programs and tshark.
package interop

import (
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
