package vswitch

import (
	"strings"
	"testing"

	"github.com/gorxe/gorxe/rxe/link"
)

func TestAReservedNumberIsNotLeased(t *testing.T) {
	s := New(link.NewNetwork().AddHost("a"), new(Users))
	next := func() uint16 {
		s.lastBlock = 4
		block, err := s.lease(s.own)
		if err != nil {
			t.Fatal(err)
		}
		return block
	}
	release, err := s.ReserveQPN(0x511)
	if block := next(); err != nil || block != 6 {
		t.Fatalf("block %d was leased after %v, want 6", block, err)
	}
	if _, err := s.ReserveQPN(0x611); err == nil || !strings.Contains(err.Error(), "choose another") {
		t.Errorf("a leased number was reserved: %v", err)
	}
	if release(); next() != 5 {
		t.Error("the released block is not leased")
	}
}
