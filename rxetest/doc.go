// Package rxetest gives a test a network of RDMA hosts, and ways to break it.
//
//	net := rxetest.NewNetwork(t)
//	a, b := net.AddHost("a"), net.AddHost("b")
//	client, server := net.Connect(a, b)
//	b.LinkDown()
//
// Each [Host] has a real device and connection manager. By default the network is
// in memory: it needs no privilege, runs on every system, and works in parallel
// tests and inside a testing/synctest bubble. With [Veth] the same test runs over
// Linux's own interfaces.
//
// When the test ends, the network closes everything. It gives goroutines time to close
// their objects, and fails the test for those that stay open, and for lifecycle mistakes that did harm, such as a
// completion that was consumed after its QP was destroyed. If the test has failed
// for any reason, it logs a ladder of the last events, and writes the last packets
// to a pcap file in the test's artifact directory.
//
// [Explore] runs a test once for every packet and every way to mistreat it.
//
// NewNetwork, AddHost, AddFault, Connect and Start end the test if they fail, so call
// them from the test's own goroutine. All others may be called from any goroutine:
// they mark the test as failed if they cannot do their work, and do nothing once the
// network has closed.
package rxetest
