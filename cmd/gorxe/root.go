package main

import (
	"cmp"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/ctlsock"
)

// app is what every command shares: the standard streams and the global flags.
type app struct {
	args           []string // the command line, without the program
	stdin          io.Reader
	stdout, stderr io.Writer

	json         bool
	socketFlag   string
	link         string // from linkFlag
	host         string // of a lab
	hostInMemory bool
}

// socket returns the control socket that the user named, or "" for the default.
func (a *app) socket() string { return cmp.Or(a.socketFlag, os.Getenv(ctlsock.Env)) }

// withResultsOnStderr is for a command whose standard output takes binary data.
func (a *app) withResultsOnStderr() *app {
	other := *a
	other.stdout = a.stderr
	return &other
}

func newRootCommand(a *app) *cobra.Command {
	root := &cobra.Command{
		Use:   "gorxe",
		Short: "RoCEv2 in user space, on any Ethernet interface",
		Long: `gorxe is RoCEv2 in user space, on any Ethernet interface, with no kernel module.

Start with 'gorxe demo', which needs no privileges and touches no real interface.`,
		Version:       buildVersion().Version,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetIn(a.stdin)
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)

	flags := root.PersistentFlags()
	flags.BoolVar(&a.json, "json", false, "print results as JSON; a stream is one object per line")
	flags.StringVar(&a.socketFlag, "socket", "",
		"`path` of the daemon's control socket (default $"+ctlsock.Env+", or one for this network namespace)")

	addGroup(root, "run", "Run RDMA:", []*cobra.Command{
		newExecCommand(a),
		newLabCommand(a),
		newExploreCommand(a),
		newDemoCommand(a),
		newDaemonCommand(a),
		newPingCommand(a),
		newPerfCommand(a),
		newProbeCommand(a),
		newPeerCommand(a),
	})
	addGroup(root, "daemon", "Ask a running daemon:", []*cobra.Command{
		newStatusCommand(a),
		newGIDsCommand(a),
		newQPsCommand(a),
		newConnsCommand(a),
		newStatsCommand(a),
		newFaultCommand(a),
		newTraceCommand(a),
		newCaptureCommand(a),
	})
	addGroup(root, "lab", "Inside a lab:", []*cobra.Command{
		newHostsCommand(a),
		newWaitCommand(a),
		newCrashCommand(),
		newRestartCommand(),
		newNetworkCommand(),
	})
	addGroup(root, "explain", "Find out what is wrong:", []*cobra.Command{
		newDoctorCommand(a),
		newDecodeCommand(a),
		newReproCommand(a),
	})
	root.AddCommand(newVersionCommand(a))
	addHostFlags(a, root)
	refuseUnknownTopics(root)
	return root
}

// refuseUnknownTopics makes a wrong word after help or completion a usage error.
// cobra would print a help text as the result, and report success.
func refuseUnknownTopics(root *cobra.Command) {
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "help":
			cmd.Args = func(_ *cobra.Command, args []string) error {
				_, _, err := root.Find(args)
				return err
			}
		case "completion":
			cmd.RunE = func(*cobra.Command, []string) error {
				return usageError("name a shell: bash, zsh, fish or powershell")
			}
		}
	}
}

// addGroup adds commands to root as one section of its help.
func addGroup(root *cobra.Command, id, title string, commands []*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: id, Title: title})
	for _, cmd := range commands {
		cmd.GroupID = id
		root.AddCommand(cmd)
	}
}
