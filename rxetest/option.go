package rxetest

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/rxe"
)

// An Option changes how [NewNetwork] or [Explore] works. One that is given to a
// function it is not meant for fails the test. The zero Option changes nothing.
type Option struct {
	apply func(*settings) error
}

type settings struct {
	exploring     bool
	veth, strict  bool
	strictDevices bool

	faults   []explore.Fault
	pairs    int
	deadline time.Duration
	// patience is the real time that one case may take without sending a packet.
	patience  time.Duration
	stormSize int
	only      explore.Case
}

func (s *settings) take(opts []Option) error {
	for _, o := range opts {
		if o.apply == nil {
			continue
		}
		if err := o.apply(s); err != nil {
			return err
		}
	}
	return nil
}

// Veth makes [NewNetwork] build the network in Linux: each host is a network
// namespace with a veth pair to a bridge, and its device uses AF_PACKET. It needs
// [Main] and real time, but not root.
func Veth() Option {
	return Option{func(s *settings) error {
		if s.veth = true; s.exploring {
			return errors.New("the option Veth is not for Explore, which needs virtual time")
		}
		return nil
	}}
}

// Strict makes [NewNetwork] or [Explore] fail the test for risks as well as for
// harm: for a QP that is destroyed with work outstanding, say, or an ID in timewait.
func Strict() Option {
	return Option{func(s *settings) error {
		s.strict = true
		return nil
	}}
}

// StrictDevices gives every host of [NewNetwork] or [Explore] a device with [rxe.Config.Strict],
// as gorxe exec --strict does, and so fails the test for mistakes that software forgives: a
// buffer that changes in flight, a queue full of unsignalled sends, a send that is never received.
func StrictDevices() Option {
	return Option{func(s *settings) error {
		s.strictDevices = true
		return nil
	}}
}

func exploreOption(name string, apply func(*settings) error) Option {
	return Option{func(s *settings) error {
		if !s.exploring {
			return fmt.Errorf("the option %s is for Explore, not for NewNetwork", name)
		}
		if err := apply(s); err != nil {
			return fmt.Errorf("the option %s: %w", name, err)
		}
		return nil
	}}
}

// Faults sets what [Explore] does to each packet. The default is [Drop],
// [Duplicate], [Delay], [LinkDown] and [Crash].
func Faults(faults ...Fault) Option {
	return exploreOption("Faults", func(s *settings) error {
		s.faults = nil
		for _, name := range faults {
			f := explore.Fault(name)
			if err := f.Check(); err != nil {
				return err
			}
			if !slices.Contains(s.faults, f) {
				s.faults = append(s.faults, f)
			}
		}
		if len(s.faults) == 0 {
			return errors.New("name at least one fault")
		}
		return nil
	})
}

// Pairs makes [Explore] also run up to budget cases with two faults. The second hits
// any packet that follows the first, including those that the first brought about.
// If there are more pairs than that, a fixed sample runs; with math.MaxInt all do.
func Pairs(budget int) Option {
	return exploreOption("Pairs", func(s *settings) error {
		if s.pairs = budget; budget < 0 {
			return errors.New("the budget must not be negative")
		}
		return nil
	})
}

// Timeout sets the virtual time after which [Explore] calls a case hung.
// The default, 20 minutes, outlasts the connection manager's longest wait.
func Timeout(d time.Duration) Option {
	return exploreOption("Timeout", func(s *settings) error {
		if s.deadline = d; d <= 0 {
			return errors.New("the time must be positive")
		}
		return nil
	})
}

// Only makes [Explore] run just the case of that name, as a regression test would.
func Only(name string) Option {
	return exploreOption("Only", func(s *settings) (err error) {
		s.only, err = explore.ParseCase(name)
		return err
	})
}

// A HostOption changes a host that [Network.AddHost] makes. The zero HostOption
// changes nothing.
type HostOption struct {
	device     func(*rxe.Config)
	cm         func(*cm.Config)
	interfaces *int
}

// DeviceConfig lets adjust change the configuration of the host's device, at each
// start. The device is named after the host, and has NoProbes set, so that it sends
// no packet that the protocol does not call for.
func DeviceConfig(adjust func(*rxe.Config)) HostOption { return HostOption{device: adjust} }

// CMConfig lets adjust change the configuration of the host's connection manager,
// at each start.
func CMConfig(adjust func(*cm.Config)) HostOption { return HostOption{cm: adjust} }
