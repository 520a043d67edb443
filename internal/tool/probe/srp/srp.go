// Package srp logs in to a target of the SCSI RDMA Protocol. The login travels
// in the connection's handshake, and there is no logout.
package srp

import (
	"context"
	"fmt"

	"github.com/gorxe/gorxe/internal/tool/probe/scsi"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
)

// DefaultPort is the customary one. Linux's target has none until it is told.
const DefaultPort = 5555

// Check returns what is wrong with the names of a target and an initiator.
func Check(target, initiator string) error {
	if target == "" {
		return fmt.Errorf("SRP needs the target's service GUID (--target); Linux has it in %s", serviceGUIDPath)
	}
	_, err := targetID(target)
	if err == nil && initiator != "" {
		_, err = initiatorID(initiator)
	}
	return err
}

// DefaultInitiator returns the port ID of the device with this GUID.
func DefaultInitiator(guid uint64) string { return fmt.Sprintf("0x%032x", guid) }

type session struct {
	*ulp.Attempt
	disk    *scsi.Unit
	channel *ulp.Channel
	window  *ulp.Window
	credits int64
	tag     uint64
}

// New returns a session that has yet to log in.
func New(a *ulp.Attempt) ulp.Session { return &session{Attempt: a} }

func (s *session) Login(ctx context.Context) (id ulp.Identity, err error) {
	if err = s.Step(ctx, "login", s.login); err == nil {
		s.disk, id, err = scsi.Identify(ctx, s.Attempt, s.command)
	}
	return id, err
}

func (s *session) login(ctx context.Context) (detail string, err error) {
	// A login may end the other channels of its port ID. That rids the target of
	// ours from before an outage, but must not hit the host whose ID we borrow.
	// A probe that was hit does not hit back, or two would never stop.
	req := loginRequest{endOthers: s.Orphaned && s.Initiator == DefaultInitiator(s.PD.Device().GUID())}
	if req.target, err = targetID(s.Target); err != nil {
		return "", err
	}
	if req.initiator, err = initiatorID(s.Initiator); err != nil {
		return "", err
	}
	s.channel, err = s.Dial(ctx, ulp.Terms{PrivateData: req.encode(), Receives: 8, MessageSize: maxResponse, Refusal: req.refusal})
	if err != nil {
		return "", err
	}
	if s.credits, err = parseLoginResponse(s.channel.PrivateData()); err != nil {
		return "", err
	}
	s.LoggedIn = true
	s.window, err = s.channel.NewWindow(ulp.MaxBlockSize)
	return fmt.Sprintf("%v, %d credits", s.channel, s.credits), err
}

func (s *session) command(ctx context.Context, c scsi.Command) (scsi.Reply, error) {
	for s.credits <= 0 {
		if iu, err := s.receive(ctx); err != nil {
			return scsi.Reply{}, ulp.Stalled(err, "the SRP target grants no credit for a command; it may be overloaded")
		} else if iu.kind == typeResponse {
			return scsi.Reply{}, ulp.Malformed("an SRP response came with no command outstanding")
		}
	}
	s.credits--
	s.tag++
	if err := s.channel.Send(encodeCommand(s.tag, c, s.window.Remote())); err != nil {
		return scsi.Reply{}, err
	}
	for {
		switch iu, err := s.receive(ctx); {
		case err != nil:
			return scsi.Reply{}, err
		case iu.kind != typeResponse:
		case iu.tag != s.tag:
			return scsi.Reply{}, ulp.Malformed("the SRP response has tag %d, not %d", iu.tag, s.tag)
		default:
			return scsi.Reply{Status: iu.status, Sense: iu.sense, Data: s.window.Take(c.Length)}, nil
		}
	}
}

// receive takes the next information unit, and answers it if it is a request.
func (s *session) receive(ctx context.Context) (unit, error) {
	m, err := s.channel.Receive(ctx)
	if err != nil {
		return unit{}, err
	}
	iu, err := parseUnit(m.Data)
	s.credits += int64(iu.credits)
	if err == nil && iu.kind != typeResponse {
		err = s.channel.Send(iu.answer())
	}
	return iu, err
}

func (s *session) Logout(context.Context) error { return nil }

func (s *session) Read(ctx context.Context) ([]byte, error) { return s.disk.Read(ctx) }
