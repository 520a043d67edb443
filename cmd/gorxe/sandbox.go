package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/fabric"
)

// labFlag adds --lab to a command that builds a network.
func labFlag(cmd *cobra.Command, value *string) {
	choiceFlag(cmd, value, "lab", "where the hosts are (default veth if possible)", string(fabric.Veth), string(fabric.Memory))
}

// enterLab returns the lab to use. For veth, the program goes on in the sandbox of enter.
func (a *app) enterLab(command string, asked fabric.Kind, enter func() error) (fabric.Kind, error) {
	if asked == fabric.Memory {
		return asked, nil
	}
	err := enter()
	if err == nil {
		err = fabric.Veth.Check()
	}
	return a.vethOrMemory(command, asked, err)
}

// vethOrMemory picks the lab, given why there can be no veth, if there cannot.
func (a *app) vethOrMemory(command string, asked fabric.Kind, err error) (fabric.Kind, error) {
	switch {
	case err == nil:
		return fabric.Veth, nil
	case asked == fabric.Veth:
		return "", fmt.Errorf("%w; --lab memory needs nothing", err)
	}
	fmt.Fprintf(a.stderr, "gorxe %s: using the memory lab, since there can be no veth here: %s\n", command, oneLine(err))
	return fabric.Memory, nil
}
