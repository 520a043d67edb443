package repro

import "github.com/gorxe/gorxe/internal/lab/cable"

// Lab is the network that the two hosts are on.
type Lab = cable.Lab

// The labs.
const (
	Veth   = cable.Veth
	Memory = cable.Memory
)
