package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/internal/lab/cable"
)

// labFlag adds --lab to a command that builds two hosts.
func labFlag(cmd *cobra.Command, value *string) {
	choiceFlag(cmd, value, "lab", "where the two hosts are (default veth if possible)", string(cable.Veth), string(cable.Memory))
}

// enterLab returns the lab to use. For veth, the program goes on in a sandbox.
func (a *app) enterLab(command string, asked cable.Lab) (cable.Lab, error) {
	if asked == cable.Memory {
		return asked, nil
	}
	err := lab.Enter()
	if err == nil {
		err = cable.Veth.Check()
	}
	return a.vethOrMemory(command, asked, err)
}

// vethOrMemory picks the lab, given why there can be no veth, if there cannot.
func (a *app) vethOrMemory(command string, asked cable.Lab, err error) (cable.Lab, error) {
	switch {
	case err == nil:
		return cable.Veth, nil
	case asked == cable.Veth:
		return "", fmt.Errorf("%w; --lab memory needs nothing", err)
	}
	fmt.Fprintf(a.stderr, "gorxe %s: using the memory lab, since there can be no veth here: %s\n", command, oneLine(err))
	return cable.Memory, nil
}
