package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
)

// wantArgs accepts exactly the arguments named, and says which one is missing
// or too many. A name in brackets is optional.
func wantArgs(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		switch n := len(args); {
		case n > len(names):
			return usageError(fmt.Sprintf("unexpected argument %q", args[len(names)]))
		case n < len(names) && !strings.HasPrefix(names[n], "["):
			return usageError(names[n] + " is missing")
		}
		return nil
	}
}

// byteSize is a flag that takes 4096, 4k or 4KiB, in any letter case. Every
// unit is a power of 1024.
type byteSize int

func (s *byteSize) Set(text string) error {
	number, shift := strings.ToLower(strings.TrimSpace(text)), 0
	if i := strings.IndexAny(number, "kmg"); i >= 0 && slices.Contains([]string{"", "b", "ib"}, number[i+1:]) {
		number, shift = number[:i], 10*(1+strings.IndexByte("kmg", number[i]))
	} else {
		number = strings.TrimSuffix(number, "b")
	}
	n, err := strconv.ParseUint(strings.TrimSpace(number), 10, 64)
	if errors.Is(err, strconv.ErrSyntax) {
		return errors.New("a size is a whole number with an optional unit, such as 4096, 4k or 1MiB")
	}
	if err != nil || n > math.MaxInt>>shift {
		return errors.New("the size is too large")
	}
	*s = byteSize(n << shift)
	return nil
}

// String uses the largest unit that is exact.
func (s byteSize) String() string {
	n, unit := int(s), ""
	for _, larger := range []string{"KiB", "MiB", "GiB"} {
		if n == 0 || n%1024 != 0 {
			break
		}
		n, unit = n/1024, larger
	}
	return strconv.Itoa(n) + unit
}

func (byteSize) Type() string { return "size" }

// choice is a flag that takes one of a few words, in any letter case.
type choice struct {
	value *string
	words []string
}

// choiceFlag adds such a flag to cmd, with shell completion. The default is
// what value holds.
func choiceFlag(cmd *cobra.Command, value *string, name, usage string, words ...string) {
	cmd.Flags().Var(choice{value, words}, name, usage)
	// It fails only for a flag that does not exist or has a function already.
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp))
}

func (c choice) Set(text string) error {
	word := strings.ToLower(strings.TrimSpace(text))
	if !slices.Contains(c.words, word) {
		return fmt.Errorf("choose from %s", strings.Join(c.words, ", "))
	}
	*c.value = word
	return nil
}

func (c choice) String() string { return *c.value }
func (c choice) Type() string   { return strings.Join(c.words, "|") }

// splitHost splits HOST or HOST:PORT, where an IPv6 address needs brackets
// only if a port follows. Without a port it returns defaultPort.
func splitHost(arg string, defaultPort uint16) (host string, port uint16, err error) {
	host, port = arg, defaultPort
	if strings.HasPrefix(arg, "[") && strings.HasSuffix(arg, "]") {
		host = arg[1 : len(arg)-1]
	} else if _, err := netip.ParseAddr(arg); err != nil && strings.Contains(arg, ":") {
		var portText string
		if host, portText, err = net.SplitHostPort(arg); err != nil {
			return "", 0, usageError(fmt.Sprintf("%q is not a host: write a name, 192.0.2.1, 2001:db8::1 or [2001:db8::1]:7174", arg))
		}
		n, err := strconv.ParseUint(portText, 10, 16)
		if err != nil || n == 0 {
			return "", 0, usageError(fmt.Sprintf("%q is not a port: write a number from 1 to 65535", portText))
		}
		port = uint16(n)
	}
	if host == "" {
		return "", 0, usageError("HOST is empty")
	}
	return host, port, nil
}

// resolveHost turns a HOST argument into an address. It takes a name, an IPv4
// or IPv6 address with an optional %zone, and an optional port.
func resolveHost(ctx context.Context, arg string, defaultPort uint16) (netip.AddrPort, error) {
	host, port, err := splitHost(arg, defaultPort)
	if err != nil {
		return netip.AddrPort{}, err
	}
	addr, err := netip.ParseAddr(host)
	if err != nil {
		if strings.Trim(host, "0123456789.") == "" || strings.ContainsAny(host, ":%/") {
			return netip.AddrPort{}, usageError(fmt.Sprintf("%q is neither a host name nor an IP address", host))
		}
		addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return netip.AddrPort{}, fmt.Errorf("%w; check the name, or give an IP address", err)
		}
		addr = addrs[0]
	}
	if addr = addr.Unmap(); addr.IsUnspecified() || addr.IsMulticast() {
		return netip.AddrPort{}, usageError(fmt.Sprintf("%s is not the address of one host", addr))
	}
	return netip.AddrPortFrom(addr, port), nil
}

// refuseFlags fails if any of the named flags was given, which make no sense with mode.
func refuseFlags(cmd *cobra.Command, mode string, names ...string) error {
	for _, name := range names {
		if cmd.Flags().Changed(name) {
			return usageError(fmt.Sprintf("--%s does not go with %s", name, mode))
		}
	}
	return nil
}
