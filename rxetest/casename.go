package rxetest

import (
	"fmt"
	"strconv"
	"strings"
)

// baseline names the case without faults.
const baseline = "no-faults"

// stream is the packets of one kind from one host.
type stream struct{ sender, op string }

// point names a packet in a way that does not depend on how goroutines are scheduled.
type point struct {
	stream
	nth int
}

// step is one fault of a case.
type step struct {
	fault Fault
	at    point
}

func (s step) String() string {
	return fmt.Sprintf("%s:%s:%s:%d", s.fault, s.at.sender, s.at.op, s.at.nth)
}

// caseName has no character that means anything to go test -run or to a shell.
func caseName(steps []step) string {
	if len(steps) == 0 {
		return baseline
	}
	names := make([]string, len(steps))
	for i, s := range steps {
		names[i] = s.String()
	}
	return strings.Join(names, ",")
}

// parseCase undoes caseName. Its result is not nil, unless there is an error.
func parseCase(name string) ([]step, error) {
	steps := []step{}
	if name == baseline {
		return steps, nil
	}
	for text := range strings.SplitSeq(name, ",") {
		words := append(strings.Split(text, ":"), "", "", "")
		nth, _ := strconv.Atoi(words[3])
		s := step{Fault(words[0]), point{stream{words[1], words[2]}, nth}}
		if nth < 1 || s.String() != text || !hostName.MatchString(s.at.sender) || s.at.op == "" {
			return nil, fmt.Errorf("%q is not a fault, a sender, a kind of packet and a number, such as drop:a:req:1", text)
		}
		if err := s.fault.check(); err != nil {
			return nil, err
		}
		steps = append(steps, s)
	}
	return steps, nil
}

// caseIn returns the case that a pattern for go test -run names below a test, or nil.
func caseIn(pattern, test string) []step {
	levels := strings.Split(pattern, "/")
	if len(levels) != strings.Count(test, "/")+2 {
		return nil
	}
	// Editors anchor and quote the name.
	steps, _ := parseCase(strings.NewReplacer("^", "", "$", "", `\Q`, "", `\E`, "", `\`, "").Replace(levels[len(levels)-1]))
	return steps
}
