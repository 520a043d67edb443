package lab

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/shaping"
)

// Network is a change to the switch. What is nil stays as it is.
type Network struct {
	// Latency is one way, between any two hosts.
	Latency *time.Duration `json:"latency,omitzero"`
	// Bandwidth is that of each cable in bit/s, or 0 for no limit.
	Bandwidth *int64 `json:"bandwidth,omitzero"`
	// MTU is that of every interface. The switch loses packets above SwitchMTU, unless that is 0.
	MTU       *int `json:"mtu,omitzero"`
	SwitchMTU *int `json:"switch_mtu,omitzero"`
	// Heal undoes every partition, and then Partition cuts those hosts off from the others.
	Heal      bool     `json:"heal,omitzero"`
	Partition []string `json:"partition,omitzero"`
}

// Check returns an error for a value that no network can have.
func (n Network) Check() error {
	if n.Latency != nil && (*n.Latency < 0 || *n.Latency > time.Hour) {
		return errors.New("a latency is from 0 to 1h")
	}
	if n.MTU != nil {
		return fabric.CheckMTU(*n.MTU)
	}
	return nil
}

func (n Network) String() string {
	var parts []string
	if n.Latency != nil {
		parts = append(parts, fmt.Sprint("latency ", *n.Latency))
	}
	if n.Bandwidth != nil {
		parts = append(parts, fmt.Sprintf("bandwidth %d bit/s", *n.Bandwidth))
	}
	if n.MTU != nil {
		parts = append(parts, fmt.Sprint("MTU ", *n.MTU))
	}
	if n.SwitchMTU != nil {
		parts = append(parts, fmt.Sprint("switch MTU ", *n.SwitchMTU))
	}
	if n.Heal {
		parts = append(parts, "heal")
	}
	if len(n.Partition) > 0 {
		parts = append(parts, "partition "+strings.Join(n.Partition, ","))
	}
	return strings.Join(parts, ", ")
}

// Change changes the network. When it returns, the hosts' devices have seen that.
func (l *Lab) Change(n Network) error {
	if l.onWire() {
		return errors.New("the network of " + l.cfg.Interface + " is a real one, and cannot be changed")
	}
	return l.change("", n.String(), func() error {
		err := l.apply(n)
		for _, h := range l.hosts {
			h.sync()
		}
		return err
	})
}

func (l *Lab) apply(n Network) error {
	var side []*fabric.Port
	for _, name := range n.Partition {
		h, err := l.find(strings.TrimSpace(name))
		if err != nil {
			return err
		}
		side = append(side, h.Ports...)
	}
	err := l.fabric.Reshape(func(s *shaping.Shape) {
		set(&s.Latency, n.Latency)
		set(&s.Bandwidth, n.Bandwidth)
		set(&s.MTU, n.SwitchMTU)
	})
	if n.MTU != nil {
		err = errors.Join(err, l.fabric.SetMTU(*n.MTU))
	}
	if n.Heal {
		err = errors.Join(err, l.fabric.Heal())
	}
	if len(side) > 0 {
		err = errors.Join(err, l.fabric.Partition(side))
	}
	return err
}

func set[T any](to, from *T) {
	if from != nil {
		*to = *from
	}
}
