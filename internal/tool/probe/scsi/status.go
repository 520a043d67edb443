package scsi

import (
	"cmp"
	"fmt"
)

const (
	statusGood           = 0x00
	statusCheckCondition = 0x02

	keyIllegalRequest = 0x5
	keyUnitAttention  = 0x6
)

var statuses = map[byte]string{
	0x02: "check condition, with no sense data",
	0x08: "the unit is busy",
	0x18: "another initiator has reserved the unit",
	0x28: "the task set is full",
	0x30: "an auto contingent allegiance is active",
	0x40: "the task was aborted",
}

var senseKeys = [16]string{
	"no sense", "recovered error", "not ready", "medium error", "hardware error", "illegal request",
	"unit attention", "data protect", "blank check", "vendor specific", "copy aborted", "aborted command",
	"reserved sense key", "volume overflow", "miscompare", "completed",
}

// senseCodes has the additional sense codes that a read can meet.
var senseCodes = map[byte]string{
	0x04: "the unit is not ready",
	0x08: "the unit cannot be reached",
	0x11: "unrecovered read error",
	0x20: "unknown command",
	0x21: "block address out of range",
	0x24: "invalid field in the command",
	0x25: "no such logical unit",
	0x29: "power on or reset",
	0x3a: "no medium",
	0x44: "internal target failure",
}

// statusError is a command's failure.
type statusError struct {
	status               byte
	hasSense             bool
	key, code, qualifier byte
}

func parseStatus(r Reply) *statusError {
	e, sense := &statusError{status: r.Status}, r.Sense
	switch {
	case r.Status != statusCheckCondition || len(sense) < 4:
	case sense[0]&0x7e == 0x72: // descriptor format
		e.hasSense, e.key, e.code, e.qualifier = true, sense[1]&0xf, sense[2], sense[3]
	case sense[0]&0x7e == 0x70: // fixed format
		e.hasSense, e.key = true, sense[2]&0xf
		if len(sense) >= 14 {
			e.code, e.qualifier = sense[12], sense[13]
		}
	}
	return e
}

func (e *statusError) Error() string {
	if !e.hasSense {
		return cmp.Or(statuses[e.status], fmt.Sprintf("status %#02x", e.status))
	}
	words := senseKeys[e.key]
	if code, ok := senseCodes[e.code]; ok {
		words += ": " + code
	}
	return fmt.Sprintf("%s (sense %x/%02x/%02x)", words, e.key, e.code, e.qualifier)
}
