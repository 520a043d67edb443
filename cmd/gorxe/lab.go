package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/netns"
)

// labFlag adds --lab to a command that builds two hosts.
func labFlag(cmd *cobra.Command, value *string) {
	choiceFlag(cmd, value, "lab", "where the two hosts are (default veth if possible)", string(fabric.Veth), string(fabric.Memory))
}

// enterLab returns the lab to use. For veth, the program goes on in a sandbox.
func (a *app) enterLab(command string, asked fabric.Kind) (fabric.Kind, error) {
	if asked == fabric.Memory {
		return asked, nil
	}
	err := netns.Enter()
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
