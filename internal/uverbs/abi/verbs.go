package abi

// The structures of uverbs commands. A request leaves out the address of its
// reply, which [ReadIoctl] takes off. Fields of type [N]byte are big-endian.

// GetContextReply answers GetContext.
type GetContextReply struct {
	AsyncFD     uint32
	CompVectors uint32
}

// DeviceAttr answers QueryDevice.
type DeviceAttr struct {
	Firmware                               uint64
	NodeGUID, SysImageGUID                 [8]byte
	MaxMRSize, PageSizes                   uint64
	Vendor, Part, Hardware                 uint32
	MaxQP, MaxQPWR, Caps, MaxSGE, MaxSGERd uint32
	MaxCQ, MaxCQE, MaxMR, MaxPD            uint32
	MaxQPRdAtom                            uint32
	_                                      uint32
	MaxResRdAtom, MaxQPInitRdAtom          uint32
	_                                      uint32
	AtomicCap                              uint32
	_                                      [2]uint32
	MaxMW                                  uint32
	_                                      [2]uint32
	MaxGroups, MaxGroupQPs, MaxAllGroupQPs uint32
	MaxAH                                  uint32
	_                                      [2]uint32
	MaxSRQ, MaxSRQWR, MaxSRQSGE            uint32
	MaxPKeys                               uint16
	AckDelay, Ports                        uint8
	_                                      [4]byte
}

// DeviceAttrEx answers the extended QueryDevice.
type DeviceAttrEx struct {
	DeviceAttr
	_        uint32
	Length   uint32
	OnDemand OnDemandCaps
	_        [16]byte // clocks
	CapsEx   uint64
}

// Bits of [DeviceAttr.Caps].
const (
	CapBadPKeyCounter = 1 << 1
	CapBadQKeyCounter = 1 << 2
	CapCurQPStateMod  = 1 << 7
	CapPortActive     = 1 << 10
	CapSysImageGUID   = 1 << 11
	CapRNRNAK         = 1 << 12
	CapSRQResize      = 1 << 13
	CapMemWindow      = 1 << 17
	CapMemExtensions  = 1 << 21
	CapMemWindow2B    = 1 << 24
)

// Further bits of [DeviceAttrEx.CapsEx].
const (
	CapFlushGlobal     = 1 << 38
	CapFlushPersistent = 1 << 39
	CapAtomicWrite     = 1 << 40
)

// QueryPortRequest is the body of QueryPort.
type QueryPortRequest struct {
	Port uint8
}

// QueryGIDRequest is the body of QueryGID.
type QueryGIDRequest struct {
	Port, Index, Flags uint64
}

// QueryGIDTableRequest is the body of QueryGIDTable.
type QueryGIDTableRequest struct {
	EntrySize, Flags uint64
}

// GIDEntry is a slot of the GID table. Interface is an index.
type GIDEntry struct {
	GID                          [16]byte
	Index, Port, Type, Interface uint32
}

// PortAttr answers QueryPort.
type PortAttr struct {
	Caps, MaxMessage, BadPKeys, BadQKeys, GIDs uint32
	PKeys                                      uint16
	_                                          [2]uint16
	State, MaxMTU, ActiveMTU                   uint8
	_                                          uint8
	MaxVL                                      uint8
	_                                          [3]uint8
	Width, Speed, PhysState, LinkLayer, Flags  uint8
	_                                          uint8
}

// Range is the memory of a region: Length bytes at Start in the program, which
// work requests address from IOVA.
type Range struct {
	Start, Length, IOVA uint64
}

// RegMRRequest is the body of RegMR.
type RegMRRequest struct {
	Range
	PD, Access uint32
}

// RegMRReply answers RegMR.
type RegMRReply struct {
	Handle, LKey, RKey uint32
}

// ReregMRRequest is the body of ReregMR.
type ReregMRRequest struct {
	Handle, Flags uint32
	RegMRRequest
}

// Bits of [ReregMRRequest.Flags].
const (
	ReregRange  = 1 << 0
	ReregPD     = 1 << 1
	ReregAccess = 1 << 2
)

// AdviseMRRequest is the body of AdviseMR.
type AdviseMRRequest struct {
	PD            uint32
	Advice, Flags uint64
	SGL           []SGE
}

// AccessWrites are the access flags that need writable memory: local and remote
// write, atomics, and binding windows.
const AccessWrites = 1 | 2 | 8 | 16

// AllocMWRequest is the body of AllocMW.
type AllocMWRequest struct {
	PD   uint32
	Type uint8
	_    [3]byte
}

// CreateCQRequest is the body of CreateCQ. Only the extended form has Flags.
type CreateCQRequest struct {
	User            uint64
	Entries, Vector uint32
	Channel         int32
	Mask, Flags     uint32
}

// ResizeCQRequest is the body of ResizeCQ.
type ResizeCQRequest struct {
	Handle, Entries uint32
}

// ArmCQRequest is the body of ReqNotifyCQ.
type ArmCQRequest struct {
	Handle, SolicitedOnly uint32
}

// Mapping tells the provider which part of the uverbs descriptor holds a ring.
type Mapping struct {
	Offset uint64
	Size   uint32
	_      uint32
}

