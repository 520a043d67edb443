package cm_test

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/roce/mad"
)

// The differential test judges the rest of linux.go. It cannot have this case, since Linux wraps the index.
func TestProgramsGetNoGIDThatTheyCannotName(t *testing.T) {
	inWorld(t, func(_ *world, a, b *host) {
		for i := range 256 {
			a.wire.AddAddr(netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}), 32))
		}
		late, peer := netip.MustParseAddrPort("198.51.100.1:7174"), netip.MustParseAddrPort("198.51.100.2:7174")
		a.wire.AddAddr(netip.PrefixFrom(late.Addr(), 24))
		b.wire.AddAddr(netip.PrefixFrom(peer.Addr(), 24))
		a.sync()
		b.sync()
		programID := func() *cm.ID {
			id := a.id()
			private.Of(id).FollowLinux()
			return id
		}
		refused := func(err error) {
			t.Helper()
			if !errors.Is(err, cm.ErrAddrNotAvailable) || !strings.Contains(err.Error(), "only the first 256") {
				t.Errorf("got %v", err)
			}
		}
		refused(private.Of(programID()).Bind(late, nil))

		check(private.Of(programID()).ResolveAddr(netip.AddrPort{}, peer, 0, nil))
		refused(a.next(cm.EventAddrError).Err)

		a.listen(programID())
		check(b.route(b.id(), late).Connect(&cm.ConnParam{QPN: 77}))
		if e := b.next(cm.EventRejected); e.Status != int(mad.RejectInvalidGID) {
			t.Errorf("got %v", e)
		}

		b.listen(b.id())
		a.route(a.id(), peer) // a Go program can name any index
	})
}
