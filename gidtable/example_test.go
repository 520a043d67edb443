package gidtable_test

import (
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
)

// Each change of a model returns the events that Linux would send.
func ExampleModel() {
	eth0 := gidtable.NewModel(gidtable.Interface{Index: 2, Name: "eth0", MAC: roce.MAC{2, 0, 0, 0, 0, 1}, Up: true, Carrier: true})
	eth0.AddAddr(2, netip.MustParsePrefix("192.0.2.1/24"))
	eth0.AddAddr(2, netip.MustParsePrefix("2001:db8::1/64"))

	for _, e := range eth0.SetUp(2, false) {
		if e.Kind == gidtable.AddrRemoved {
			fmt.Println("gone:", e.Addr)
		}
	}
	fmt.Println("left:", eth0.Addrs(2))
	// Output:
	// gone: 2001:db8::1/64
	// gone: fe80::ff:fe00:1/64
	// left: [192.0.2.1/24]
}

// An entry that is held keeps its slot after its address has gone.
func ExampleRef() {
	addr := netip.MustParsePrefix("192.0.2.1/24")
	eth0 := gidtable.NewModel(gidtable.Interface{Index: 2, Name: "eth0", MAC: roce.MAC{2, 0, 0, 0, 0, 1}, Up: true})
	eth0.AddAddr(2, addr)
	table := gidtable.New()
	for _, e := range eth0.Events() {
		table.Apply(e)
	}

	ref, err := table.Hold(1)
	if err != nil {
		log.Panic(err)
	}
	for _, e := range eth0.RemoveAddr(2, addr) {
		table.Apply(e)
	}
	fmt.Println(ref.GID(), ref.Valid(), len(table.Entries()))
	ref.Release()
	fmt.Println(len(table.Entries()))
	// Output:
	// 192.0.2.1 false 2
	// 1
}

// A watcher feeds a table from a real interface. This one does not exist.
func ExampleWatcher() {
	table := gidtable.New()
	watcher, err := gidtable.Watch(gidtable.WatchConfig{Interface: "no-such-eth"}, func(events []gidtable.Event) {
		for _, e := range events {
			table.Apply(e)
		}
	})
	if err != nil {
		fmt.Println(errors.Is(err, gidtable.ErrNoInterface) || errors.Is(err, errors.ErrUnsupported))
		return
	}
	defer watcher.Close()
	fmt.Println(table.Entries())
	// Output: true
}
