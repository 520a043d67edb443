package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/dscp"
	"github.com/gorxe/gorxe/rxe"
)

// wantArgs accepts exactly the arguments named, and says which one is missing
// or too many. A name in brackets is optional.
func wantArgs(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		switch n := len(args); {
		case n > len(names):
			return usageError(fmt.Sprintf("unexpected argument %q", args[len(names)]))
		case n < len(names) && !strings.HasPrefix(names[n], "["):
			return usageError(names[n] + " is missing")
		}
		return nil
	}
}

// byteSize is a flag that takes 4096, 4k or 4KiB, in any letter case. Every
// unit is a power of 1024.
type byteSize int

func (s *byteSize) Set(text string) error {
	number, shift := strings.ToLower(strings.TrimSpace(text)), 0
	if i := strings.IndexAny(number, "kmg"); i >= 0 && slices.Contains([]string{"", "b", "ib"}, number[i+1:]) {
		number, shift = number[:i], 10*(1+strings.IndexByte("kmg", number[i]))
	} else {
		number = strings.TrimSuffix(number, "b")
	}
	n, err := strconv.ParseUint(strings.TrimSpace(number), 10, 64)
	if errors.Is(err, strconv.ErrSyntax) {
		return errors.New("a size is a whole number with an optional unit, such as 4096, 4k or 1MiB")
	}
	if err != nil || n > math.MaxInt>>shift {
		return errors.New("the size is too large")
	}
	*s = byteSize(n << shift)
	return nil
}

// String uses the largest unit that is exact.
func (s byteSize) String() string {
	n, unit := int(s), ""
	for _, larger := range []string{"KiB", "MiB", "GiB"} {
		if n == 0 || n%1024 != 0 {
			break
		}
		n, unit = n/1024, larger
	}
	return strconv.Itoa(n) + unit
}

func (byteSize) Type() string { return "size" }

// choice is a flag that takes one of a few words, in any letter case.
type choice struct {
	value *string
	words []string
}

// choiceFlag adds such a flag to cmd, with shell completion. The default is
// what value holds.
func choiceFlag(cmd *cobra.Command, value *string, name, usage string, words ...string) {
	cmd.Flags().Var(choice{value, words}, name, usage)
	// It fails only for a flag that does not exist or has a function already.
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp))
}

func (c choice) Set(text string) error {
	word := strings.ToLower(strings.TrimSpace(text))
	if !slices.Contains(c.words, word) {
		return fmt.Errorf("choose from %s", strings.Join(c.words, ", "))
	}
	*c.value = word
	return nil
}

func (c choice) String() string { return *c.value }
func (c choice) Type() string   { return strings.Join(c.words, "|") }

// quirkFlag adds --quirk to a command that makes devices.
func quirkFlag(cmd *cobra.Command, quirks *rxe.Quirks) {
	all := rxe.QuirkStuckCursor | rxe.QuirkKeepDestroyedQP | rxe.QuirkFlushOnLinkDown
	cmd.Flags().Func("quirk", "turn on a `list` of kernel bugs, from "+all.String(), func(text string) error {
		more, err := rxe.ParseQuirks(text)
		*quirks |= more
		return err
	})
}

// pcapFlag adds --pcap to a command that makes devices.
func pcapFlag(cmd *cobra.Command, path *string) {
	cmd.Flags().Func("pcap", "write every RoCEv2 packet to `file`", func(text string) error {
		if text == "-" {
			return errors.New("name a file or a named pipe; 'gorxe capture -w -' writes to standard output")
		}
		*path = text
		return nil
	})
}

// dscpFlag adds --dscp to a command that sends packets.
func dscpFlag(cmd *cobra.Command, v *dscp.Value) {
	cmd.Flags().Var(v, "dscp", "mark the packets with this DSCP, from 0 to 63")
}

// refuseFlags fails if any of the named flags was given, which make no sense with mode.
func refuseFlags(cmd *cobra.Command, mode string, names ...string) error {
	for _, name := range names {
		if cmd.Flags().Changed(name) {
			return usageError(fmt.Sprintf("--%s does not go with %s", name, mode))
		}
	}
	return nil
}
