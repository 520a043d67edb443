// Package verdict sums up what the programs of a run did with their devices, and says
// whether that passes a check. A run that tested nothing does not.
package verdict

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/gorxe/gorxe/internal/check"
	"github.com/gorxe/gorxe/internal/escape"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/internal/timeline"
)

const (
	// MaxProcesses bounds the processes of a tally. Those that ended first make room.
	MaxProcesses = 256
	// maxUnpaired bounds the connections whose other end is awaited.
	maxUnpaired = 4096
	// maxShown bounds the processes that are printed.
	maxShown = 16
)

// Tally is what happened under one gorxe exec, or under several. It can travel as JSON.
type Tally struct {
	// Devices counts the devices that programs have opened.
	Devices int `json:"devices"`
	// Connections counts the pairs of RC and UC QPs. Unpaired has those of which one end was seen.
	Connections int   `json:"connections"`
	Unpaired    []End `json:"unpaired,omitzero"`
	// Sent and Received count packets.
	Sent     uint64 `json:"packets_sent"`
	Received uint64 `json:"packets_received"`
	Rules    []Rule `json:"rules,omitzero"`
	check.Result
	// Unchecked has a sentence for each program that was not checked to its end.
	Unchecked []string `json:"unchecked,omitzero"`
	// FirstFailure is a flush only if no completion has failed otherwise.
	FirstFailure *Completion `json:"first_failed_completion,omitzero"`
	Processes    []Process   `json:"processes,omitzero"`
	// Others has the command lines of processes that ran without a device when a run was cut short.
	Others []string `json:"other_processes,omitzero"`
}

// End is a QP's number and that of its peer.
type End [2]uint32

// Connect counts the connection of a QP, unless its other end has been counted.
func (t *Tally) Connect(e End) {
	t.Connections++
	t.pair(e)
}

func (t *Tally) pair(e End) {
	if i := slices.Index(t.Unpaired, End{e[1], e[0]}); i >= 0 {
		t.Connections--
		t.Unpaired = slices.Delete(t.Unpaired, i, i+1)
		return
	}
	t.Unpaired = append(t.Unpaired[max(len(t.Unpaired)+1-maxUnpaired, 0):], e)
}

// Process returns the entry of a process, which it adds if there is none.
func (t *Tally) Process(o Owner) *Process {
	if i := slices.IndexFunc(t.Processes, func(p Process) bool { return p.Owner == o }); i >= 0 {
		return &t.Processes[i]
	}
	if len(t.Processes) >= MaxProcesses {
		i := max(slices.IndexFunc(t.Processes, func(p Process) bool { return !p.Running }), 0)
		t.Processes = slices.Delete(t.Processes, i, i+1)
	}
	t.Processes = append(t.Processes, Process{Owner: o})
	return &t.Processes[len(t.Processes)-1]
}

// AddOther adds a running process to Others, unless it is among Processes or there is no room.
func (t *Tally) AddOther(pid int, command string) {
	const longest = 200
	if len(t.Others) < maxShown && !slices.ContainsFunc(t.Processes, func(p Process) bool { return p.PID == pid && p.Running }) {
		t.Others = append(t.Others, escape.Line(fmt.Sprintf("%.*s", longest, command)))
	}
}

// Add adds the tally of programs that ran on host, and shares no memory that either may change.
func (t *Tally) Add(host string, other Tally) {
	t.Devices, t.Connections = t.Devices+other.Devices, t.Connections+other.Connections
	t.Sent, t.Received = t.Sent+other.Sent, t.Received+other.Received
	for _, e := range other.Unpaired {
		t.pair(e)
	}
	for _, r := range other.Rules {
		r.Host = cmp.Or(r.Host, host)
		t.Rules = append(t.Rules, r)
	}
	t.Result.Add(host, other.Result)
	t.Unchecked = append(t.Unchecked, other.Unchecked...)
	if c := other.FirstFailure; c != nil && c.Before(t.FirstFailure) {
		first := *c
		first.Host, t.FirstFailure = cmp.Or(c.Host, host), &first
	}
	for _, p := range other.Processes {
		p.Host, p.Waits, p.Holds = cmp.Or(p.Host, host), slices.Clone(p.Waits), slices.Clone(p.Holds)
		*t.Process(p.Owner) = p
	}
}

