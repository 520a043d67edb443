// Package rtrs opens a block device of an RNBD server, read-only, over the RDMA
// transport RTRS.
package rtrs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
	"github.com/gorxe/gorxe/rxe"
)

// DefaultPort is that of Linux's RNBD server.
const DefaultPort = 1234

// Check returns what is wrong with a device's path and a session's name.
func Check(target, initiator string) error {
	switch {
	case target == "":
		return errors.New("RTRS needs the path of a block device on the server (--target)")
	case max(len(target), len(initiator)) >= nameSize:
		return fmt.Errorf("an RNBD path or session name has at most %d bytes", nameSize-1)
	case strings.ContainsAny(initiator, "/."):
		return fmt.Errorf("the RTRS session name %q may have neither '/' nor '.'", initiator)
	}
	return nil
}

type session struct {
	*ulp.Attempt
	// control carries the set-up and the heartbeats, and io the requests.
	control, io *ulp.Channel
	window      *ulp.Window
	// buffer is the first of the server's. With one request at a time, we need no other.
	buffer rxe.Remote
	limits limits
	device device
}

// New returns a session that has yet to log in.
func New(a *ulp.Attempt) ulp.Session { return &session{Attempt: a} }

func (s *session) Login(ctx context.Context) (id ulp.Identity, err error) {
	if err = s.Step(ctx, "connect", s.connect); err != nil {
		return id, err
	}
	if err = s.Step(ctx, "login", func(ctx context.Context) (detail string, err error) {
		if detail, err = s.login(ctx); err != nil {
			return "", err
		}
		data, err := s.request(ctx, encodeSessionInfo(), sessionInfoSize)
		if err == nil {
			id.Version, err = parseSessionInfo(data)
		}
		return detail, err
	}); err != nil {
		return id, err
	}
	id.Disk = &s.device.Disk
	return id, s.Step(ctx, "open", s.open)
}

func (s *session) connect(ctx context.Context) (detail string, err error) {
	uuids := ulp.Random(32)
	dial := func(index uint16, messageSize int) (*ulp.Channel, error) {
		c, err := s.Dial(ctx, ulp.Terms{PrivateData: encodeConnect(index, uuids), Receives: 4, MessageSize: messageSize, Refusal: refusal})
		if err == nil {
			s.limits, err = parseAccept(c.PrivateData())
		}
		return c, err
	}
	if s.control, err = dial(0, maxInfoSize); err != nil {
		return "", err
	}
	if s.io, err = dial(1, newKeySize); err != nil {
		return "", err
	}
	s.window, err = s.io.NewWindow(ulp.MaxBlockSize)
	return s.io.String(), err
}

func (s *session) login(ctx context.Context) (string, error) {
	// A server keeps the name of a lost session until it misses its heartbeats.
	name := cmp.Or(s.Initiator, fmt.Sprintf("gorxe-%x-%d", s.ID, s.Number))
	if err := s.control.Send(encodeInfoRequest(name)); err != nil {
		return "", err
	}
	m, err := receive(ctx, s.control)
	if err == nil {
		s.buffer, err = parseInfo(m.Data)
	}
	return fmt.Sprintf("session %s, queue depth %d", name, s.limits.depth), err
}

func (s *session) open(ctx context.Context) (string, error) {
	data, err := s.request(ctx, encodeOpen(s.Target), openResponseSize)
	if errors.As(err, new(errno)) {
		return "", fmt.Errorf("RNBD open rejected: %q: %w", s.Target, err)
	} else if err != nil {
		return "", err
	}
	if s.device, err = parseOpen(data, s.Target); err != nil {
		return "", err
	}
	s.LoggedIn = true
	return "read-only", s.device.Check()
}

// answerHeartbeats deals with those that have come since the last read.
func (s *session) answerHeartbeats(ctx context.Context) error {
	for ctx.Err() == nil {
		m, ok, err := s.control.Poll()
		if !ok || err != nil {
			return err
		}
		if _, err := heartbeat(s.control, m); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (s *session) Read(ctx context.Context) ([]byte, error) {
	if err := s.answerHeartbeats(ctx); err != nil {
		return nil, err
	}
	length := s.device.FirstBlocks() * int(s.device.BlockSize)
	data, err := s.request(ctx, encodeRead(s.device.id, length), length)
	if errors.As(err, new(errno)) {
		return nil, fmt.Errorf("RNBD read failed: %w", err)
	} else if err != nil {
		return nil, err
	}
	return s.device.Head(data)
}

func (s *session) Logout(ctx context.Context) error {
	return s.Step(ctx, "close", func(ctx context.Context) (string, error) {
		_, err := s.request(ctx, encodeClose(s.device.id), 0)
		return "", err
	})
}

// request sends an RNBD message, and returns up to length bytes of answer.
func (s *session) request(ctx context.Context, message []byte, length int) ([]byte, error) {
	if length > s.limits.maxIO {
		return nil, fmt.Errorf("the RTRS server takes at most %d bytes at a time, not %d", s.limits.maxIO, length)
	}
	// The server puts its answer at the start of its buffer, and the immediate
	// data tells it where the message ends.
	to := rxe.Remote{Addr: s.buffer.Addr + uint64(length), RKey: s.buffer.RKey}
	if err := s.io.WriteImm(to, encodeRequest(message, s.window.Remote(), length), uint32(length+len(message))); err != nil {
		return nil, err
	}
	m, err := receive(ctx, s.io)
	if err != nil {
		return nil, err
	}
	s.buffer.RKey, err = parseResponse(m, s.buffer.RKey)
	return s.window.Take(length), err
}

// receive returns the next message that is no heartbeat.
func receive(ctx context.Context, c *ulp.Channel) (ulp.Message, error) {
	for {
		m, err := c.Receive(ctx)
		if err != nil {
			return m, err
		}
		if was, err := heartbeat(c, m); !was || err != nil {
			return m, err
		}
	}
}

// heartbeat answers m if it is one.
func heartbeat(c *ulp.Channel, m ulp.Message) (bool, error) {
	if !m.HasImm || m.Imm>>immShift != immHeartbeat {
		return false, nil
	}
	return true, c.WriteImm(rxe.Remote{}, nil, immHeartbeatAck<<immShift)
}
