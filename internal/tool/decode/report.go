package decode

import (
	"fmt"
	"strings"

	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
)

// Case judges the captures that have gone into a record. damage is why they could not be
// read to their ends, if they could not.
func (t *Totals) Case(name string, record *timeline.Record, damage error) report.Case {
	all := record.Totals
	c := report.Case{Name: name, Outcome: report.Passed, Record: record}
	c.Notes = []report.Note{{Label: "What was read", Text: strings.Join(t.Lines(), "\n"), Verbatim: true}}
	switch connections := plural.Count(all.Connections, "connection"); {
	case all.FailedConnections > 0:
		c.Outcome, c.Summary = report.Failed, fmt.Sprintf("%d of %s failed.", all.FailedConnections, connections)
	case all.Packets == 0:
		c.Outcome, c.Summary = report.Unreached, "There is no RoCEv2 packet."
	case all.Lost+all.Repeats+all.Problems > 0:
		c.Summary = "No connection failed, but not every packet was in order."
	default:
		c.Summary = fmt.Sprintf("Nothing went wrong in %s.", connections)
	}
	if damage != nil {
		c.Summary += fmt.Sprintf(" The end is missing: %v.", damage)
	}
	return c
}
