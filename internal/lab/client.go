package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/hostnames"
)

// Env is the variable that names a lab's control socket to its processes.
const Env = hostnames.LabEnv

// patience is how long a call may take. A restart waits for programs and for the kernel.
const patience = time.Minute

// ErrOutside means that the process is not in a lab.
var ErrOutside = errors.New("this works only inside a lab; run it in the command of `gorxe lab --hosts LIST -- CMD`")

// Client is the control socket of a lab, or empty outside one.
type Client string

// Inside returns the client for the lab that this process is in.
func Inside() Client { return Client(os.Getenv(Env)) }

func dial[Args any](ctx context.Context, c Client, call string, args Args) (*net.UnixConn, error) {
	if c == "" {
		return nil, ErrOutside
	}
	text, err := json.Marshal(args)
	if err != nil {
		return nil, err
	}
	conn, err := ctlsock.Target{Socket: string(c), Patience: patience}.Dial(ctx, call, text)
	if errors.Is(err, ctlsock.ErrNoDaemon) {
		err = fmt.Errorf("%w, though %s still names it", errEnded, Env)
	}
	return conn, err
}

func ask[Result, Args any](ctx context.Context, c Client, call string, args Args) (result Result, err error) {
	conn, err := dial(ctx, c, call, args)
	if err != nil {
		return result, err
	}
	defer conn.Close()
	if err := json.NewDecoder(conn).Decode(&result); err != nil {
		return result, fmt.Errorf("%w: %w", errEnded, err)
	}
	return result, nil
}

// Hosts is [Lab.Hosts].
func (c Client) Hosts(ctx context.Context) ([]Host, error) {
	return ask[[]Host](ctx, c, callHosts, struct{}{})
}

// Crash is [Lab.Crash].
func (c Client) Crash(ctx context.Context, host string) error {
	_, err := ask[struct{}](ctx, c, callCrash, host)
	return err
}

// Restart is [Lab.Restart].
func (c Client) Restart(ctx context.Context, host string) error {
	_, err := ask[struct{}](ctx, c, callRestart, host)
	return err
}

// Change is [Lab.Change].
func (c Client) Change(ctx context.Context, n Network) error {
	_, err := ask[struct{}](ctx, c, callNetwork, n)
	return err
}

// Host describes one host.
func (c Client) Host(ctx context.Context, name string) (Host, error) {
	hosts, err := c.Hosts(ctx)
	if err != nil {
		return Host{}, err
	}
	return byName(name, hosts, func(h Host) string { return h.Name })
}

func byName[H any](name string, hosts []H, nameOf func(H) string) (none H, _ error) {
	if i := slices.IndexFunc(hosts, func(h H) bool { return nameOf(h) == name }); i >= 0 {
		return hosts[i], nil
	}
	const most = 10
	var names []string
	for _, h := range hosts[:min(len(hosts), most)] {
		names = append(names, nameOf(h))
	}
	if len(hosts) > most {
		names = append(names, "...")
	}
	return none, fmt.Errorf("the lab has no host %q; it has %s", name, strings.Join(names, ", "))
}

// Check returns an error if the host is not running.
func (h Host) Check() error {
	if h.State != Running {
		return crashedError(h.Name)
	}
	return nil
}

// Enter gives the calling goroutine, for the rest of its life, and the processes that it
// starts the host's interfaces and name. In memory it does nothing.
func (h Host) Enter() error {
	err := enter(h.Namespace, h.Name, filepath.Dir(h.Socket))
	if errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("cannot enter the network namespace of %s (%w); run this from the lab's command, as its user, and not under gorxe exec", h.Name, err)
	}
	return err
}
