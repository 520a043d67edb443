package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/tool/demo"
)

const demoNext = `
Everything worked. Next:
  gorxe repro list           teardown and link-down bugs, on demand
  gorxe exec -- PROGRAM      your RDMA program, unchanged, with no kernel module
  sudo gorxe daemon -i eth0  RoCEv2 on a real interface
`

func newDemoCommand(a *app) *cobra.Command {
	var asked string
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Watch two hosts connect, move data, lose their link and recover",
		Long: `Build two hosts in a private lab. They connect, move and verify data, lose packets,
lose their cable, recover and tear down.

The hosts are network namespaces on a bridge, or are in memory where the system
allows none. Neither needs privileges or touches a real interface.`,
		Args: wantArgs(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			where, err := a.enterLab("demo", fabric.Kind(asked), netns.Enter)
			if err != nil {
				return err
			}
			return a.demo(cmd.Context(), where)
		},
	}
	labFlag(cmd, &asked)
	return cmd
}

func (a *app) demo(ctx context.Context, where fabric.Kind) error {
	step, heading := 0, "%d. %s\n"
	if isTerminal(a.stdout) && wantsStyle() {
		heading = "\x1b[1m%d. %s\x1b[0m\n"
	}
	err := demo.Run(ctx, where, func(line demo.Line) {
		if a.json {
			_ = printJSON(a.stdout, struct { // The demo is worth its exit status even unread.
				Lab fabric.Kind `json:"lab"`
				demo.Line
			}{where, line})
			return
		}
		if line.Step != step {
			if step != 0 {
				fmt.Fprintln(a.stdout)
			}
			step = line.Step
			fmt.Fprintf(a.stdout, heading, step, line.Title)
		}
		fmt.Fprintf(a.stdout, "   %s\n", line.Text)
	})
	if err == nil && !a.json {
		_, err = fmt.Fprint(a.stdout, demoNext)
	}
	return err
}
