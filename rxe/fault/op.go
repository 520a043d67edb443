package fault

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// kind is the finest class of packet that a rule can name: an opcode, or one of
// the constants.
type kind uint16

const (
	kindNak kind = 256 + iota
	kindRNR
	kindMalformed
	kindCM // the first CM message; the others follow in the order of their attributes

	kinds = kindCM + kind(mad.AttrAPR-mad.AttrREQ) + 1
)

// classify parses as much of a packet as it can into p.
func classify(p *roce.Packet, transport []byte) kind {
	if p.Parse(transport) != nil {
		return kindMalformed
	}
	switch {
	case p.Opcode == roce.Ack && p.Syndrome.IsRNR():
		return kindRNR
	case p.Opcode == roce.Ack && !p.Syndrome.IsAck():
		return kindNak
	case p.DestQP == roce.GSIQPN:
		if attr, err := mad.Peek(p.Payload); err == nil {
			return kindCM + kind(attr-mad.AttrREQ)
		}
	}
	return kind(p.Opcode)
}

// OpOf returns the name, for [Rule.Op], that selects packets of just this kind.
// transport runs from the BTH to the ICRC.
func OpOf(transport []byte) string { return classify(new(roce.Packet), transport).name() }

// name returns "" for a number that no packet is classed as.
func (k kind) name() string {
	switch {
	case k >= kindCM:
		return strings.ToLower((mad.AttrREQ + mad.Attribute(k-kindCM)).String())
	case k == kindMalformed:
		return "malformed"
	case k == kindRNR:
		return "rnr"
	case k == kindNak:
		return "nak"
	case k == kind(roce.Ack):
		return "ack"
	case roce.Opcode(k).Valid():
		return strings.ToLower(roce.Opcode(k).String())
	}
	return ""
}

// opcode returns the opcode of a kind that is neither a CM message nor malformed.
func (k kind) opcode() (roce.Opcode, bool) {
	if k == kindNak || k == kindRNR {
		return roce.Ack, true
	}
	return roce.Opcode(k), k < kindNak && roce.Opcode(k).Valid()
}

// is reports whether a name, in lower case, selects the kind.
func (k kind) is(name string) bool {
	op, ok := k.opcode()
	if name == k.name() || !ok {
		return name == k.name() || name == "cm" && k >= kindCM
	}
	traits := op.Traits()
	switch name {
	case "ack":
		return false
	case "send":
		return traits.Any(roce.IsSend)
	case "write":
		return traits.Any(roce.IsWrite)
	case "read":
		return traits.Any(roce.IsRead)
	case "read_response":
		return traits.Any(roce.IsRead) && traits.Any(roce.IsResponse)
	case "atomic":
		return traits.Any(roce.IsAtomic)
	case "request":
		return !traits.Any(roce.IsResponse) && op != roce.CNP
	case "response":
		return traits.Any(roce.IsResponse)
	}
	if n, err := strconv.ParseUint(name, 0, 8); err == nil {
		return roce.Opcode(n) == op
	}
	full := strings.ToLower(op.String())
	service, operation, _ := strings.Cut(full, "_")
	return name == full || name == service || name == operation
}

// opSet is the kinds that a rule selects.
type opSet [kinds]bool

// parseOps returns nil for an empty list, which selects everything.
func parseOps(list string) (*opSet, error) {
	if list == "" {
		return nil, nil
	}
	set := new(opSet)
	for word := range strings.SplitSeq(list, ",") {
		name, found := strings.ReplaceAll(strings.ToLower(word), "-", "_"), false
		for k := range kinds {
			if name != "" && k.is(name) {
				set[k], found = true, true
			}
		}
		if !found {
			return nil, fmt.Errorf("%q is no kind of packet; choose from %s", word, opNames())
		}
	}
	return set, nil
}

func opNames() string {
	var messages, operations []string
	for k := range kinds {
		if k >= kindCM {
			messages = append(messages, k.name())
		} else if name, ok := strings.CutPrefix(k.name(), "rc_"); ok {
			operations = append(operations, name)
		}
	}
	return "the CM messages " + strings.Join(messages, ", ") +
		"; ack, nak, rnr, cnp, malformed; the groups cm, rc, uc, ud, request, response, send, write, read, read_response, atomic" +
		"; an opcode's number; or its name, with or without rc_, uc_ or ud_: " + strings.Join(operations, ", ")
}
