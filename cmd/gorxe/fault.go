package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/rxe/fault"
)

const faultHelp = `Inject faults between a daemon's devices and their interfaces. Outages are
simulated, and never touch the real interface.

A rule is an action and key=value words:

  on packets  drop, delay, duplicate, reorder, corrupt, ecn, watch
  outages     link-down, carrier-loss, addr-remove, ifdown, device-remove
  on programs fail call=NAME errno=NAME, qp-error
  selectors   dir=out|in peer=ADDR port=N qp=N op=NAME psn=N round=N
              skip=N count=N nth=N rate=1% seed=N
  times       after=2s for=500ms
  details     by=10ms (delay), behind=N (reorder), addr=ADDR (addr-remove)`

const faultAddHelp = faultHelp + `

op= takes a list of these kinds:

  CM messages req, mra, rej, rep, rtu, dreq, drep, sidr_req, sidr_rep, lap, apr;
              cm for all
  answers     ack (positive), nak, rnr
  operations  send, write; read and atomic, with their responses; read_response;
              request, response
  services    rc, uc, ud
  one opcode  rc_write_first; write_first in any service; a number such as 0x06
  others      cnp; malformed, for what does not parse

call= takes one of these:

  ibv_        open_device, query_device, query_port, query_gid, query_gid_table,
              alloc_pd, dealloc_pd, create_ah, destroy_ah, reg_mr, rereg_mr,
              advise_mr, dereg_mr, alloc_mw, dealloc_mw, create_comp_channel,
              create_cq, resize_cq, req_notify_cq, destroy_cq, create_qp,
              modify_qp, query_qp, destroy_qp, attach_mcast, detach_mcast,
              create_srq, modify_srq, query_srq, destroy_srq
  rdma_       create_id, bind_addr, resolve_addr, resolve_route, listen, connect,
              accept, establish, reject, disconnect, init_qp_attr, set_option,
              notify, join_multicast, leave_multicast, migrate_id,
              write_cm_event, destroy_id, and get_cm_event when it has an event,
              which then stays in the channel

An outage with a selector, count=N and for=TIME happens N times.`

const faultExample = `  gorxe fault add drop op=dreq count=1
  gorxe fault add drop rate=1% seed=7
  gorxe fault add link-down after=2s for=500ms
  gorxe fault add fail call=ibv_reg_mr errno=ENOMEM nth=3
  gorxe fault add qp-error port=7471
  gorxe fault list
  gorxe fault clear`

func newFaultCommand(a *app) *cobra.Command {
	var iface string
	cmd := &cobra.Command{
		Use:     "fault add|list|clear",
		Short:   "Lose, delay or damage packets, simulate an outage, or fail calls and QPs",
		Long:    faultHelp,
		Example: faultExample,
		RunE: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return usageError(fmt.Sprintf("%q is not one of add, list and clear", args[0]))
			}
			return usageError("say add, list or clear")
		},
	}
	deviceFlag(cmd, &iface)
	cmd.AddCommand(newFaultAddCommand(a, &iface), newFaultClearCommand(a, &iface), &cobra.Command{
		Use:   "list",
		Short: "List the rules and their hits",
		Args:  wantArgs(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			return ask(cmd.Context(), a, iface, daemon.FaultListCall(), daemon.None{}, printFaults)
		},
	})
	return cmd
}

func newFaultAddCommand(a *app, iface *string) *cobra.Command {
	return &cobra.Command{
		Use:     "add RULE",
		Short:   "Add a rule to every device, or to the one that -i names",
		Long:    faultAddHelp,
		Example: faultExample,
		RunE: func(cmd *cobra.Command, args []string) error {
			rule, err := fault.Parse(strings.Join(args, " "))
			if err != nil {
				return usageError(err.Error())
			}
			return ask(cmd.Context(), a, *iface, daemon.FaultAddCall(), rule, printFaults)
		},
	}
}

func newFaultClearCommand(a *app, iface *string) *cobra.Command {
	return &cobra.Command{
		Use:   "clear [ID]",
		Short: "Remove every rule, or one, and end their outages",
		Long: `Remove every rule, or the one with that ID, and end their outages. Each device numbers
its own rules, so an ID that stands for different ones needs -i.`,
		Args: wantArgs("[ID]"),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			id := 0
			if len(args) > 0 {
				if id, err = strconv.Atoi(args[0]); err != nil || id < 1 {
					return usageError(fmt.Sprintf("%q is not an ID from 'gorxe fault list'", args[0]))
				}
			}
			return ask(cmd.Context(), a, *iface, daemon.FaultClearCall(), fault.ID(id), func(w io.Writer, removed []daemon.Fault) error {
				_, err := fmt.Fprintf(w, "removed %s\n", plural.Count(len(removed), "rule"))
				return err
			})
		},
	}
}

func printFaults(w io.Writer, faults []daemon.Fault) error {
	return printTable(w, strings.Fields("DEVICE ID STATE HITS RULE"), faults, func(f daemon.Fault) []string {
		state := "armed"
		if f.InForce {
			state = "in force"
		} else if f.Done {
			state = "done"
		}
		return []string{f.Device, fmt.Sprint(f.ID), state, strconv.Itoa(f.Hits), f.Rule.String()}
	})
}
