package nldev

// firstType is the message type of command 0.
const firstType = 0x1400

// Commands.
const (
	cmdDevice        = 1
	cmdPort          = 5
	cmdSystem        = 6
	cmdSummary       = 9
	cmdQP            = 10
	cmdID            = 11
	cmdCQ            = 12
	cmdMR            = 13
	cmdPD            = 14
	cmdNode          = 15
	cmdStatistics    = 17
	cmdContext       = 22
	cmdSRQ           = 23
	cmdCounterStatus = 24
)

// privileged are the commands that need CAP_NET_ADMIN: those that add, change and delete
// devices, settings and counter sets, and those that dump a driver's own data.
var privileged = []uint16{2, 3, 4, 7, 16, 18, 19, 20, 21, 25, 26, 27, 30}

// Attributes.
const (
	attrDevice        = 1
	attrDeviceName    = 2
	attrPort          = 3
	attrCaps          = 4
	attrNodeGUID      = 6
	attrImageGUID     = 7
	attrPortState     = 12
	attrPhysicalState = 13
	attrNodeType      = 14

	attrSummary      = 15
	attrSummaryEntry = 16
	attrSummaryName  = 17
	attrSummaryCount = 18

	attrQPs        = 19
	attrQPN        = 21
	attrRemoteQPN  = 22
	attrRecvPSN    = 23
	attrSendPSN    = 24
	attrMigration  = 25
	attrType       = 26
	attrState      = 27
	attrPID        = 28
	attrKernelName = 29
	attrIDs        = 30
	attrPortSpace  = 32
	attrSource     = 33
	attrDest       = 34
	attrCQs        = 35
	attrEntries    = 37
	attrUsers      = 38
	attrMRs        = 40
	attrRKey       = 42
	attrLKey       = 43
	attrLength     = 45
	attrPDs        = 46
	attrDMAKey     = 48

	attrInterfaceIndex = 50
	attrInterfaceName  = 51

	attrPD      = 60
	attrCQ      = 61
	attrMR      = 62
	attrID      = 63
	attrContext = 64

	attrSharedNetns = 66
	attrProtocol    = 67
	attrNodeKind    = 69
	attrNodeName    = 70
	attrNodeABI     = 71
	attrNodeNumber  = 72
	attrDriver      = 73

	attrStatMode     = 74
	attrStatResource = 75
	attrCounterSet   = 79
	attrCounters     = 80
	attrCounter      = 81
	attrCounterName  = 82
	attrCounterValue = 83

	attrModeration     = 84
	attrContexts       = 86
	attrSRQs           = 88
	attrSRQ            = 90
	attrRangeFirst     = 91
	attrRangeLast      = 92
	attrCopyOnFork     = 93
	attrCounterIndex   = 94
	attrPrivilegedQKey = 96
)
