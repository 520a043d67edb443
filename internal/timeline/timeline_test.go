package timeline

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestWhichPacketsWereLost(t *testing.T) {
	// A script has >x for a packet x from a to b, <x for its arrival, ?x for one to
	// a stranger, and . for Stop. In the result, a lost packet is in capitals.
	for script, want := range map[string]string{
		">p <p >q":             "p Q",
		">p >q <q <p":          "p q",
		">p >p <p":             "P p",
		">p >p <p <p":          "p p",
		">p <p <p >p":          "p P",
		"?p":                   "p",
		">p . <p":              "p",
		">p . >p <p":           "P",
		">p >q >r >s <p <q":    "q R S",
		">p >q >r >p >s <p":    "R p S",
		">p >q >p >r >s >t <t": "R S t",
	} {
		record, atB := New(3), roce.MAC{2}
		a, b := record.Tap("a", roce.MAC{1}), record.Tap("b", atB)
		for word := range strings.FieldsSeq(script) {
			p := link.Packet{Header: roce.Header{SrcMAC: roce.MAC{1}, DstMAC: atB}, Data: []byte(word[1:])}
			switch word[0] {
			case '?':
				p.Header.DstMAC = roce.MAC{3}
				fallthrough
			case '>':
				a(link.Record{Direction: link.Sent, Packet: p})
			case '<':
				b(link.Record{Direction: link.Received, Packet: p})
			default:
				record.Stop()
			}
		}
		var got []string
		for _, e := range record.Entries() {
			name := string(e.Packet.Data)
			if e.Lost {
				name = strings.ToUpper(name)
			}
			got = append(got, name)
		}
		if fmt.Sprint(got) != "["+want+"]" || len(record.inFlight) > 3 {
			t.Errorf("%s gives %v with %d in flight, want %s", script, got, len(record.inFlight), want)
		}
	}
}

func TestRestartForgetsEntriesButNotHosts(t *testing.T) {
	record := New(2)
	a := record.Tap("a", roce.MAC{1})
	sent := link.Record{Direction: link.Sent, Packet: link.Packet{Header: roce.Header{DstMAC: roce.MAC{1}}, Data: []byte("p")}}
	for range 3 {
		a(sent)
	}
	record.Stop()
	record.Restart()
	record.Note("a", "again")
	a(sent)
	if e := record.Entries(); len(e) != 2 || e[0].IsPacket() || e[0].Note != "again" || e[1].To != "a" || e[1].Lost {
		t.Errorf("got %+v", e)
	}
}

func TestPacketsFromSendersWithoutATap(t *testing.T) {
	record := New(4)
	own := roce.MAC{1}
	a := record.Tap("a", own)
	for _, from := range []roce.MAC{own, {9}} { // another program of the host's daemon, and a stranger
		a(link.Record{Direction: link.Received, Packet: link.Packet{Header: roce.Header{SrcMAC: from, DstMAC: own}, Data: []byte("p")}})
	}
	if e := record.Entries(); len(e) != 2 || e[0].Host != "a" || e[1].Host != "" || e[1].To != "a" {
		t.Errorf("got %+v", e)
	}
}
