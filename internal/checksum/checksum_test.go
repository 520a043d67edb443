package checksum_test

import (
	"testing"

	"github.com/gorxe/gorxe/internal/checksum"
)

func TestTheExampleOfRFC1071(t *testing.T) {
	b := []byte{0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7}
	if got := checksum.Of(b); got != 0x220d {
		t.Errorf("the checksum is %#x, want 0x220d", got)
	}
	if got := checksum.Add(0x220d, b); got != 0xffff {
		t.Errorf("the sum with the checksum is %#x, want 0xffff", got)
	}
}
