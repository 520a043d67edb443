package memlock

import (
	"os"
	"testing"
)

func TestLedger(t *testing.T) {
	page := uint64(os.Getpagesize())
	var l Ledger[string]
	pin := func(owner string, start, length uint64, fits bool) func() {
		t.Helper()
		unpin, err := l.Pin(owner, start, length, 4*page+1)
		if (err == nil) != fits {
			t.Fatalf("%d bytes at %d for %s: %v", length, start, owner, err)
		}
		return unpin
	}
	straddling := pin("a", page-1, 2, true)
	pin("a", page, 2*page+1, false)
	same := pin("a", 0, 2*page, true)
	pin("a", 0, 1, false)
	other := pin("b", 0, 4*page, true)
	straddling()
	pin("a", 0, 2*page, true)()
	same()
	if other(); len(l.pages) != 0 {
		t.Errorf("the ledger keeps %v", l.pages)
	}
}
