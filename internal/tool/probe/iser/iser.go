// Package iser logs in to an iSCSI target over RDMA (RFC 7143 and RFC 7145).
package iser

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/gorxe/gorxe/internal/tool/probe/scsi"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
)

// DefaultPort is iSCSI's.
const DefaultPort = 3260

// Check returns what is wrong with the names of a target and an initiator.
func Check(target, initiator string) error {
	const maxName = 223
	switch {
	case target == "":
		return errors.New("iSER needs the target's IQN (--target)")
	case max(len(target), len(initiator)) > maxName:
		return fmt.Errorf("an iSCSI name has at most %d bytes", maxName)
	}
	return nil
}

// DefaultInitiator returns the name of the device with this GUID.
func DefaultInitiator(guid uint64) string { return fmt.Sprintf("eui.%016X", guid) }

type session struct {
	*ulp.Attempt
	channel *ulp.Channel
	window  *ulp.Window
	disk    *scsi.Unit

	tag, cmdSN, expStatSN uint32
	// maxCmdSN ends the target's command window. It drops a later command in silence.
	maxCmdSN uint32
	// dismissed means that the target has asked for a logout.
	dismissed bool
}

// New returns a session that has yet to log in.
func New(a *ulp.Attempt) ulp.Session {
	return &session{Attempt: a, maxCmdSN: math.MaxUint32} // one before the first CmdSN
}

func (s *session) Login(ctx context.Context) (id ulp.Identity, err error) {
	if err = s.Step(ctx, "connect", s.connect); err != nil {
		return id, err
	}
	if err = s.Step(ctx, "login", s.login); err != nil {
		return id, err
	}
	s.disk, id, err = scsi.Identify(ctx, s.Attempt, s.command)
	return id, err
}

func (s *session) connect(ctx context.Context) (detail string, err error) {
	s.channel, err = s.Dial(ctx, ulp.Terms{
		// Addresses are not zero-based, and our keys cannot be invalidated.
		PrivateData: []byte{0xc0, 0, 0, 0},
		Receives:    8, MessageSize: headersSize + maxSegment,
		Refusal: func([]byte) error {
			return errors.New("iSER connection rejected: the portal is not enabled, is out of resources or is not iSER's")
		},
	})
	if err != nil {
		return "", err
	}
	s.window, err = s.channel.NewWindow(ulp.MaxBlockSize)
	return s.channel.String(), err
}

// login goes straight to the operational stage, and so offers no authentication.
func (s *session) login(ctx context.Context) (string, error) {
	const maxRounds = 8
	offer := loginKeys(s.Initiator, s.Target)
	keys, agreed := offer, map[string]string{}
	for range maxRounds {
		req := s.newPDU(opLogin|immediate, flagsToFullFeature, keys)
		// An ISID of the random type. It is the same after an outage, so that the new
		// session replaces the old, and no other session is touched.
		copy(req.header()[8:], append([]byte{0x80, 0}, s.ID[:]...))
		rsp, err := s.exchange(ctx, req, opLoginResponse)
		if errors.Is(err, ulp.ErrHungUp) {
			// Linux disconnects so soon after a refusal that this often never leaves.
			return "", fmt.Errorf("iSCSI login rejected: no target %q here, or none for initiator %q without authentication; "+
				"the target hung up before it said which", s.Target, s.Initiator)
		} else if err != nil {
			return "", err
		}
		answers, done, err := parseLogin(rsp, s.Initiator, s.Target)
		if err != nil {
			return "", err
		}
		keys = nil
		for _, pair := range answers {
			key, value, _ := strings.Cut(pair, "=")
			if agreed[key] = value; needsAnswer(key, offer) {
				keys = append(keys, key+"=NotUnderstood")
			}
		}
		if done {
			if agreed["RDMAExtensions"] == "No" {
				return "", errors.New("iSER login failed: the target declines RDMAExtensions on this portal")
			}
			s.LoggedIn = true
			return fmt.Sprintf("session %d", be.Uint16(rsp.header()[14:])), nil
		}
	}
	return "", ulp.Malformed("the iSCSI login is not over after %d rounds", maxRounds)
}

