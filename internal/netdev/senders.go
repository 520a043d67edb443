package netdev

import (
	"fmt"
	"strings"
)

// Sender is a packet socket that only sends, as a gorxe has on its interface.
type Sender struct {
	Index int
	UID   uint32
}

// Senders finds them in the text of /proc/net/packet.
func Senders(table string) (senders []Sender) {
	for line := range strings.Lines(table) {
		var s Sender
		var protocol, skip string
		_, err := fmt.Sscan(line, &skip, &skip, &skip, &protocol, &s.Index, &skip, &skip, &s.UID)
		if err == nil && protocol == "0000" && s.Index > 0 {
			senders = append(senders, s)
		}
	}
	return senders
}
