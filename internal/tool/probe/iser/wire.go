package iser

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/tool/probe/scsi"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
	"github.com/gorxe/gorxe/rxe"
)

var be = binary.BigEndian

const (
	iserHeaderSize = 28
	headersSize    = iserHeaderSize + 48
	maxSegment     = 8192
	noTag          = 0xffffffff

	iserControl = 0x10
	iserReadKey = 0x04
)

// iSCSI's opcodes and flags.
const (
	opNopOut         = 0x00
	opCommand        = 0x01
	opLogin          = 0x03
	opLogout         = 0x06
	opNopIn          = 0x20
	opResponse       = 0x21
	opLoginResponse  = 0x23
	opLogoutResponse = 0x26
	opAsync          = 0x32
	opReject         = 0x3f
	immediate        = 0x40

	flagFinal          = 0x80
	flagsSimpleRead    = flagFinal | 0x40 | 1
	flagsToFullFeature = flagFinal | 1<<2 | 3
)

// pdu is an iSER header, an iSCSI header and the data, without padding.
type pdu []byte

func (p pdu) header() []byte   { return p[iserHeaderSize:headersSize] }
func (p pdu) data() []byte     { return p[headersSize:] }
func (p pdu) op() byte         { return p.header()[0] & 0x3f }
func (p pdu) tag() uint32      { return be.Uint32(p.header()[16:]) }
func (p pdu) statSN() uint32   { return be.Uint32(p.header()[24:]) }
func (p pdu) expCmdSN() uint32 { return be.Uint32(p.header()[28:]) }
func (p pdu) maxCmdSN() uint32 { return be.Uint32(p.header()[32:]) }

// before compares sequence numbers, which wrap.
func before(a, b uint32) bool { return int32(a-b) < 0 }

func newPDU(op, flags byte, keys []string) pdu {
	p := pdu{headersSize - 1: 0}
	for _, pair := range keys {
		p = append(append(p, pair...), 0)
	}
	p[0], p.header()[0], p.header()[1] = iserControl, op, flags
	be.PutUint32(p.header()[4:], uint32(len(p.data())))
	return append(p, make([]byte, -len(p)&3)...)
}

func (p pdu) setCommand(c scsi.Command, to rxe.Remote) {
	p[0] |= iserReadKey
	be.PutUint32(p[16:], to.RKey)
	be.PutUint64(p[20:], to.Addr)
	copy(p.header()[8:], c.LUN[:])
	be.PutUint32(p.header()[20:], uint32(c.Length))
	copy(p.header()[32:], c.CDB[:])
}

func parsePDU(b []byte) (pdu, error) {
	if len(b) < headersSize || b[0]&0xf0 != iserControl {
		return nil, ulp.Malformed("a message of %d bytes is not an iSER control PDU", len(b))
	}
	// The top byte counts additional headers, which no response has.
	length := be.Uint32(b[iserHeaderSize+4:])
	if have := len(b) - headersSize; uint64(length) > uint64(have) {
		return nil, ulp.Malformed("an iSCSI PDU announces %d bytes of data and has %d", length, have)
	}
	return b[:headersSize+length], nil
}

// loginKeys offers every operational key, which leaves the target none to propose.
func loginKeys(initiator, target string) []string {
	return []string{
		"InitiatorName=" + initiator, "TargetName=" + target, "SessionType=Normal",
		"RDMAExtensions=Yes", "HeaderDigest=None", "DataDigest=None",
		fmt.Sprint("InitiatorRecvDataSegmentLength=", maxSegment), fmt.Sprint("TargetRecvDataSegmentLength=", maxSegment),
		"MaxConnections=1", "ErrorRecoveryLevel=0", "DefaultTime2Wait=0", "DefaultTime2Retain=0",
		"InitialR2T=Yes", "ImmediateData=No", "MaxOutstandingR2T=1", "MaxBurstLength=262144", "FirstBurstLength=65536",
		"DataPDUInOrder=Yes", "DataSequenceInOrder=Yes", "IFMarker=No", "OFMarker=No",
	}
}

// needsAnswer reports whether a key of the target's is a proposal, and so neither
// an answer to our offer nor a declaration.
func needsAnswer(key string, offer []string) bool {
	declared := []string{"TargetAlias", "TargetAddress", "TargetPortalGroupTag", "MaxRecvDataSegmentLength", "MaxOutstandingUnexpectedPDUs"}
	return !slices.Contains(declared, key) && !slices.ContainsFunc(offer, func(pair string) bool { return strings.HasPrefix(pair, key+"=") })
}

// parseLogin returns the key=value pairs of a login response, and whether it is the last.
func parseLogin(p pdu, initiator, target string) (pairs []string, done bool, err error) {
	pairs = strings.FieldsFunc(string(p.data()), func(r rune) bool { return r == 0 })
	if status := be.Uint16(p.header()[36:]); status != 0 {
		return nil, false, loginRefusal(status, pairs, initiator, target)
	}
	if i := slices.IndexFunc(pairs, func(pair string) bool { return !strings.Contains(pair, "=") }); i >= 0 {
		return nil, false, ulp.Malformed("the iSCSI login response has %.40q in place of key=value", pairs[i])
	}
	const transitToFullFeature = flagFinal | 3
	return pairs, p.header()[1]&transitToFullFeature == transitToFullFeature, nil
}

func loginRefusal(status uint16, pairs []string, initiator, target string) error {
	moved := "the target has moved"
	for _, pair := range pairs {
		if address, ok := strings.CutPrefix(pair, "TargetAddress="); ok {
			moved = fmt.Sprintf("the target has moved to %.80q; probe it there", address)
		}
	}
	words := cmp.Or(map[uint16]string{
		0x101: moved,
		0x102: moved,
		0x200: "the target found fault with the request",
		0x201: "the target demands authentication, which the probe does not offer",
		0x202: fmt.Sprintf("initiator %q is not authorized for this target", initiator),
		0x203: fmt.Sprintf("no target %q here, or none that initiator %q may see", target, initiator),
		0x204: "the target has been removed",
		0x205: "the target does not support this version of iSCSI",
		0x206: "the target has too many connections",
		0x207: "the target misses a parameter",
		0x209: "the target does not support this type of session",
		0x300: "the target has failed",
		// Linux says this of a name that it does not know.
		0x301: fmt.Sprintf("no target %q is in service on this portal", target),
		0x302: "the target is out of resources",
	}[status], "unknown status")
	return fmt.Errorf("iSCSI login rejected: %s (status %d/%d)", words, status>>8, status&0xff)
}

func parseResponse(p pdu) (scsi.Reply, error) {
	if code := p.header()[2]; code != 0 {
		return scsi.Reply{}, fmt.Errorf("the iSCSI target failed to run the command (response %#02x)", code)
	}
	reply := scsi.Reply{Status: p.header()[3]}
	if data := p.data(); len(data) > 0 {
		if len(data) < 2 || int(be.Uint16(data)) > len(data)-2 {
			return scsi.Reply{}, ulp.Malformed("the sense data is longer than its iSCSI response")
		}
		reply.Sense = data[2:][:be.Uint16(data)]
	}
	return reply, nil
}

// parseAsync reports whether an asynchronous message asks for a logout, and fails
// on one that ends the session.
func parseAsync(p pdu) (logOut bool, err error) {
	const requestLogout, dropConnection, dropSession = 1, 2, 3
	event := p.header()[36]
	if event == dropConnection || event == dropSession {
		return false, errors.New("the iSCSI target is dropping the session")
	}
	return event == requestLogout, nil
}
