package rxetest

// Fault is something that [Explore] does at a packet. Its value starts a case's name.
type Fault string

// The faults. An outage starts just before the packet would leave, and lasts unless
// the body ends it.
const (
	// Drop loses the packet.
	Drop Fault = "drop"
	// Duplicate delivers the packet twice.
	Duplicate Fault = "duplicate"
	// Delay holds the packet until its sender's next one has overtaken it, which may
	// be its own retransmission, or for 10 s if there is none.
	Delay Fault = "delay"
	// LinkDown is [Host.LinkDown] on the sender.
	LinkDown Fault = "link-down"
	// Crash is [Host.Crash] on the host that the packet is for.
	Crash Fault = "crash"

	// CarrierLoss pulls the sender's cable, as [Host.SetCarrier] does.
	CarrierLoss Fault = "carrier-loss"
	// IfDown is [Host.IfDown] on the sender.
	IfDown Fault = "ifdown"
	// RemoveDevice is [Host.RemoveDevice] on the sender.
	RemoveDevice Fault = "device-remove"
)
