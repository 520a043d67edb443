package gidtable

import (
	"context"
	"errors"
	"syscall"

	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce"
)

// Errors from [Watch], wrapped in words that name the interface.
var (
	ErrNoInterface = private.ErrorKind("no such interface", syscall.ENODEV)
	ErrNotEthernet = errors.New("not an Ethernet interface")
)

// WatchConfig says what to watch.
type WatchConfig struct {
	// Interface is the name of an Ethernet interface. The watcher stays with the
	// interface if it is renamed, and does not move to a later one of that name.
	Interface string
	// Namespace is the path of a network namespace's file, such as
	// /run/netns/NAME, or "" for the calling thread's namespace.
	Namespace string
	// MAC, if not zero, stands for the interface's Ethernet address. The interface may
	// then be of any kind, such as a tunnel.
	MAC roce.MAC
}

// Watcher follows a real interface through netlink, together with the uppers that
// are stacked on it in the same namespace: VLANs, macvlans, ipvlans in L2 mode,
// bridges, bonds and teams. Other kinds are left out; see [Watcher.Excluded].
// If the kernel drops notifications it reads the whole state again and reports
// the difference. A Watcher comes from [Watch], and is safe for concurrent use.
type Watcher struct {
	source *netlinkSource
}

// Watch calls deliver with the interface's state from nothing before it returns,
// and then with each change, from one goroutine. deliver may keep the slice, and
// must not call the watcher's methods. Watch needs no privilege in the current
// namespace. Off Linux it fails with [errors.ErrUnsupported].
func Watch(cfg WatchConfig, deliver func([]Event)) (*Watcher, error) {
	s, err := openSource(cfg, deliver)
	if err != nil {
		return nil, err
	}
	return &Watcher{source: s}, nil
}

// Sync returns once every change that the kernel announced before the call has
// been delivered. After Close it fails with [net.ErrClosed].
func (w *Watcher) Sync(ctx context.Context) error { return w.source.sync(ctx) }

// Excluded returns the uppers that the watcher leaves out, because their frames are
// not those of the interface below: tunnels, MACsec and what lies on those. The
// caller must not change the result.
func (w *Watcher) Excluded() []Exclusion { return w.source.exclusions() }

// Close stops the watcher and waits for a running deliver. It may be called twice.
func (w *Watcher) Close() error {
	w.source.close()
	return nil
}
