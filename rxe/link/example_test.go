package link_test

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/rxe/link"
)

func ExampleNetwork() {
	network := link.NewNetwork()
	a := network.AddHost("a", netip.MustParsePrefix("192.0.2.1/24"))
	network.AddHost("b", netip.MustParsePrefix("192.0.2.2/24"))
	peer := netip.MustParseAddr("192.0.2.2")

	route, err := a.Resolve(context.Background(), netip.Addr{}, peer)
	fmt.Println(route.Src, route.MAC, err)

	a.SetUp(false)
	_, err = a.Resolve(context.Background(), netip.Addr{}, peer)
	fmt.Println(err)
	// Output:
	// 192.0.2.1 02:00:00:00:00:02 <nil>
	// a: interface is down; bring it up
}
