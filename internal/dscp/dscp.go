// Package dscp is the differentiated services code point as an option of a command.
package dscp

import (
	"errors"
	"strconv"
)

// Value is a code point from 0 to 63. As a flag or from JSON it takes no other.
type Value uint8

// TrafficClass returns the IPv4 TOS or the IPv6 traffic class, without ECN.
func (v Value) TrafficClass() uint8 { return uint8(v) << 2 }

// Set parses a decimal number, or a hexadecimal one after 0x.
func (v *Value) Set(text string) error {
	base := 10
	if len(text) > 2 && text[:2] == "0x" {
		text, base = text[2:], 16
	}
	n, err := strconv.ParseUint(text, base, 6)
	if err != nil {
		return errors.New("a DSCP is a number from 0 to 63, which is a TOS or traffic class divided by 4")
	}
	*v = Value(n)
	return nil
}

func (v Value) String() string { return strconv.Itoa(int(v)) }

// Type names the flag's argument.
func (Value) Type() string { return "n" }

// UnmarshalJSON takes a number.
func (v *Value) UnmarshalJSON(text []byte) error { return v.Set(string(text)) }
