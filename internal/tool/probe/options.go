package probe

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"
	"unicode"

	"github.com/gorxe/gorxe/internal/dscp"
	"github.com/gorxe/gorxe/internal/tool/probe/iser"
	"github.com/gorxe/gorxe/internal/tool/probe/nvmeof"
	"github.com/gorxe/gorxe/internal/tool/probe/rds"
	"github.com/gorxe/gorxe/internal/tool/probe/rtrs"
	"github.com/gorxe/gorxe/internal/tool/probe/scsi"
	"github.com/gorxe/gorxe/internal/tool/probe/srp"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
)

// Protocol is what a target speaks.
type Protocol string

// The protocols.
const (
	NVMeOF Protocol = "nvmeof"
	ISER   Protocol = "iser"
	SRP    Protocol = "srp"
	RTRS   Protocol = "rtrs"
	RDS    Protocol = "rds"
)

// DefaultTimeout is how long a target may take over a step.
const DefaultTimeout = 10 * time.Second

// protocol is what Run needs to know of one.
type protocol struct {
	port  uint16
	check func(target, initiator string) error
	// initiator is nil if there is no default name.
	initiator func(guid uint64) string
	// The range of Options.Unit, which is empty if there are no units.
	minUnit, maxUnit uint32
	session          func(*ulp.Attempt) ulp.Session
}

// Check fails unless p is one of the protocols.
func (p Protocol) Check() error {
	if _, ok := p.lookup(netip.Addr{}); !ok {
		return fmt.Errorf("unknown protocol %q: choose nvmeof, iser, srp, rtrs or rds", p)
	}
	return nil
}

func (p Protocol) lookup(host netip.Addr) (protocol, bool) {
	found, ok := map[Protocol]protocol{
		NVMeOF: {nvmeof.DefaultPort, nvmeof.Check, nvmeof.DefaultInitiator, 1, 0xfffffffe, nvmeof.New},
		ISER:   {iser.DefaultPort, iser.Check, iser.DefaultInitiator, 0, scsi.MaxLUN, iser.New},
		SRP:    {srp.DefaultPort, srp.Check, srp.DefaultInitiator, 0, scsi.MaxLUN, srp.New},
		RTRS:   {rtrs.DefaultPort, rtrs.Check, nil, 0, 0, rtrs.New},
		RDS:    {rds.DefaultPort(host), rds.Check, nil, 0, 0, rds.New},
	}[p]
	return found, ok
}

// Options describe a probe.
type Options struct {
	Protocol Protocol `json:"protocol"`
	// Host may have port 0, for the protocol's usual one.
	Host netip.AddrPort `json:"host"`
	// Target is the subsystem NQN, the target IQN, the SRP service GUID or the RNBD
	// device path. Without it, NVMe-oF asks the discovery service.
	Target string `json:"target,omitzero"`
	// Initiator is the host NQN, the iSCSI name, the SRP port ID or the RTRS session
	// name. The first three are by default made from the device's GUID.
	Initiator string `json:"initiator,omitzero"`
	// Unit is the namespace or LUN to read, by default the first disk.
	Unit *uint32 `json:"unit,omitzero"`
	// Timeout limits each step. The default is [DefaultTimeout].
	Timeout time.Duration `json:"timeout,omitzero"`
	// Hold keeps the session for this long, reads once a second, and logs in again
	// after an outage.
	Hold time.Duration `json:"hold,omitzero"`
	// DSCP marks the packets of both directions.
	DSCP dscp.Value `json:"dscp,omitzero"`
}

// Complete fills in the defaults and checks the options.
func (o *Options) Complete() error {
	host := o.Host.Addr().Unmap() // RDS's port depends on the family
	p, ok := o.Protocol.lookup(host)
	switch {
	case !ok:
		return o.Protocol.Check()
	case !host.IsValid():
		return errors.New("a probe needs a host")
	case o.Timeout < 0 || o.Hold < 0:
		return errors.New("the timeout and the time to hold must not be negative")
	case strings.ContainsFunc(o.Target+o.Initiator, unicode.IsControl):
		return errors.New("the names of the target and the initiator may have no control characters")
	case o.Unit != nil && (p.maxUnit == 0 || !o.ReadsDisk()):
		return errors.New("only an NVMe subsystem, or an iSER or SRP target, has units to choose from")
	case o.Unit != nil && (*o.Unit < p.minUnit || *o.Unit > p.maxUnit):
		return fmt.Errorf("the unit must be from %d to %d", p.minUnit, p.maxUnit)
	}
	o.Host = netip.AddrPortFrom(host, cmp.Or(o.Host.Port(), p.port))
	o.Timeout = cmp.Or(o.Timeout, DefaultTimeout)
	return p.check(o.Target, o.Initiator)
}

// ReadsDisk reports whether the probe is of a kind that has data to return.
func (o *Options) ReadsDisk() bool {
	discovery := o.Protocol == NVMeOF && (o.Target == "" || o.Target == nvmeof.DiscoveryNQN)
	return o.Protocol != RDS && !discovery
}
