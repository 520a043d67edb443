package link

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestWhoseClaimTheServiceRespects(t *testing.T) {
	const service = 990
	const table = `sk               RefCnt Type Proto  Iface R Rmem   User   Inode
000000008c1e5a77 2      3    0000   3     0 0      1000   4101
00000000d2a0b1c4 3      3    0003   4     1 0      1001   4102
000000001f7e02aa 2      3    0000   5     0 0      990    4103
`
	for _, c := range []struct {
		name   string
		index  int
		holder *unix.Ucred
		want   bool
	}{
		{"root", 4, &unix.Ucred{}, true},
		{"the service's user", 4, &unix.Ucred{Uid: service}, true},
		{"a gorxe with CAP_NET_RAW", 3, &unix.Ucred{Uid: 1000}, true},
		{"the same on an upper", 7, &unix.Ucred{Uid: 1000}, true},
		{"a user who only captures", 4, &unix.Ucred{Uid: 1001}, false},
		{"any other user", 3, &unix.Ucred{Uid: 1002}, false},
		{"unknown, on an open interface", 3, nil, true},
		{"unknown, on the service's interface", 5, nil, false},
		{"unknown, elsewhere", 4, nil, false},
	} {
		if got := hasOpened(table, c.index, c.holder, service); got != c.want {
			t.Errorf("%s: got %v", c.name, got)
		}
	}
}
