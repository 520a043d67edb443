package abi

// OnDemandCaps is what a device can do with regions whose pages are not pinned.
type OnDemandCaps struct {
	General    uint64
	RC, UC, UD uint32
	_          uint32
}

// Bits of [OnDemandCaps.General].
const (
	OnDemandExplicit = 1 << iota
	OnDemandImplicit
)

// Bits of the other fields of [OnDemandCaps].
const (
	OnDemandSend = 1 << iota
	OnDemandRecv
	OnDemandWrite
	OnDemandRead
	OnDemandAtomic
	OnDemandSRQRecv
	OnDemandFlush
	OnDemandAtomicWrite
)
