package gidtable

import (
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func FuzzParseAddr(f *testing.F) {
	for family, addr := range map[int][]byte{unix.AF_INET: {192, 0, 2, 1}, unix.AF_INET6: {0: 0xfd, 15: 1}} {
		f.Add(append(nl.NewIfAddrmsg(family).Serialize(), nl.NewRtAttr(unix.IFA_ADDRESS, addr).Serialize()...))
	}
	f.Add([]byte{unix.AF_INET, 24, 0, 0, 1, 0, 0, 0, 5, 0, 1, 0, 9})
	f.Fuzz(func(t *testing.T, data []byte) {
		if a, ok := parseAddr(data); ok && !a.gid().IsValid() {
			t.Errorf("%+v has no GID", a)
		}
	})
}
