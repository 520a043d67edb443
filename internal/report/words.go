package report

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/dissect"
	"github.com/gorxe/gorxe/internal/escape"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/trace"
)

// The most bytes that are shown of a name, of a title, of a row's text and of a note.
const maxName, maxTitle, maxText, maxNote = 80, 120, 600, 32 << 10

// line makes s one printable line of about limit bytes at most.
func line(s string, limit int) string {
	if s = escape.Line(s[:min(len(s), limit+1)]); len(s) > limit {
		return strings.ToValidUTF8(s[:limit], "") + "…"
	}
	return s
}

// paragraph makes s printable, and leaves out its middle if it is long.
func paragraph(s string) string {
	if s = escape.Lines(s); len(s) > maxNote {
		return strings.ToValidUTF8(s[:maxNote/2]+"\n…\n"+s[len(s)-maxNote/2:], "")
	}
	return s
}

// describe returns a word or two for the ladder, and a line to go beside it.
func describe(r *timeline.Row) (label, text string) {
	switch f := r.Finding; {
	case r.Dissected != nil:
		label, text = packetLabel(r.Dissected), r.Dissected.String()
	case r.Event != nil:
		label, text = describeEvent(r.Event)
	case f != nil:
		label, text = string(f.Rule), fmt.Sprintf("checker's %s: %s%s", f.Severity, f.Message, times(f.Count))
	case r.Kind == timeline.KindBadExit:
		label, text = "exit", r.Note
	default:
		label, text = cmp.Or(string(r.Kind), "step"), r.Note
	}
	return line(label, maxName), line(text, maxText)
}

// account is the whole of a row in one line.
func account(r *timeline.Row) string {
	if r.Why != "" {
		return line(r.Why, maxText)
	}
	_, text := describe(r)
	if r.Entry.Lost {
		return "lost: " + text
	}
	return text
}

func times(n int) string {
	if n > 1 {
		return fmt.Sprintf(" (%d times)", n)
	}
	return ""
}

func packetLabel(p *dissect.Packet) string {
	switch {
	case p.CM != nil:
		return p.CM.Attribute().String()
	case p.CutCM != 0:
		return p.CutCM.String()
	case !p.HasBTH:
		return "UDP"
	case p.Opcode == roce.Ack && p.Syndrome.IsRNR():
		return "RNR NAK"
	case p.Opcode == roce.Ack && p.Syndrome.IsNak():
		return "NAK"
	case p.Opcode == roce.Ack:
		return "ACK"
	}
	return strings.NewReplacer("RC_", "", "RDMA_", "", "_ONLY", "").Replace(p.Opcode.String())
}

// describeEvent writes QP numbers as packets do, in hexadecimal.
func describeEvent(e *trace.Event) (label, text string) {
	qp, detail := fmt.Sprintf("QP %#x", e.QPN), ""
	if e.Detail != "" {
		detail = ": " + e.Detail
	}
	switch e.Name {
	case trace.CMEventHandler:
		if text = fmt.Sprintf("%v got the CM event %s", e.Object, e.Status); e.Code != 0 {
			text += fmt.Sprintf(", status %d", e.Code)
		}
		return e.Status, text
	case trace.CMDisconnect:
		return "disconnect", fmt.Sprintf("%v disconnects", e.Object)
	case trace.CMIDDestroy:
		return "destroy ID", fmt.Sprintf("%v is destroyed", e.Object)
	case trace.WCError:
		return e.Status, fmt.Sprintf("a completion of %s failed%s", qp, cmp.Or(detail, ": "+e.Status))
	case trace.QPState:
		return "QP " + e.State, fmt.Sprintf("%s went from %s to %s%s", qp, e.Previous, e.State, detail)
	case trace.QPRetry:
		return "retry", qp + " sends again" + detail
	case trace.PacketDrop:
		if text = "dropped a packet"; e.Src.IsValid() {
			text += fmt.Sprintf(" from %v to %v", e.Src.Addr(), e.Dst.Addr())
		}
		if e.QPN != 0 {
			text += ", " + qp
		}
		return "dropped", text + detail
	case trace.AsyncEvent:
		return e.Status, "asynchronous event " + e.Status + detail
	case trace.PortState:
		return "port " + e.State, fmt.Sprintf("the port of %s is %s%s", e.Device, e.State, detail)
	case trace.GIDAdd:
		return "GID added", fmt.Sprintf("GID %d of %s is %v, on %s", e.Code, e.Device, e.Src.Addr(), e.Detail)
	case trace.GIDDelete:
		return "GID deleted", fmt.Sprintf("GID %d of %s, %v, is gone", e.Code, e.Device, e.Src.Addr())
	case trace.DeviceRemoval:
		return "removed", e.Device + " is gone" + detail
	case trace.ObjectDestroy:
		if e.Object.Kind == trace.KindQP {
			return "destroy QP", fmt.Sprintf("%s is destroyed in state %s, with %s and %s outstanding", qp, e.State, count(e.Sends, "send"), count(e.Recvs, "receive"))
		}
	}
	return string(e.Name), e.String()
}

// count is a number with separators, and its noun.
func count(n int, thing string) string { return number(n) + " " + noun(n, thing) }

func noun(n int, thing string) string {
	_, word, _ := strings.Cut(plural.Count(n, thing), " ")
	return word
}

func number(n int) string {
	s := strconv.Itoa(n)
	for i := len(s) - 3; i > 0; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

func size(bytes int) string {
	value, unit := float64(bytes), "B"
	for _, larger := range []string{"kB", "MB", "GB", "TB"} {
		if value >= 999.5 {
			value, unit = value/1000, larger
		}
	}
	return fmt.Sprintf("%.3g %s", value, unit)
}

func span(d time.Duration) string {
	switch {
	case d >= 100*time.Second:
		return d.Round(time.Second).String()
	case d >= 999500*time.Microsecond:
		return fmt.Sprintf("%.3g s", d.Seconds())
	case d >= 999500*time.Nanosecond:
		return fmt.Sprintf("%.3g ms", d.Seconds()*1e3)
	}
	return fmt.Sprintf("%.3g µs", d.Seconds()*1e6)
}

// describeCounts sums up entries that lasted d.
func describeCounts(c timeline.Counts, d time.Duration) string {
	var parts []string
	if c.Packets > 0 {
		parts = append(parts, count(c.Packets, "packet"), size(c.Bytes))
	}
	for _, part := range []struct {
		n    int
		text string
	}{
		{c.Lost, number(c.Lost) + " lost"}, {c.Repeats, number(c.Repeats) + " sent again"},
		{c.Problems, count(c.Problems, "other problem")}, {c.Events, count(c.Events, "event")},
	} {
		if part.n > 0 {
			parts = append(parts, part.text)
		}
	}
	return strings.Join(parts, ", ") + " in " + span(d)
}
