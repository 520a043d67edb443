// Package netdev reads Linux's network configuration in the one way that gorxe
// understands it: which interfaces lie on which, and where a route leads.
// It also runs code inside a network namespace.
package netdev
