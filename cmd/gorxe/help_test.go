package main

import (
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/internal/tool/perf"
	"github.com/gorxe/gorxe/internal/tool/probe"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
)

// The help texts list words by hand. These tests compare them with the choices that each
// parser gives for a wrong word, which it takes from its own tables.

func command(t *testing.T, path ...string) *cobra.Command {
	t.Helper()
	cmd, _, err := newRootCommand(&app{stdout: io.Discard, stderr: io.Discard}).Find(path)
	if err != nil {
		t.Fatal(err)
	}
	return cmd
}

// between returns the text from one mark to the next, or to the end if that is "".
func between(t *testing.T, text, from, to string) string {
	t.Helper()
	_, rest, found := strings.Cut(text, from)
	if found && to != "" {
		rest, _, found = strings.Cut(rest, to)
	}
	if !found {
		t.Fatalf("there is nothing from %q to %q in:\n%s", from, to, text)
	}
	return rest
}

// words returns the set of a text's words, without those of prose.
func words(text, prose string) []string {
	all := regexp.MustCompile(`\w[\w-]*`).FindAllString(text, -1)
	slices.Sort(all)
	return slices.DeleteFunc(slices.Compact(all), func(w string) bool { return slices.Contains(strings.Fields(prose), w) })
}

func refusal[T any](_ T, err error) string { return err.Error() }

func sameWords(t *testing.T, what string, parser, help []string) {
	t.Helper()
	if diff := cmp.Diff(parser, help); diff != "" || len(help) == 0 {
		t.Errorf("%s (-parser +help):\n%s", what, diff)
	}
}

func TestFaultHelpHasTheParsersWords(t *testing.T) {
	help := command(t, "fault", "add").Long
	choices := func(rule, from, to string) string { return between(t, refusal(fault.Parse(rule)), from, to) }

	pairs := regexp.MustCompile(`(\w+)=\S+`)
	actions := pairs.ReplaceAllString(between(t, help, "on packets", "selectors"), "")
	sameWords(t, "actions", words(choices("x", "one of", ""), ""), words(actions, "outages on programs"))

	var keys string
	for _, pair := range pairs.FindAllStringSubmatch(between(t, help, "on packets", "\n\n"), -1) {
		keys += " " + pair[1]
	}
	sameWords(t, "keys", words(choices("drop x=1", "the keys", ""), ""), words(keys, ""))

	kinds := words(between(t, help, "CM messages", "call="),
		"for all answers positive operations and with their responses services one opcode in any service a number such as others what does not parse")
	for _, kind := range kinds {
		if _, err := fault.Parse("drop op=" + kind); err != nil {
			t.Error(err)
		}
	}
	named := words(choices("drop op=x", "CM messages", "an opcode's"), "the groups")
	sameWords(t, "kinds", named, words(strings.Join(kinds, " "), "0x06 rc_write_first write_first"))

	prefixed := func(prefix, from, to, prose string) (calls []string) {
		for _, name := range words(between(t, help, from, to), prose) {
			calls = append(calls, prefix+name)
		}
		return calls
	}
	sameWords(t, "calls", words(choices("fail call=x", "choose from", ""), ""),
		append(prefixed("ibv_", " ibv_ ", " rdma_ ", ""), prefixed("rdma_", " rdma_ ", "when it has", "and")...))
}

func TestOtherHelpHasTheParsersWords(t *testing.T) {
	faults := words(between(t, explore.Fault("x").Check().Error(), "choose from", "")+" "+string(explore.Fail), "")
	flag := command(t, "explore").Flag("faults")
	sameWords(t, "explore's faults", faults, words(flag.DefValue+between(t, flag.Usage, "there are also", ""), "and for calls"))

	for _, call := range words(between(t, refusal(explore.ParseCase("fail:a:x:1")), "fault does:", ""), "") {
		if _, err := fault.Parse("fail errno=ENOMEM call=" + call); err != nil {
			t.Errorf("explore would wait in vain for a call: %v", err)
		}
	}

	sameWords(t, "QP states", words(between(t, refusal(lab.ParseCondition([]string{"qp", "x"}, 1)), "choose from", ""), ""),
		words(between(t, command(t, "wait").Long, "a QP is in", ""), "or"))
	sameWords(t, "quirks", words(between(t, refusal(rxe.ParseQuirks("x")), "choose from", ""), ""),
		words(between(t, command(t, "exec").Flag("quirk").Usage, "from", ""), ""))

	var ops string
	for _, op := range perf.Ops {
		ops += " " + string(op)
	}
	for name, parser := range map[string][]string{
		"perf": words(ops, ""), "probe": words(between(t, probe.Protocol("x").Check().Error(), "choose", ""), "or"),
	} {
		cmd := command(t, name)
		sameWords(t, name+"'s usage", parser, words(between(t, cmd.Use, " ", "HOST"), ""))
		sameWords(t, name+"'s completion", parser, slices.Sorted(slices.Values(cmd.ValidArgs)))
	}
}
