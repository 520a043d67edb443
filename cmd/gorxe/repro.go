package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/tool/repro"
)

type reproFlags struct {
	fixed, trace bool
	lab          string
	files        reportFiles
}

func newReproCommand(a *app) *cobra.Command {
	var flags reproFlags
	words := []string{"list", "all"}
	for _, s := range repro.Scenarios() {
		words = append(words, s.Name)
	}
	cmd := &cobra.Command{
		Use:   "repro list|all|NAME",
		Short: "Reproduce a teardown or link-down incident, and explain it",
		Long: `Reproduce a teardown or link-down incident from the history of Linux's RDMA stack.

A run shows what happened between two hosts as a ladder, then the cause and the
fix. 'all' runs every scenario, as reported and fixed, and prints the verdicts.
The exit status is 0 only if every run behaved as expected.

The hosts are network namespaces on a bridge, or are in memory where the system
allows none. Neither needs privileges or touches a real interface.`,
		Example: `  gorxe repro list
  gorxe repro link-down-hang
  gorxe repro link-down-hang --fixed --report run.html
  gorxe repro all --json`,
		Args:      wantArgs("list, all or a scenario's NAME"),
		ValidArgs: words,
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.repro(cmd.Context(), strings.ToLower(strings.TrimSpace(args[0])), flags)
		},
	}
	cmd.Flags().BoolVar(&flags.fixed, "fixed", false, "run with the fix in place of the fault")
	cmd.Flags().BoolVar(&flags.trace, "trace", false, "print the affected host's trace, in the kernel's format, in place of the ladder")
	labFlag(cmd, &flags.lab)
	flags.files.flags(cmd)
	return cmd
}

func (a *app) repro(ctx context.Context, name string, flags reproFlags) error {
	scenarios, variants := repro.Scenarios(), []repro.Variant{repro.Reported, repro.Fixed}
	if flags.trace && (a.json || name == "list" || name == "all") {
		return usageError("--trace needs the name of one scenario, and no --json")
	}
	if name == "list" {
		if flags.files.wanted() {
			return usageError("--report and --junit need a run: all, or the name of a scenario")
		}
		return a.listScenarios(scenarios)
	}
	if name != "all" {
		s, err := repro.Find(name)
		if err != nil {
			return usageError(err.Error())
		}
		scenarios, variants = []repro.Scenario{s}, variants[:1]
	}
	if flags.fixed {
		variants = []repro.Variant{repro.Fixed}
	}
	where, err := a.enterLab("repro", fabric.Kind(flags.lab), netns.Enter)
	if err != nil {
		return err
	}
	if err := flags.files.create(); err != nil {
		return err
	}
	results := repro.RunAll(ctx, scenarios, variants, where)
	if err := errors.Join(a.printRuns(results, flags), a.reportRuns(results, &flags.files)); err != nil {
		return err
	}
	return unexpected(results)
}

func (a *app) reportRuns(results []*repro.Result, files *reportFiles) error {
	if !files.wanted() {
		return nil
	}
	r := a.newReport("repro all")
	for _, result := range results {
		r.Cases = append(r.Cases, result.Case())
	}
	if len(results) == 1 {
		r.Title = "repro " + r.Cases[0].Name
	}
	return files.write(r)
}

func (a *app) listScenarios(scenarios []repro.Scenario) error {
	if a.json {
		return printJSONLines(a, scenarios)
	}
	return printTable(a.stdout, []string{"NAME", "WHAT HAPPENS"}, scenarios, func(s repro.Scenario) []string {
		return []string{s.Name, s.Summary}
	})
}

func printJSONLines[T any](a *app, values []T) error {
	for _, v := range values {
		if err := printJSON(a.stdout, v); err != nil {
			return err
		}
	}
	return nil
}

func (a *app) printRuns(results []*repro.Result, flags reproFlags) error {
	switch {
	case a.json:
		return printJSONLines(a, results)
	case flags.trace:
		return results[0].PrintTrace(a.stdout)
	case len(results) == 1:
		return results[0].Print(a.stdout)
	}
	err := printTable(a.stdout, []string{"NAME", "VARIANT", "LAB", "RESULT"}, results, func(r *repro.Result) []string {
		return []string{r.Name, string(r.Variant), string(r.Lab), r.Verdict()}
	})
	fmt.Fprintln(a.stderr, "'gorxe repro NAME [--fixed]' shows a run's ladder, cause and fix.")
	return err
}

// unexpected returns an error if any run did not behave as expected.
func unexpected(results []*repro.Result) error {
	bad := slices.DeleteFunc(slices.Clone(results), func(r *repro.Result) bool { return r.AsExpected })
	if len(bad) == 0 {
		return nil
	}
	first := fmt.Sprintf("%s (%s): %s. %s", bad[0].Name, bad[0].Variant, bad[0].Verdict(), bad[0].Account())
	if len(results) == 1 {
		return errors.New(first)
	}
	return fmt.Errorf("%d of %d runs did not behave as expected; the first is %s", len(bad), len(results), first)
}
