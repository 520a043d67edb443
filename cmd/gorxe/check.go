package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/check"
)

// checkOptions are the flags that decide a run's verdict. They can travel as JSON.
type checkOptions struct {
	Check        bool                `json:"check"`
	Strict       bool                `json:"strict"`
	Suppressions []check.Suppression `json:"suppressions,omitzero"`

	files []string
}

func (o *checkOptions) flags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.BoolVar(&o.Check, "check", false, "fail on a lifecycle error, if no program opens a device, or if a fault rule never fires")
	flags.BoolVar(&o.Strict, "strict", false, "behave as the least forgiving adapter may; implies --check")
	flags.StringArrayVar(&o.files, "suppressions", nil, "excuse the findings that this `file` lists; implies --check, and may be repeated")
}

// load reads the files of the flags, and sets Check if another implies it.
// It is a step of its own because exec parses its flags
// in two processes, and a file may be a pipe.
func (o *checkOptions) load() error {
	o.Check = o.Check || o.Strict
	for _, name := range o.files {
		list, err := readSuppressions(name)
		if err != nil {
			return usageError("--suppressions: " + err.Error())
		}
		o.Check, o.Suppressions = true, append(o.Suppressions, list...)
	}
	return nil
}

func readSuppressions(name string) ([]check.Suppression, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return check.ReadSuppressions(name, file)
}

// checker returns nil unless a check is wanted.
func (o *checkOptions) checker() *check.Checker {
	if !o.Check {
		return nil
	}
	return &check.Checker{Suppressions: o.Suppressions}
}
