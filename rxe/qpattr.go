package rxe

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gorxe/gorxe/roce"
)

// State is the state of a [QP].
type State uint8

// The states of a QP.
const (
	StateReset State = 0
	StateInit  State = 1 // receives may be posted
	StateRTR   State = 2 // ready to receive
	StateRTS   State = 3 // ready to send
	StateSQD   State = 4 // send queue drain: no new request starts
	// StateSQE follows a send error on a UC or UD QP. Sends are flushed and
	// receives go on, until the QP is moved back to RTS.
	StateSQE   State = 5
	StateError State = 6 // every request is flushed
)

var stateNames = map[State]string{
	StateReset: "RESET", StateInit: "INIT", StateRTR: "RTR", StateRTS: "RTS", StateSQD: "SQD", StateSQE: "SQE", StateError: "ERR",
}

// String returns the verbs name, such as "RTS".
func (s State) String() string { return nameOf(stateNames, s) }

// QPAttr holds the attributes of a [QP]. A [QPAttrMask] says which count.
type QPAttr struct {
	State State
	// Cause, if set in a move to StateError, is the reason that flushed requests give.
	Cause error
	// CurState is the state that the QP must be in for the change to be made.
	CurState State
	// NotifyDrained asks for [EventSQDrained] after the move to SQD.
	NotifyDrained bool
	// Access is the remote operations that the QP allows.
	Access Access
	// PKeyIndex must be 0, and Port 0 or 1.
	PKeyIndex, Port int
	QKey            uint32

	AH      AHAttr
	PathMTU roce.MTU
	DestQP  uint32
	// SQPSN is the first sequence number to send, and RQPSN the first to expect.
	SQPSN, RQPSN roce.PSN

	// Timeout is the wait for an acknowledgement, at least 4 ms, or 0 for ever.
	Timeout roce.Timeout
	// RetryCount, 0 to 7, is how often a packet is sent again after a timeout or a
	// sequence NAK.
	RetryCount int
	// RNRRetry, 0 to 7, is how often after an RNR NAK. 7 means for ever.
	RNRRetry int
	// MinRNRTimer is the wait that this QP's RNR NAKs ask for.
	MinRNRTimer roce.RNRTimer
	// MaxRdAtomic limits the READs and atomics that the QP has in flight, and
	// MaxDestRdAtomic those that it takes from its peer.
	MaxRdAtomic, MaxDestRdAtomic int
}

// QPAttrMask is a set of the fields of [QPAttr].
type QPAttrMask uint32

// The fields of [QPAttr].
const (
	AttrState           QPAttrMask = 1 << 0
	AttrCurState        QPAttrMask = 1 << 1
	AttrNotifyDrained   QPAttrMask = 1 << 2
	AttrAccess          QPAttrMask = 1 << 3
	AttrPKeyIndex       QPAttrMask = 1 << 4
	AttrPort            QPAttrMask = 1 << 5
	AttrQKey            QPAttrMask = 1 << 6
	AttrAH              QPAttrMask = 1 << 7
	AttrPathMTU         QPAttrMask = 1 << 8
	AttrTimeout         QPAttrMask = 1 << 9
	AttrRetryCount      QPAttrMask = 1 << 10
	AttrRNRRetry        QPAttrMask = 1 << 11
	AttrRQPSN           QPAttrMask = 1 << 12
	AttrMaxRdAtomic     QPAttrMask = 1 << 13
	AttrMinRNRTimer     QPAttrMask = 1 << 15
	AttrSQPSN           QPAttrMask = 1 << 16
	AttrMaxDestRdAtomic QPAttrMask = 1 << 17
	AttrDestQP          QPAttrMask = 1 << 20
)

var attrNames = []string{
	"State", "CurState", "NotifyDrained", "Access", "PKeyIndex", "Port", "QKey", "AH", "PathMTU", "Timeout",
	"RetryCount", "RNRRetry", "RQPSN", "MaxRdAtomic", "an alternate path", "MinRNRTimer", "SQPSN", "MaxDestRdAtomic",
	"a path migration state", "new capacities", "DestQP",
}

// String lists the fields in the set.
func (m QPAttrMask) String() string { return strings.Join(flagNames(uint32(m), attrNames), ", ") }