// Problems returns why the run fails a check, whatever its programs returned.
func (t *Tally) Problems() (problems []string) {
	if t.Errors > 0 {
		problems = append(problems, "the checker found "+plural.Count(t.Errors, "error"))
	}
	problems = append(problems, t.Unchecked...)
	if t.Devices == 0 && len(t.Unchecked) == 0 {
		problems = append(problems, "no program opened an RDMA device, so nothing was tested")
	}
	for _, r := range t.Rules {
		if r.Hits == 0 {
			problems = append(problems, escape.Line(fmt.Sprintf("the fault rule '%s'%s never fired", r.Rule, on(r.Host))))
		}
	}
	return problems
}

// Counts returns the closing line, which says how much the run has tested.
func (t *Tally) Counts() string {
	text := fmt.Sprintf("%s, %s, %s sent and %d received",
		plural.Count(t.Devices, "device"), plural.Count(t.Connections, "connection"), plural.Count(t.Sent, "packet"), t.Received)
	for _, r := range t.Rules {
		text += fmt.Sprintf("; '%s'%s: %s", r.Rule, on(r.Host), plural.Count(r.Hits, "hit"))
	}
	return escape.Line(text)
}

// FirstFailureLine returns the line about the first failed completion, or "". A flush
// counts only in a run that has failed.
func (t *Tally) FirstFailureLine(failed bool) string {
	if c := t.FirstFailure; c != nil && (failed || !c.Flushed) {
		return "first failed completion: " + c.String()
	}
	return ""
}

// waiting returns the processes whose waits matter, the running ones first. In a run that
// passes, one that has ended has only left something behind.
func (t *Tally) waiting(failed bool) []Process {
	list := slices.DeleteFunc(slices.Clone(t.Processes), func(p Process) bool {
		return !failed && !p.Running || len(p.Waits)+len(p.Blocked) == 0
	})
	slices.SortStableFunc(list, func(a, b Process) int {
		if a.Running != b.Running {
			return map[bool]int{true: -1, false: 1}[a.Running]
		}
		return b.Time.Compare(a.Time)
	})
	return list
}

// Trouble returns the lines about the first failed completion, and about what processes wait for.
func (t *Tally) Trouble(failed bool) string {
	var b strings.Builder
	if line := t.FirstFailureLine(failed); line != "" {
		fmt.Fprintln(&b, line)
	}
	waiting := t.waiting(failed)
	for _, p := range waiting[:min(len(waiting), maxShown)] {
		fmt.Fprintf(&b, "%v %s:\n    %s\n", p.Owner, p.heading(), strings.Join(p.Lines(), "\n    "))
	}
	if len(waiting) > maxShown {
		fmt.Fprintf(&b, "and %d more were waiting; --json lists them\n", len(waiting)-maxShown)
	}
	for _, command := range t.Others {
		fmt.Fprintln(&b, "still running, without a device:", command)
	}
	return b.String()
}

// Print writes the result of a check. failed says that the run has failed for a reason of its
// own, such as a program's exit status.
func (t *Tally) Print(w io.Writer, failed bool) error {
	var b strings.Builder
	problems := t.Problems()
	failed = failed || len(problems) > 0
	b.WriteString(t.Trouble(failed))
	b.WriteString(t.Text())
	for _, problem := range problems {
		fmt.Fprintln(&b, "check failed:", problem)
	}
	fmt.Fprintln(&b, "checked:", t.Counts())
	_, err := io.WriteString(w, b.String())
	return err
}

// Entries returns the findings and the waits for a timeline. Those without a host get host.
func (t *Tally) Entries(host string, failed bool) []timeline.Entry {
	entries := timeline.Findings(host, t.Findings)
	for i := range entries {
		entries[i].Host = cmp.Or(entries[i].Finding.Host, host)
	}
	for _, p := range t.waiting(failed) {
		entries = append(entries, timeline.Entry{
			Time: p.Time, Host: cmp.Or(p.Host, host), Process: p.name(), Kind: timeline.KindWaiting,
			Note: p.heading() + " " + strings.Join(p.Lines(), "; "),
		})
	}
	return entries
}
