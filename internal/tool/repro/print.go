package repro

import (
	"fmt"
	"io"
	"strings"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	textWidth  = 100
	labelWidth = 10
)

// Verdict sums the run up in a few words.
func (r *Result) Verdict() string {
	seen := "no symptom"
	if r.SymptomSeen {
		seen = "symptom seen"
	}
	switch {
	case r.Error != "":
		return "FAILED to run"
	case !r.AsExpected:
		return seen + ", NOT as expected"
	}
	return seen + ", as expected"
}

// Account returns what the program saw, and why it stopped if it did.
func (r *Result) Account() string { return strings.TrimSpace(r.Observed + " " + r.Error) }

// Print tells the run's story: a ladder between the hosts, what the program saw,
// the cause and the fix.
func (r *Result) Print(w io.Writer) error {
	var b strings.Builder
	s := r.scenario
	fmt.Fprintf(&b, "%s (%s, %s lab): %s\nFrom: %s\n\n", s.Name, r.Variant, r.Lab, s.Summary, s.Origin)
	r.drawLadder(timeline.NewLadder(&b))
	b.WriteString("\n")

	paragraph(&b, "Result", r.Verdict()+". "+r.Account())
	for _, f := range r.Findings {
		if isError(f) {
			paragraph(&b, "Checker", fmt.Sprintf("%s: %s.", f.Rule, f.Message))
		}
	}
	paragraph(&b, "Cause", s.Cause)
	paragraph(&b, "Fix", s.Fix)
	paragraph(&b, "Inferred", s.Inferred)
	_, err := io.WriteString(w, b.String())
	return err
}

// PrintTrace writes the affected host's events as the kernel's trace file has
// them: the seconds since the first, and the tracepoint's text.
func (r *Result) PrintTrace(w io.Writer) error {
	var b strings.Builder
	for _, e := range r.Trace {
		fmt.Fprintf(&b, "%10.6f: %v\n", e.Time.Sub(r.Trace[0].Time).Seconds(), e)
	}
	_, err := io.WriteString(w, b.String())
	return err
}

// paragraph wraps text beside a label.
func paragraph(b *strings.Builder, label, text string) {
	line := fmt.Sprintf("%-*s", labelWidth-1, label+":")
	for word := range strings.FieldsSeq(text) {
		if len(line)+1+len(word) > textWidth {
			fmt.Fprintln(b, line)
			line = strings.Repeat(" ", labelWidth-1)
		}
		line += " " + word
	}
	fmt.Fprintln(b, line)
}

func (r *Result) drawLadder(l *timeline.Ladder) {
	labels, record := r.objectLabels(), r.stage.timeline
	record.Draw(l, record.Entries(), func(e *timeline.Entry, p *dissect.Packet) string {
		switch {
		case e.Lost:
			return packetText(p) + ", lost"
		case p != nil:
			return packetText(p)
		case e.Event == nil || !r.worthShowing(e.Host, *e.Event):
			return e.Note
		case labels[e.Event.Object] != "":
			return labels[e.Event.Object] + "  " + eventText(*e.Event)
		}
		return eventText(*e.Event)
	})
}

// objectLabels returns the labels of the affected host's IDs.
func (r *Result) objectLabels() map[trace.Object]string {
	labels := map[trace.Object]string{}
	for _, e := range r.Trace {
		if label := r.stage.labels[e.Dst]; label != "" {
			labels[e.Object] = label
		}
	}
	return labels
}

// worthShowing leaves out the events that the arrows and notes already tell.
func (r *Result) worthShowing(host string, e trace.Event) bool {
	switch {
	case host != r.scenario.affected:
		return false
	case r.scenario.everyCMEvent:
		return e.Name.IsCM()
	case e.Name == trace.CMEventHandler:
		return e.Status != cm.EventAddrResolved.String() && e.Status != cm.EventRouteResolved.String() &&
			e.Status != cm.EventConnectRequest.String()
	}
	return e.Name == trace.CMQPDestroy || e.Name == trace.CMIDDestroy || e.Name == trace.ModifyAfterDestroy
}

// eventText is an event's name and the fields that change from line to line.
func eventText(e trace.Event) string {
	text := string(e.Name)
	switch e.Name {
	case trace.CMEventHandler:
		return text + " " + e.Status + " " + e.Detail
	case trace.CMEventDone:
		return text + " " + e.Status
	}
	if e.State != "" {
		text += " state=" + e.State
	}
	if e.Status != "" {
		text += " status=" + e.Status
	}
	if e.QPN != 0 {
		text += fmt.Sprintf(" qp_num=%d", e.QPN)
	}
	return text
}

// packetText names a packet, without the fields that play no part in any incident.
func packetText(p *dissect.Packet) string {
	switch m := p.CM.(type) {
	case nil:
		return p.Opcode.String()
	case *mad.REQ:
		return fmt.Sprintf("REQ from QP %d", m.QPN)
	case *mad.REP:
		return fmt.Sprintf("REP from QP %d", m.QPN)
	case *mad.REJ:
		return fmt.Sprintf("REJ, reason %d: %v", int(m.Reason), m.Reason)
	default:
		return m.Attribute().String()
	}
}
