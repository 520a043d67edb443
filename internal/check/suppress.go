package check

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/gorxe/gorxe/internal/callstack"
)

const maxSuppressionBytes, maxSuppressions = 1 << 20, 1024

// Suppression excuses findings of a rule. Its other conditions are patterns as for
// [path.Match], and one that is empty always holds.
type Suppression struct {
	// Source is its file and line, and Text the line.
	Source string `json:"source"`
	Text   string `json:"text"`

	Rule Rule `json:"rule"`
	// Status and Opcode are those of a completion.
	Status string `json:"status,omitzero"`
	Opcode string `json:"opcode,omitzero"`
	// The rest are about the call that made the object, or the one that destroyed it.
	// Library, Function and File must hold for one frame of its stack.
	Program  string `json:"program,omitzero"`
	Library  string `json:"library,omitzero"`
	Function string `json:"function,omitzero"`
	File     string `json:"file,omitzero"`
}

// builtIn excuses what is known to do no harm. libfabric's verbs provider closes an endpoint by
// destroying its QP, polling its CQs until they are empty, and only then freeing what the
// completions point to. A failure or a finished SEND then only returns a buffer. Other
// completions are not excused: for a message that has arrived, its rxm provider up to
// 2.6.0 posts a new receive to the endpoint that it has freed.
var builtIn = []Suppression{
	libfabricCloses("status=*_ERR"),
	libfabricCloses("status=SUCCESS opcode=SEND"),
}

func libfabricCloses(conditions string) Suppression {
	s := Suppression{Source: "built in", Text: "completion-after-destroy library=libfabric.so* " + conditions}
	if err := s.parse(strings.Fields(s.Text)); err != nil {
		panic(err)
	}
	return s
}

func matches(pattern, text string) bool {
	ok, _ := path.Match(pattern, text)
	return ok || pattern == ""
}

// matchesEnd reports whether the pattern matches as many of a path's last parts as it has.
func matchesEnd(pattern, file string) bool {
	parts := strings.Split(file, "/")
	return matches(pattern, strings.Join(parts[max(len(parts)-1-strings.Count(pattern, "/"), 0):], "/"))
}

func (s *Suppression) excuses(f *Finding) bool {
	if s.Rule != f.Rule || !matches(s.Status, f.Status) || !matches(s.Opcode, f.Opcode) {
		return false
	}
	return s.Program+s.Library+s.Function+s.File == "" || s.holdsFor(f.Made) || s.holdsFor(f.Destroyed)
}

func (s *Suppression) holdsFor(call *callstack.Call) bool {
	if call == nil || !matches(s.Program, call.Program) {
		return false
	}
	return s.Library+s.Function+s.File == "" || slices.ContainsFunc(call.Stack, func(f callstack.Frame) bool {
		return matches(s.Library, f.Object) && matches(s.Function, f.Function) && matchesEnd(s.File, f.File)
	})
}

// ReadSuppressions reads a file that has one on each line: a rule, and then conditions
// as key=pattern. A word that starts with # starts a comment.
func ReadSuppressions(name string, r io.Reader) ([]Suppression, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxSuppressionBytes+1))
	switch {
	case err != nil:
		return nil, err
	case slices.Contains(data, 0):
		return nil, fmt.Errorf("%s is not UTF-8 text; if it is UTF-16, save it as UTF-8", name)
	case len(data) > maxSuppressionBytes:
		return nil, fmt.Errorf("%s is larger than 1 MiB, which is the limit for suppressions", name)
	}
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "").Replace(string(data))
	var all []Suppression
	for i, line := range strings.Split(text, "\n") {
		words := strings.Fields(line)
		if comment := slices.IndexFunc(words, func(w string) bool { return w[0] == '#' }); comment >= 0 {
			words = words[:comment]
		}
		if len(words) == 0 {
			continue
		}
		s := Suppression{Source: fmt.Sprintf("%s:%d", name, i+1), Text: strings.Join(words, " ")}
		if err := s.parse(words); err != nil {
			return nil, fmt.Errorf("%s: %w", s.Source, err)
		}
		if all = append(all, s); len(all) > maxSuppressions {
			return nil, fmt.Errorf("%s: a file may have %d suppressions; join some with *", s.Source, maxSuppressions)
		}
	}
	return all, nil
}

func (s *Suppression) parse(words []string) error {
	if !utf8.ValidString(s.Text) || strings.ContainsFunc(s.Text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return fmt.Errorf("%.80q has an invisible character or is not UTF-8; type it again, and save the file as UTF-8", s.Text)
	}
	s.Rule = Rule(words[0])
	if _, known := rules[s.Rule]; !known {
		return fmt.Errorf("%.80q is no rule; start the line with one of %v", s.Rule, slices.Sorted(maps.Keys(rules)))
	}
	fields := map[string]*string{
		"status": &s.Status, "opcode": &s.Opcode, "program": &s.Program, "library": &s.Library, "function": &s.Function, "file": &s.File,
	}
	for _, word := range words[1:] {
		key, pattern, _ := strings.Cut(word, "=")
		if fields[key] == nil {
			return fmt.Errorf("%.80q is no condition; write key=pattern without spaces, with one of the keys %v", word, slices.Sorted(maps.Keys(fields)))
		}
		if *fields[key] != "" {
			return fmt.Errorf("%s is given twice; write a line for each", key)
		}
		if err := s.checkPattern(key, pattern); err != nil {
			return fmt.Errorf("%.80q: %w", word, err)
		}
		*fields[key] = pattern
	}
	return nil
}

// checkPattern refuses a pattern that could never match.
func (s *Suppression) checkPattern(key, pattern string) error {
	const longestProgram = 15
	switch _, err := path.Match(pattern, ""); {
	case pattern == "":
		return fmt.Errorf("the pattern is missing; write %s=pattern without spaces", key)
	case strings.ContainsAny(pattern, `"'“”‘’,;`):
		return errors.New("a pattern has no quotes, commas or semicolons; write ? for a space, and a line for each alternative")
	case err != nil:
		return errors.New(`the pattern is malformed; write \[ for a bracket`)
	case key == "file" && strings.Contains(pattern, ":"):
		return errors.New("give the file without a line number, and narrow it down with function=")
	case key != "file" && strings.Contains(pattern, "/"):
		return errors.New("give the name without its directory")
	case (key == "status" || key == "opcode") && s.Rule != CompletionAfterDestroy:
		return fmt.Errorf("only %s has that condition", CompletionAfterDestroy)
	case key == "program" && len(pattern) > longestProgram && !strings.ContainsAny(pattern, `*[\`):
		return fmt.Errorf("a process has only the first %d bytes of its name; write program=%s", longestProgram, pattern[:longestProgram])
	}
	return nil
}
