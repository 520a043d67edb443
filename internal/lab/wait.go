package lab

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/chans"
	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/roce"
)

// The things to wait for.
const (
	listening    = "listening"
	connected    = "connected"
	disconnected = "disconnected"
	qpState      = "qp"
)

// Condition is a state of a host that can be waited for.
type Condition struct {
	count         int
	what          string
	port          uint16 // 0 for any
	state         string
	noTCP, noRDMA bool
}

// ParseCondition reads "listening [rdma:|tcp:]PORT", "connected [PORT]", "disconnected [PORT]" or "qp STATE".
// It takes count listeners, connections or QPs.
func ParseCondition(words []string, count int) (c Condition, err error) {
	const choices = "say listening PORT, connected [PORT], disconnected [PORT] or qp STATE"
	if len(words) == 0 || len(words) > 2 {
		return c, errors.New(choices)
	}
	if c = (Condition{count: count, what: words[0]}); count < 1 || count > 1 && c.what == disconnected {
		return c, errors.New("--count must be positive, and does not go with disconnected")
	}
	arg := strings.Join(words[1:], "")
	switch c.what {
	case qpState:
		states := strings.Fields("RESET INIT RTR RTS SQD SQE ERR")
		if c.state = strings.TrimSuffix(strings.ToUpper(arg), "OR"); !slices.Contains(states, c.state) {
			err = fmt.Errorf("%q is no state of a QP: choose from %s", arg, strings.Join(states, ", "))
		}
		return c, err
	case listening:
		if arg, c.noTCP = strings.CutPrefix(arg, "rdma:"); !c.noTCP {
			arg, c.noRDMA = strings.CutPrefix(arg, "tcp:")
		}
	case connected, disconnected:
		if len(words) == 1 {
			return c, nil
		}
	default:
		return c, fmt.Errorf("%q is nothing to wait for: %s", c.what, choices)
	}
	port, err := strconv.ParseUint(arg, 10, 16)
	if c.port = uint16(port); err != nil || port == 0 {
		return c, fmt.Errorf("%q is not a port: write a number from 1 to 65535", arg)
	}
	return c, nil
}

// Wait returns once the daemon of t is in that state. If host is not "", it is that host of
// the client's lab, whose TCP listeners count too. If ctx ends first, the error tells what was there instead.
func (c Client) Wait(ctx context.Context, host string, t daemon.Target, want Condition) error {
	if want.noRDMA && host == "" {
		return errors.New("a TCP listener is found only on a lab's host; name one with --host")
	}
	const longestPause = 20 * time.Millisecond
	for pause := time.Millisecond; ; pause = min(2*pause, longestPause) {
		// Each look is finished, so that even a timeout of 0 gets an answer.
		n, seen, err := c.look(context.WithoutCancel(ctx), host, t, want)
		switch {
		case err != nil && host != "": // a crash explains it best
			if h, hostErr := c.Host(ctx, host); hostErr == nil && h.Check() != nil {
				return h.Check()
			}
			return err
		case err != nil:
			return err
		case want.what == disconnected && n == 0, want.what != disconnected && n >= want.count:
			return nil
		case chans.Sleep(ctx, pause) != nil:
			return fmt.Errorf("%w; %s", context.Cause(ctx), seen)
		}
	}
}

// look returns how many things match, and words for all of their kind.
func (c Client) look(ctx context.Context, host string, t daemon.Target, want Condition) (n int, seen string, err error) {
	found := map[string]int{}
	add := func(text string, matches bool) {
		if found[text]++; matches {
			n++
		}
	}
	if want.what == qpState {
		qps, err := daemon.QPsCall().Ask(ctx, t, daemon.None{}, nil)
		for _, q := range qps {
			if q.QPN != roce.GSIQPN {
				add(q.State, q.State == want.state)
			}
		}
		return n, describe("QPs", found), err
	}
	conns, err := daemon.ConnsCall().Ask(ctx, t, daemon.ConnsArgs{Listeners: want.what == listening}, nil)
	if want.what != listening {
		for _, conn := range conns {
			port := conn.Remote.Port()
			if conn.Passive {
				port = conn.Local.Port()
			}
			up := conn.State == attach.StateEstablished && (want.port == 0 || want.port == port)
			// A program that does not answer may have any connection.
			add(fmt.Sprintf("%s for port %d", conn.State, port), up || want.what == disconnected && conn.State == daemon.StateSilent)
		}
		return n, describe("connections", found), err
	}
	listed := map[string]bool{}
	for _, conn := range conns {
		// A program's wildcard listener is listed on each device.
		if key := fmt.Sprint(conn.Local, conn.PID); conn.State == attach.StateListen && !conn.BuiltIn && !listed[key] {
			listed[key] = true
			add(fmt.Sprint("rdma:", conn.Local.Port()), !want.noRDMA && conn.Local.Port() == want.port)
		}
	}
	if err == nil && host != "" && !want.noTCP && n < want.count {
		var ports []uint16
		ports, err = ask[[]uint16](ctx, c, callTCP, host)
		for _, port := range ports {
			add(fmt.Sprint("tcp:", port), port == want.port)
		}
	}
	return n, describe("listeners", found), err
}

func describe(things string, found map[string]int) string {
	const most = 10
	if len(found) == 0 {
		return "there are no " + things
	}
	texts := slices.Sorted(maps.Keys(found))
	for i, text := range texts {
		if found[text] > 1 {
			texts[i] = fmt.Sprintf("%s (%d)", text, found[text])
		}
	}
	if len(texts) > most {
		texts = append(texts[:most], "...")
	}
	return "the " + things + " are: " + strings.Join(texts, ", ")
}