// GlobalRoute is the IP part of an address vector.
type GlobalRoute struct {
	DGID                              [16]byte
	FlowLabel                         uint32
	SGIDIndex, HopLimit, TrafficClass uint8
	_                                 uint8
}

// AHAttr is an address vector.
type AHAttr struct {
	GlobalRoute
	DLID                               uint16
	SL, PathBits, Rate, IsGlobal, Port uint8
	_                                  uint8
}

// CreateAHRequest is the body of CreateAH.
type CreateAHRequest struct {
	User uint64
	PD   uint32
	_    uint32
	Attr AHAttr
}

// QPCaps are the sizes of a QP's queues.
type QPCaps struct {
	SendWR, RecvWR, SendSGE, RecvSGE, Inline uint32
}

// CreateQPRequest is the body of CreateQP. Only the extended form has Mask and Flags.
type CreateQPRequest struct {
	User                    uint64
	PD, SendCQ, RecvCQ, SRQ uint32
	Caps                    QPCaps
	SignalAll, Type, HasSRQ uint8
	_                       uint8
	Mask, Flags             uint32
}

// CreateQPReply is the core of the answer to CreateQP.
type CreateQPReply struct {
	Handle, QPN uint32
	Caps        QPCaps
	_           uint32
}

// Destination is the address vector of a connected QP.
type Destination struct {
	DGID                               [16]byte
	FlowLabel                          uint32
	DLID                               uint16
	_                                  uint16
	SGIDIndex, HopLimit, TrafficClass  uint8
	SL, PathBits, Rate, IsGlobal, Port uint8
}

// QPValues are the attributes that ModifyQP and QueryQP lay out alike.
type QPValues struct {
	QKey, RQPSN, SQPSN, DestQPN, Access uint32
	PKeyIndex, AltPKeyIndex             uint16
	State, CurState, PathMTU, MigState  uint8
	// Drain asks for the SQ_DRAINED event in ModifyQP, and reports draining in QueryQP.
	Drain                                   uint8
	MaxRdAtomic, MaxDestRdAtomic            uint8
	MinRNRTimer, Port, Timeout              uint8
	RetryCount, RNRRetry, AltPort, AltTimer uint8
}

// ModifyQPRequest is the body of ModifyQP, and the start of its extended form's.
type ModifyQPRequest struct {
	Dest, AltDest Destination
	Handle, Mask  uint32
	QPValues
	_ [2]byte
}

// QueryQPReply answers QueryQP.
type QueryQPReply struct {
	Dest, AltDest Destination
	Caps          QPCaps
	QPValues
	SignalAll uint8
	_         [5]byte
}

// McastRequest is the body of AttachMcast and DetachMcast.
type McastRequest struct {
	GID [16]byte
	QP  uint32
	_   [2]uint16
}

// SRQAttr are the sizes and the limit of an SRQ.
type SRQAttr struct {
	MaxWR, MaxSGE, Limit uint32
}

// CreateSRQRequest is the body of CreateSRQ.
type CreateSRQRequest struct {
	User uint64
	PD   uint32
	SRQAttr
}

// CreateXSRQRequest is the body of CreateXSRQ.
type CreateXSRQRequest struct {
	User     uint64
	Type, PD uint32
	SRQAttr
	_ [3]uint32
}

// CreateSRQReply answers CreateSRQ and CreateXSRQ.
type CreateSRQReply struct {
	Handle, MaxWR, MaxSGE uint32
	_                     uint32
	Ring                  Mapping
	Number                uint32
	_                     uint32
}

// ModifySRQRequest is the body of ModifySRQ.
type ModifySRQRequest struct {
	Handle, Mask, MaxWR, Limit uint32
	// MappingAddr is where the provider wants the [Mapping] of a resized ring.
	MappingAddr uint64
}

// Bits of [ModifySRQRequest.Mask].
const (
	SRQMaxWR = 1 << 0
	SRQLimit = 1 << 1
)

// The sizes of the records on event descriptors. Each starts with the
// program's own name for the object.
const (
	CompletionEventSize = 8
	AsyncEventSize      = 16
)

// AsyncEvent is a record on a context's async descriptor.
type AsyncEvent struct {
	Element uint64 // the program's name for the object, or the port's number
	Type    uint32
	_       uint32
}

func (NoArgs) isArgs()               {}
func (Handle) isArgs()               {}
func (QueryPortRequest) isArgs()     {}
func (QueryGIDRequest) isArgs()      {}
func (QueryGIDTableRequest) isArgs() {}
func (RegMRRequest) isArgs()         {}
func (ReregMRRequest) isArgs()       {}
func (AdviseMRRequest) isArgs()      {}
func (AllocMWRequest) isArgs()       {}
func (CreateCQRequest) isArgs()      {}
func (ResizeCQRequest) isArgs()      {}
func (ArmCQRequest) isArgs()         {}
func (CreateAHRequest) isArgs()      {}
func (CreateQPRequest) isArgs()      {}
func (ModifyQPRequest) isArgs()      {}
func (McastRequest) isArgs()         {}
func (CreateSRQRequest) isArgs()     {}
func (CreateXSRQRequest) isArgs()    {}
func (ModifySRQRequest) isArgs()     {}