// transition returns the attributes that a change of state needs and those that
// it takes besides, or false if it is not legal.
func transition(t QPType, from, to State) (required, optional QPAttrMask, legal bool) {
	// pick returns what is common to all types and what is special to t.
	pick := func(all, connected, reliable, datagram QPAttrMask) QPAttrMask {
		switch t {
		case RC:
			return all | connected | reliable
		case UC:
			return all | connected
		default:
			return all | datagram
		}
	}
	const retrying = AttrTimeout | AttrRetryCount | AttrRNRRetry | AttrMaxRdAtomic
	initial := pick(AttrPKeyIndex|AttrPort, AttrAccess, 0, AttrQKey)
	sending := pick(AttrCurState, AttrAccess, AttrMinRNRTimer, AttrQKey)
	switch [2]State{from, to} {
	case [2]State{from, StateReset}:
		return 0, 0, true
	case [2]State{from, StateError}:
		return 0, 0, from != StateReset
	case [2]State{StateReset, StateInit}:
		if t == GSI {
			return initial &^ AttrPort, AttrPort, true
		}
		return initial, 0, true
	case [2]State{StateInit, StateInit}:
		return 0, initial, true
	case [2]State{StateInit, StateRTR}:
		return pick(0, AttrAH|AttrPathMTU|AttrDestQP|AttrRQPSN, AttrMaxDestRdAtomic|AttrMinRNRTimer, 0), initial &^ AttrPort, true
	case [2]State{StateRTR, StateRTS}:
		return pick(AttrSQPSN, 0, retrying, 0), sending, true
	case [2]State{StateRTS, StateRTS}, [2]State{StateSQD, StateRTS}, [2]State{StateSQE, StateRTS}:
		return 0, sending, true
	case [2]State{StateRTS, StateSQD}:
		return 0, AttrNotifyDrained, true
	case [2]State{StateSQD, StateSQD}:
		return 0, pick(AttrPKeyIndex, AttrAH|AttrAccess, AttrPort|retrying|AttrMaxDestRdAtomic|AttrMinRNRTimer, AttrQKey), true
	}
	return 0, 0, false
}

// checkValues checks the attributes in mask against their ranges.
func (a *QPAttr) checkValues(mask QPAttrMask) error {
	for _, f := range []struct {
		field      QPAttrMask
		value, max int64
	}{
		{AttrPKeyIndex, int64(a.PKeyIndex), 0},
		{AttrPort, int64(a.Port), 1},
		{AttrDestQP, int64(a.DestQP), maxQPN},
		{AttrTimeout, int64(a.Timeout), 31},
		{AttrRetryCount, int64(a.RetryCount), 7},
		{AttrRNRRetry, int64(a.RNRRetry), 7},
		{AttrMinRNRTimer, int64(a.MinRNRTimer), 31},
		{AttrMaxRdAtomic, int64(a.MaxRdAtomic), MaxRdAtomic},
		{AttrMaxDestRdAtomic, int64(a.MaxDestRdAtomic), MaxRdAtomic},
	} {
		if mask&f.field != 0 && (f.value < 0 || f.value > f.max) {
			return fmt.Errorf("%v is %d, and must be between 0 and %d", f.field, f.value, f.max)
		}
	}
	switch {
	case mask&AttrPathMTU != 0 && !a.PathMTU.Valid():
		return fmt.Errorf("PathMTU is %d, and must be 256, 512, 1024, 2048 or 4096", a.PathMTU)
	case mask&AttrAccess != 0 && a.Access&^accessKnown != 0:
		return fmt.Errorf("Access has the unknown flags %v", a.Access&^accessKnown)
	case mask&AttrAH != 0 && a.AH.Dest.IsMulticast():
		return errors.New("a connected QP cannot have a multicast Dest")
	}
	return nil
}

// merge copies the attributes in mask from b.
func (a *QPAttr) merge(b *QPAttr, mask QPAttrMask) {
	copyIf(mask&AttrNotifyDrained, &a.NotifyDrained, b.NotifyDrained)
	copyIf(mask&AttrAccess, &a.Access, b.Access)
	copyIf(mask&AttrPort, &a.Port, 1)
	copyIf(mask&AttrQKey, &a.QKey, b.QKey)
	copyIf(mask&AttrAH, &a.AH, b.AH)
	copyIf(mask&AttrPathMTU, &a.PathMTU, b.PathMTU)
	copyIf(mask&AttrDestQP, &a.DestQP, b.DestQP)
	copyIf(mask&AttrTimeout, &a.Timeout, b.Timeout)
	copyIf(mask&AttrRetryCount, &a.RetryCount, b.RetryCount)
	copyIf(mask&AttrRNRRetry, &a.RNRRetry, b.RNRRetry)
	copyIf(mask&AttrMinRNRTimer, &a.MinRNRTimer, b.MinRNRTimer)
	copyIf(mask&AttrMaxRdAtomic, &a.MaxRdAtomic, b.MaxRdAtomic)
	copyIf(mask&AttrMaxDestRdAtomic, &a.MaxDestRdAtomic, b.MaxDestRdAtomic)
}

func copyIf[T comparable](field QPAttrMask, dst *T, value T) {
	if field != 0 {
		*dst = value
	}
}
