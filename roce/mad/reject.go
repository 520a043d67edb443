package mad

import "fmt"

// RejectReason says why a [REJ] was sent.
type RejectReason uint16

// The reasons.
const (
	RejectNoQP                   RejectReason = 1
	RejectNoEEC                  RejectReason = 2
	RejectNoResources            RejectReason = 3
	RejectTimeout                RejectReason = 4
	RejectUnsupported            RejectReason = 5
	RejectInvalidCommID          RejectReason = 6
	RejectInvalidCommInstance    RejectReason = 7
	RejectInvalidServiceID       RejectReason = 8
	RejectInvalidTransport       RejectReason = 9
	RejectStaleConnection        RejectReason = 10
	RejectNoRDC                  RejectReason = 11
	RejectInvalidGID             RejectReason = 12
	RejectInvalidLID             RejectReason = 13
	RejectInvalidSL              RejectReason = 14
	RejectInvalidTrafficClass    RejectReason = 15
	RejectInvalidHopLimit        RejectReason = 16
	RejectInvalidPacketRate      RejectReason = 17
	RejectInvalidAltGID          RejectReason = 18
	RejectInvalidAltLID          RejectReason = 19
	RejectInvalidAltSL           RejectReason = 20
	RejectInvalidAltTrafficClass RejectReason = 21
	RejectInvalidAltHopLimit     RejectReason = 22
	RejectInvalidAltPacketRate   RejectReason = 23
	RejectPortAndCMRedirect      RejectReason = 24
	RejectPortRedirect           RejectReason = 25
	RejectInvalidMTU             RejectReason = 26
	RejectResponderResources     RejectReason = 27
	RejectConsumer               RejectReason = 28
	RejectInvalidRNRRetry        RejectReason = 29
	RejectDuplicateCommID        RejectReason = 30
	RejectInvalidClassVersion    RejectReason = 31
	RejectInvalidFlowLabel       RejectReason = 32
	RejectInvalidAltFlowLabel    RejectReason = 33
	RejectVendorOption           RejectReason = 35
)

var reasons = [...]struct{ name, words string }{
	RejectNoQP:                   {"NO_QP", "no QP available"},
	RejectNoEEC:                  {"NO_EEC", "no end-to-end context available"},
	RejectNoResources:            {"NO_RESOURCES", "no resources available"},
	RejectTimeout:                {"TIMEOUT", "the peer gave up waiting"},
	RejectUnsupported:            {"UNSUPPORTED", "unsupported request"},
	RejectInvalidCommID:          {"INVALID_COMM_ID", "invalid communication ID"},
	RejectInvalidCommInstance:    {"INVALID_COMM_INSTANCE", "invalid communication instance"},
	RejectInvalidServiceID:       {"INVALID_SERVICE_ID", "nothing listens on that port"},
	RejectInvalidTransport:       {"INVALID_TRANSPORT_TYPE", "invalid transport type"},
	RejectStaleConnection:        {"STALE_CONN", "stale connection"},
	RejectNoRDC:                  {"RDC_NOT_EXIST", "no such reliable datagram channel"},
	RejectInvalidGID:             {"INVALID_GID", "invalid GID"},
	RejectInvalidLID:             {"INVALID_LID", "invalid LID"},
	RejectInvalidSL:              {"INVALID_SL", "invalid service level"},
	RejectInvalidTrafficClass:    {"INVALID_TRAFFIC_CLASS", "invalid traffic class"},
	RejectInvalidHopLimit:        {"INVALID_HOP_LIMIT", "invalid hop limit"},
	RejectInvalidPacketRate:      {"INVALID_PACKET_RATE", "invalid packet rate"},
	RejectInvalidAltGID:          {"INVALID_ALT_GID", "invalid alternate GID"},
	RejectInvalidAltLID:          {"INVALID_ALT_LID", "invalid alternate LID"},
	RejectInvalidAltSL:           {"INVALID_ALT_SL", "invalid alternate service level"},
	RejectInvalidAltTrafficClass: {"INVALID_ALT_TRAFFIC_CLASS", "invalid alternate traffic class"},
	RejectInvalidAltHopLimit:     {"INVALID_ALT_HOP_LIMIT", "invalid alternate hop limit"},
	RejectInvalidAltPacketRate:   {"INVALID_ALT_PACKET_RATE", "invalid alternate packet rate"},
	RejectPortAndCMRedirect:      {"PORT_CM_REDIRECT", "redirected to another port and connection manager"},
	RejectPortRedirect:           {"PORT_REDIRECT", "redirected to another port"},
	RejectInvalidMTU:             {"INVALID_MTU", "invalid path MTU"},
	RejectResponderResources:     {"INSUFFICIENT_RESP_RESOURCES", "too few responder resources"},
	RejectConsumer:               {"CONSUMER_DEFINED", "refused by the program"},
	RejectInvalidRNRRetry:        {"INVALID_RNR_RETRY", "invalid RNR retry count"},
	RejectDuplicateCommID:        {"DUPLICATE_LOCAL_COMM_ID", "duplicate communication ID"},
	RejectInvalidClassVersion:    {"INVALID_CLASS_VERSION", "unsupported class version"},
	RejectInvalidFlowLabel:       {"INVALID_FLOW_LABEL", "invalid flow label"},
	RejectInvalidAltFlowLabel:    {"INVALID_ALT_FLOW_LABEL", "invalid alternate flow label"},
	RejectVendorOption:           {"VENDOR_OPTION_NOT_SUPPORTED", "unsupported vendor option"},
}

func (r RejectReason) known() bool { return int(r) < len(reasons) && reasons[r].name != "" }

// String describes r in a few words, such as "stale connection".
func (r RejectReason) String() string {
	if !r.known() {
		return fmt.Sprintf("unknown reason %d", uint16(r))
	}
	return reasons[r].words
}

// Name returns r as a kernel trace prints it, such as "REJ_STALE_CONN".
func (r RejectReason) Name() string {
	if !r.known() {
		return fmt.Sprintf("%#x", uint16(r))
	}
	return "REJ_" + reasons[r].name
}
