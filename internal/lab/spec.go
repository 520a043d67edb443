package lab

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/hostnames"
)

// maxPorts is about what one bridge of Linux takes.
const maxPorts = 1000

// Spec describes a host.
type Spec struct {
	Name       string
	Interfaces int
}

// Hosts is a flag that takes a list such as "x,y:2", and may be repeated.
type Hosts []Spec

// Set adds the hosts of a list.
func (h *Hosts) Set(list string) error {
	variables, ports := map[string]string{}, 0
	for word := range strings.SplitSeq(list, ",") {
		name, count, counted := strings.Cut(strings.TrimSpace(word), ":")
		spec := Spec{name, 1}
		if err := fabric.CheckName(name); err != nil {
			return err
		}
		if strings.EqualFold(name, NoHost) {
			return errors.New(name + " is each host's name for itself; choose another")
		}
		if counted {
			if spec.Interfaces, _ = strconv.Atoi(count); spec.Interfaces < 1 || spec.Interfaces > fabric.MaxInterfaces {
				return fmt.Errorf("%q is no number of interfaces: write 1 to %d, as in %s:2", count, fabric.MaxInterfaces, name)
			}
		}
		*h = append(*h, spec)
	}
	for _, spec := range *h {
		if ports += spec.Interfaces; ports > maxPorts {
			return fmt.Errorf("a lab has at most %d interfaces", maxPorts)
		}
		for i := -1; i < spec.Interfaces; i++ {
			v := hostnames.AddrVariable(spec.Name, i)
			switch other, taken := variables[v]; {
			case other == spec.Name:
				return errors.New(other + " is named twice")
			case taken:
				return fmt.Errorf("%s and %s would share the variable %s; rename one", other, spec.Name, v)
			}
			variables[v] = spec.Name
		}
	}
	return nil
}

func (h *Hosts) String() string {
	var words []string
	for _, spec := range *h {
		words = append(words, strings.TrimSuffix(fmt.Sprint(spec.Name, ":", spec.Interfaces), ":1"))
	}
	return strings.Join(words, ",")
}

// Type names the flag's value in help.
func (*Hosts) Type() string { return "list" }
