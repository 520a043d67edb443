package daemon

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

func TestAnIDClearsOnlyOneRule(t *testing.T) {
	network := link.NewNetwork()
	d, err := Start(Config{Links: []link.Link{network.AddHost("eth0"), network.AddHost("eth1")}})
	if err != nil {
		t.Fatal(err)
	}
	defer d.Close()
	add := func(device string, action fault.Action) {
		if _, err := FaultAddCall().On(t.Context(), d, device, fault.Rule{Action: action}, nil); err != nil {
			t.Fatal(err)
		}
	}
	add("", fault.Drop)
	add("rxe0", fault.Drop)
	add("rxe1", fault.Corrupt)
	for _, tt := range []struct {
		device  string
		id      fault.ID
		removed int
		err     string
	}{{"", 1, 2, "<nil>"}, {"", 2, 0, "name the device"}, {"rxe1", 2, 1, "<nil>"}, {"", 2, 1, "<nil>"}, {"", 2, 0, "no rule 2"}} {
		if got, err := FaultClearCall().On(t.Context(), d, tt.device, tt.id, nil); len(got) != tt.removed || !strings.Contains(fmt.Sprint(err), tt.err) {
			t.Errorf("%+v: removed %v, %v", tt, got, err)
		}
	}
}
