package main

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
)

// The reference and the manual pages are made here, which keeps their generator
// out of the binary.
var (
	updateReference = flag.Bool("update-reference", false, "write docs/commands.md")
	manDir          = flag.String("man", "", "keep the manual pages in this `directory`")
)

const referenceFile = "../../docs/commands.md"

func documentedCommands(cmd *cobra.Command) (all []*cobra.Command) {
	for _, sub := range cmd.Commands() {
		if sub.IsAvailableCommand() && sub.Name() != "completion" {
			all = append(append(all, sub), documentedCommands(sub)...)
		}
	}
	return all
}

func commandReference() []byte {
	root := newRootCommand(&app{stdout: io.Discard, stderr: io.Discard})
	var b bytes.Buffer
	block := func(text string) { fmt.Fprintf(&b, "\n```text\n%s\n```\n", strings.TrimRight(text, "\n")) }
	b.WriteString("# Commands\n\n<!-- Generated from the help texts by `make docs`. -->\n\n" +
		"Results go to standard output and everything else to standard error. The exit status is 0 for success, " +
		"1 for a failure and 2 for wrong usage. `gorxe completion SHELL` prints a completion script. Every command takes:\n")
	block(root.PersistentFlags().FlagUsages())
	b.WriteString("\n| Command | Does |\n|---|---|\n")
	commands := documentedCommands(root)
	for _, cmd := range commands {
		fmt.Fprintf(&b, "| [`%s`](#%s) | %s |\n", cmd.CommandPath(), strings.ReplaceAll(cmd.CommandPath(), " ", "-"), cmd.Short)
	}
	for _, cmd := range commands {
		fmt.Fprintf(&b, "\n## %s\n\n%s.\n", cmd.CommandPath(), cmd.Short)
		sections := []string{cmd.UseLine()}
		for _, s := range []struct{ title, text string }{
			{"", cmd.Long}, {"Flags:\n", cmd.NonInheritedFlags().FlagUsages()}, {"Examples:\n", cmd.Example},
		} {
			if s.text != "" {
				sections = append(sections, s.title+strings.TrimRight(s.text, "\n"))
			}
		}
		block(strings.Join(sections, "\n\n"))
	}
	return b.Bytes()
}

func TestReference(t *testing.T) {
	want := commandReference()
	if *updateReference {
		if err := os.WriteFile(referenceFile, want, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	got, err := os.ReadFile(referenceFile)
	if runtime.GOOS == "windows" {
		got = bytes.ReplaceAll(got, []byte("\r\n"), []byte("\n"))
	}
	if err != nil || !bytes.Equal(got, want) {
		t.Errorf("docs/commands.md is stale; run `make docs` (%v)", err)
	}
}

func TestManualPages(t *testing.T) {
	dir := *manDir
	if dir == "" {
		dir = t.TempDir()
	}
	root := newRootCommand(&app{stdout: io.Discard, stderr: io.Discard})
	root.DisableAutoGenTag = true
	commands := append(documentedCommands(root), root)
	for _, cmd := range commands {
		// The generator reads Markdown, which would run a table's lines together.
		if strings.Contains(cmd.Long, "\n  ") {
			cmd.Long = "```\n" + cmd.Long + "\n```"
		}
	}
	if err := doc.GenManTree(root, &doc.GenManHeader{Section: "1", Source: "gorxe", Manual: "gorxe manual"}, dir); err != nil {
		t.Fatal(err)
	}
	for _, cmd := range commands {
		name := strings.ReplaceAll(cmd.CommandPath(), " ", "-") + ".1"
		if page, err := os.ReadFile(filepath.Join(dir, name)); err != nil || !bytes.Contains(page, []byte(".SH SYNOPSIS")) {
			t.Errorf("%s is no manual page: %v", name, err)
		}
	}
}