func (s *session) command(ctx context.Context, c scsi.Command) (scsi.Reply, error) {
	if err := s.awaitTurn(ctx); err != nil {
		return scsi.Reply{}, err
	}
	s.tag++
	req := s.newPDU(opCommand, flagsSimpleRead, nil)
	req.setCommand(c, s.window.Remote())
	s.cmdSN++
	rsp, err := s.exchange(ctx, req, opResponse)
	if err != nil {
		return scsi.Reply{}, err
	}
	reply, err := parseResponse(rsp)
	reply.Data = s.window.Take(c.Length)
	return reply, err
}

// awaitTurn waits until the target will take the next command.
func (s *session) awaitTurn(ctx context.Context) error {
	for !s.dismissed && before(s.maxCmdSN, s.cmdSN) {
		rsp, err := s.receive(ctx)
		if err != nil {
			return ulp.Stalled(err, "the iSCSI target keeps its command window closed; it may be overloaded")
		}
		if rsp != nil {
			return ulp.Malformed("an iSCSI PDU with opcode %#02x came with no request outstanding", rsp.op())
		}
	}
	if s.dismissed {
		return errors.New("the iSCSI target asks this initiator to log out")
	}
	return nil
}

func (s *session) Read(ctx context.Context) ([]byte, error) { return s.disk.Read(ctx) }

func (s *session) Logout(ctx context.Context) error {
	return s.Step(ctx, "logout", func(ctx context.Context) (string, error) {
		s.tag++
		rsp, err := s.exchange(ctx, s.newPDU(opLogout|immediate, flagFinal, nil), opLogoutResponse)
		if err == nil && rsp.header()[2] != 0 {
			err = fmt.Errorf("the iSCSI target did not close the session (response %d)", rsp.header()[2])
		}
		return "", err
	})
}

func (s *session) newPDU(op, flags byte, keys []string) pdu {
	p := newPDU(op, flags, keys)
	be.PutUint32(p.header()[16:], s.tag)
	be.PutUint32(p.header()[24:], s.cmdSN)
	be.PutUint32(p.header()[28:], s.expStatSN)
	return p
}

// exchange sends a request and waits for its response.
func (s *session) exchange(ctx context.Context, req pdu, want byte) (rsp pdu, err error) {
	err = s.channel.Send(req)
	for err == nil && rsp == nil {
		rsp, err = s.receive(ctx)
	}
	if err == nil && (rsp.op() != want || rsp.tag() != s.tag) {
		err = ulp.Malformed("an iSCSI PDU has opcode %#02x and tag %d, not %#02x and %d", rsp.op(), rsp.tag(), want, s.tag)
	}
	return rsp, err
}

// receive takes the next PDU. It returns a response, and deals with any other itself.
func (s *session) receive(ctx context.Context) (pdu, error) {
	m, err := s.channel.Receive(ctx)
	if err != nil {
		return nil, err
	}
	p, err := parsePDU(m.Data)
	if err != nil {
		return nil, err
	}
	// A window never shrinks, and one of negative size is void (RFC 7143, 4.2.2.1).
	if before(s.maxCmdSN, p.maxCmdSN()) && !before(p.maxCmdSN(), p.expCmdSN()-1) {
		s.maxCmdSN = p.maxCmdSN()
	}
	if p.op() == opNopIn {
		return nil, s.answerPing(p)
	}
	s.expStatSN = p.statSN() + 1
	switch p.op() {
	case opAsync:
		logOut, err := parseAsync(p)
		s.dismissed = s.dismissed || logOut
		return nil, err
	case opReject:
		return nil, fmt.Errorf("the iSCSI target rejected the request (reason %#02x)", p.header()[2])
	}
	return p, nil
}

func (s *session) answerPing(ping pdu) error {
	transferTag := ping.header()[20:24]
	if be.Uint32(transferTag) == noTag {
		return nil
	}
	p := s.newPDU(opNopOut|immediate, flagFinal, nil)
	copy(p.header()[8:16], ping.header()[8:16])
	be.PutUint32(p.header()[16:], noTag)
	copy(p.header()[20:], transferTag)
	return s.channel.Send(p)
}
