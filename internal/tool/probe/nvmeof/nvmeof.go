// Package nvmeof connects to an NVMe over Fabrics subsystem or discovery service.
// The only command that it sends to a namespace is Read.
package nvmeof

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
)

// DefaultPort is the one assigned to NVMe over RDMA.
const DefaultPort = 4420

// DiscoveryNQN names the discovery service, as does an empty target.
const DiscoveryNQN = "nqn.2014-08.org.nvmexpress.discovery"

const uuidNQN = "nqn.2014-08.org.nvmexpress:uuid:"

// Check returns what is wrong with the names of a subsystem and a host.
func Check(target, initiator string) error {
	const maxNQN = 223
	if max(len(target), len(initiator)) > maxNQN {
		return fmt.Errorf("an NQN has at most %d bytes", maxNQN)
	}
	return nil
}

// DefaultInitiator returns the host NQN of the device with this GUID.
func DefaultInitiator(guid uint64) string {
	return fmt.Sprintf("%s%08x-%04x-8000-8000-%012x", uuidNQN, guid>>32, guid>>16&0xffff, guid&0xffff)
}

type session struct {
	*ulp.Attempt
	admin, io  *queue
	controller uint16
	caps       capabilities
	namespace  namespace
}

// New returns a session that has yet to log in.
func New(a *ulp.Attempt) ulp.Session { return &session{Attempt: a, controller: anyController} }

func (s *session) Login(ctx context.Context) (id ulp.Identity, err error) {
	var discovery bool
	step := func(name string, f func(context.Context) (string, error)) {
		if err == nil {
			err = s.Step(ctx, name, f)
		}
	}
	step("connect", func(ctx context.Context) (_ string, err error) {
		if s.admin, err = dialQueue(ctx, s.Attempt, 0, queueSize, 0); err != nil {
			return "", err
		}
		return s.admin.channel.String(), nil
	})
	step("login", s.login)
	step("enable", s.enable)
	step("identify", func(ctx context.Context) (string, error) {
		data, err := s.identify(ctx, identifyController, 0)
		if err == nil {
			id, discovery, err = parseController(data)
		}
		if discovery = discovery || s.subsystem() == DiscoveryNQN; err != nil || discovery {
			return "discovery service", err
		}
		id.Disk = &s.namespace.Disk
		err = s.findNamespace(ctx)
		return id.Disk.Name, err
	})
	if discovery {
		step("discover", func(ctx context.Context) (_ string, err error) {
			id.Subsystems, err = s.discover(ctx)
			return "", err
		})
	} else {
		step("I/O queue", s.openIO)
	}
	return id, err
}

func (s *session) subsystem() string { return cmp.Or(s.Target, DiscoveryNQN) }

func (s *session) login(ctx context.Context) (string, error) {
	// With a keep-alive, the target ends by itself a session that an outage took
	// from us. A discovery service need not support one.
	var keepAlive time.Duration
	if s.Hold || s.subsystem() != DiscoveryNQN {
		keepAlive = 5*time.Second + min(3*s.Timeout, time.Hour)
	}
	result, err := s.connect(ctx, s.admin, keepAlive)
	if err == nil && result&resultNeedsAuthentication != 0 {
		err = errors.New("NVMe-oF login failed: the subsystem demands authentication, which the probe does not offer")
	}
	s.controller = uint16(result)
	return fmt.Sprint("controller ", s.controller), err
}

// connect sends the fabrics command that ties a queue to a controller.
func (s *session) connect(ctx context.Context, q *queue, keepAlive time.Duration) (uint64, error) {
	data := make([]byte, 1024)
	id := sha256.Sum256([]byte(s.Initiator))
	if uuid, ok := parseUUIDNQN(s.Initiator); ok {
		copy(id[:], uuid)
	}
	copy(data, id[:16])
	le.PutUint16(data[16:], s.controller)
	copy(data[offsetSubsystemNQN:], s.subsystem())
	copy(data[offsetHostNQN:], s.Initiator)
	from, err := q.channel.Offer(data)
	if err != nil {
		return 0, err
	}
	c := newCommand(opFabrics, fabricsConnect, uint32(q.id)<<16, uint32(q.size-1), uint32(keepAlive.Milliseconds()))
	c.setData(from, len(data))
	done, err := q.exchange(ctx, c)
	if err == nil && done.status != 0 {
		err = connectRefusal(done, s.subsystem(), s.Initiator)
	}
	return done.result, err
}

