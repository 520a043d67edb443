package fault_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

// An outage lasts until its rule is removed, and never touches the link below.
func ExampleLink() {
	self := netip.MustParsePrefix("192.0.2.1/24")
	host := link.NewNetwork().AddHost("eth0", self)

	faults := fault.Wrap(host) // give this link to the device
	defer faults.Close()
	id, err := faults.Add(fault.Rule{Action: fault.LinkDown})
	if err != nil {
		log.Panic(err)
	}

	_, err = faults.Resolve(context.Background(), netip.Addr{}, self.Addr())
	fmt.Println(errors.Is(err, link.ErrDown), host.Interface().Up)
	faults.Remove(id)
	_, err = faults.Resolve(context.Background(), netip.Addr{}, self.Addr())
	fmt.Println(err)
	// Output:
	// true true
	// <nil>
}

// A rule is a struct, or the text that gorxe fault takes.
func ExampleRule() {
	fmt.Println(fault.Rule{Action: fault.Delay, Op: "ack", Delay: 5 * time.Millisecond})

	rule, err := fault.Parse("drop op=dreq nth=2")
	fmt.Println(rule.Action, rule.Skip, rule.Count, err)
	// Output:
	// delay op=ack by=5ms
	// drop 1 1 <nil>
}
