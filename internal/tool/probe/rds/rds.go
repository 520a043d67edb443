// Package rds pings a host that runs Reliable Datagram Sockets over RDMA. Its
// kernel answers by itself, with no socket open.
//
// The two ends are peers, and there is one connection for each pair of addresses.
// Once a kernel has had one it keeps calling back, and refuses our request while
// its own is pending. So this side listens while it dials.
package rds

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
)

// DefaultPort returns the port that RDS listens on for an address's family.
func DefaultPort(addr netip.Addr) uint16 {
	if addr.Is6() {
		return 16385
	}
	return 18634
}

// Check refuses names, of which RDS has none.
func Check(target, initiator string) error {
	if target != "" || initiator != "" {
		return errors.New("RDS knows hosts by their addresses alone: leave out --target and --initiator")
	}
	return nil
}

type session struct {
	*ulp.Attempt
	local   netip.Addr
	channel *ulp.Channel
	version version

	sent, received uint64 // sequence numbers
	// missing is what is yet to come of a message in fragments.
	missing int64
}

// New returns a session that has yet to connect.
func New(a *ulp.Attempt) ulp.Session { return &session{Attempt: a} }

func (s *session) Login(ctx context.Context) (ulp.Identity, error) {
	err := s.Step(ctx, "connect", s.connect)
	s.LoggedIn = err == nil
	return ulp.Identity{Version: fmt.Sprintf("RDS %d.%d", s.version.major, s.version.minor)}, err
}

func (s *session) connect(ctx context.Context) (detail string, err error) {
	if s.local, err = s.Source(ctx); err != nil {
		return "", err
	}
	// If another probe has the port, dialling is all that we can do.
	listener, err := s.Manager.Listen(netip.AddrPortFrom(s.local, DefaultPort(s.local)).String(), cm.ListenConfig{TOS: s.TOS})
	if err == nil {
		defer listener.Close()
	}
	for refused := false; ; refused = true {
		if s.channel, err = s.Dial(ctx, s.terms(oldVersion)); err == nil {
			s.version, err = parseHello(s.channel.PrivateData(), s.local.Is6())
			return s.channel.String(), err
		}
		if refused && errors.Is(ctx.Err(), context.DeadlineExceeded) {
			return "", errRefused
		} else if !errors.Is(err, errRefused) {
			return "", err
		}
		if s.awaitCall(ctx, listener) {
			return s.channel.String() + ", at the peer's request", nil
		}
	}
}

func (s *session) terms(v version) ulp.Terms {
	return ulp.Terms{
		PrivateData: encodeHello(s.local, s.Host.Addr(), v),
		Receives:    32, MessageSize: headerSize + fragmentSize,
		Refusal: func([]byte) error { return errRefused },
	}
}

// awaitCall gives the peer a moment to call, and reports whether that made a
// connection. The moment is random, so that two callers do not collide for ever.
func (s *session) awaitCall(ctx context.Context, listener *cm.Listener) bool {
	moment, cancel := context.WithTimeout(ctx, 200*time.Millisecond+rand.N(400*time.Millisecond))
	defer cancel()
	for listener != nil && moment.Err() == nil {
		req, err := listener.Next(moment)
		if err != nil {
			break
		}
		s.version, err = parseHello(req.PrivateData(), s.local.Is6())
		if err != nil || req.RemoteAddr().Addr().WithZone("") != s.Host.Addr().WithZone("") {
			_ = req.Reject(nil) // it calls again
			continue
		}
		s.channel, err = s.Accept(ctx, req, s.terms(s.version))
		return err == nil
	}
	<-moment.Done()
	return false
}

// Read pings.
func (s *session) Read(ctx context.Context) ([]byte, error) {
	// A port of its own tells this ping's reply from one that the peer repeats
	// from an earlier connection.
	port := 0x8000 + rand.N[uint16](0x8000)
	s.sent++
	if err := s.channel.Send(header{sequence: s.sent, ack: s.received, srcPort: port}.encode()); err != nil {
		return nil, err
	}
	for {
		h, err := s.receive(ctx)
		if err != nil || h.srcPort == 0 && h.dstPort == port {
			return nil, err
		}
	}
}

// receive returns the header of the next whole message.
func (s *session) receive(ctx context.Context) (header, error) {
	for {
		m, err := s.channel.Receive(ctx)
		if err != nil {
			return header{}, err
		}
		h, err := parseHeader(m.Data)
		if err != nil {
			return h, err
		}
		if s.missing == 0 {
			s.missing = int64(h.length)
		}
		if s.missing = max(s.missing-int64(len(m.Data)-headerSize), 0); s.missing > 0 {
			continue
		}
		s.received = max(s.received, h.sequence)
		if h.flags&flagAckRequired != 0 {
			err = s.acknowledge()
		}
		return h, err
	}
}

func (s *session) acknowledge() error { return s.channel.Send(header{ack: s.received}.encode()) }

// Logout acknowledges the replies, which the peer would otherwise keep.
func (s *session) Logout(ctx context.Context) error {
	return s.Step(ctx, "acknowledge", func(ctx context.Context) (string, error) {
		if err := s.acknowledge(); err != nil {
			return "", err
		}
		return "", s.channel.Flush(ctx)
	})
}