func (s *session) enable(ctx context.Context) (string, error) {
	caps, err := s.admin.run(ctx, "Property Get", newCommand(opFabrics, fabricsGet, 1, propertyCAP))
	if err != nil {
		return "", err
	}
	s.caps = capabilities(caps)
	err = s.configure(ctx, 0, statusReady, statusReady)
	s.LoggedIn = err == nil // only a controller that is ready can be shut down
	return "", err
}

// configure enables the controller with the extra bits set, and waits until the
// bits of its status that are in mask equal want.
func (s *session) configure(ctx context.Context, extra uint32, mask, want uint64) error {
	_, err := s.admin.run(ctx, "Property Set", newCommand(opFabrics, fabricsSet, 0, propertyCC, s.caps.configuration()|extra))
	for err == nil {
		var status uint64
		switch status, err = s.admin.run(ctx, "Property Get", newCommand(opFabrics, fabricsGet, 0, propertyCSTS)); {
		case err != nil:
		case status&statusFatal != 0:
			return errors.New("the NVMe controller reports a fatal error")
		case status&mask == want:
			return nil
		default:
			if err = chans.Sleep(ctx, 10*time.Millisecond); err != nil {
				return ulp.Stalled(err, fmt.Sprintf("the NVMe controller's status stays at %#x", status))
			}
		}
	}
	return err
}

func (s *session) identify(ctx context.Context, what, namespace uint32) ([]byte, error) {
	return s.admin.read(ctx, "Identify", newCommand(opIdentify, namespace, what), pageSize)
}

func (s *session) findNamespace(ctx context.Context) error {
	data, err := s.identify(ctx, identifyActive, 0)
	if err != nil {
		return err
	}
	active := parseNamespaceList(data)
	if len(active) == 0 {
		return errors.New("the subsystem has no active namespace")
	}
	id := *cmp.Or(s.Unit, &active[0])
	if full := len(active) == pageSize/4; !full && !slices.Contains(active, id) {
		return fmt.Errorf("the subsystem has no namespace %d, only %v", id, active)
	}
	if data, err = s.identify(ctx, identifyNamespace, id); err == nil {
		s.namespace, err = parseNamespace(data, id)
	}
	return err
}

func (s *session) openIO(ctx context.Context) (_ string, err error) {
	if _, err = s.admin.run(ctx, "Set Features", newCommand(opSetFeatures, 0, featureQueues, 0)); err != nil {
		return "", err
	}
	size := min(queueSize, max(int(s.caps&math.MaxUint16)+1, 2))
	if s.io, err = dialQueue(ctx, s.Attempt, 1, size, s.controller); err == nil {
		_, err = s.connect(ctx, s.io, 0)
	}
	return "", err
}

func (s *session) Read(ctx context.Context) ([]byte, error) {
	if s.Hold {
		if _, err := s.admin.run(ctx, "Keep Alive", newCommand(opKeepAlive, 0)); err != nil {
			return nil, err
		}
	}
	if s.io == nil {
		return nil, nil
	}
	ns := &s.namespace
	blocks := ns.FirstBlocks()
	data, err := s.io.read(ctx, "Read", newCommand(opRead, ns.id, 0, 0, uint32(blocks-1)), blocks*ns.stride)
	if err != nil {
		return nil, err
	}
	return ns.Head(ns.withoutMetadata(data))
}

// Logout ends the I/O queue, and then shuts the controller down.
func (s *session) Logout(ctx context.Context) error {
	return s.Step(ctx, "shut down", func(ctx context.Context) (string, error) {
		if s.io != nil {
			if err := s.io.channel.Disconnect(ctx); err != nil {
				return "", err
			}
		}
		return "", s.configure(ctx, configShutdown, statusShutdownMask, statusShutdownDone)
	})
}
