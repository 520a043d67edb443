package ctlsock

import "testing"

func TestUnmappedUsersAreNotKnown(t *testing.T) {
	const overflow = 65534
	for uidMap, want := range map[string]bool{
		"         0          0 4294967295\n": true,
		"      1000       1000          1\n": false,
		"0 1000 1\n1 100000 65533\n":         false,
		"0 1000 1\n1 100000 65534\n":         true,
	} {
		if got := isMapped(uidMap, overflow); got != want {
			t.Errorf("%q: got %v", uidMap, got)
		}
	}
}
