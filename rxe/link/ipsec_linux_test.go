package link

import (
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// runIP runs commands of iproute2 that "; " separates.
func runIP(t *testing.T, h *netns.Host, commands string) {
	t.Helper()
	var out strings.Builder
	cmd := exec.Command(netnstest.Tool(t, "ip"), "-batch", "-")
	cmd.Stdin, cmd.Stderr = strings.NewReader(strings.ReplaceAll(commands, "; ", "\n")+"\n"), &out
	if h.Run(cmd) != nil {
		t.Fatalf("ip %s: %s", commands, &out)
	}
}

// forEachPrivilege runs a test in which only b has policies, with and without the right to read them.
func forEachPrivilege(t *testing.T, test func(t *testing.T, b *netns.Host, p pair, admin bool)) {
	for _, admin := range []bool{true, false} {
		t.Run(fmt.Sprint("admin=", admin), func(t *testing.T) {
			hosts, mask := netnstest.Pair(t, 0), uint32(1<<unix.CAP_NET_RAW)
			if exec.Command(netnstest.Tool(t, "ip"), "xfrm", "policy", "count").Run() != nil {
				netnstest.Skip(t, "the kernel has no IPsec policies")
			}
			if admin {
				mask |= 1 << unix.CAP_NET_ADMIN
			}
			p := pair{a: openOn(t, hosts.A.Namespace, "eth0", receiveBuffer)}
			withCapabilities(t, hosts.B, mask, func() {
				s, err := Open("eth0", Config{})
				check(t, err)
				p.b = newEnd(t, s)
			})
			test(t, hosts.B, p, admin)
		})
	}
}

func awaitRefusal(t *testing.T, e end, packets []Packet, want bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); (e.socket().admit(packets) == 0) != want; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("packets for %v are not refused=%v", packets[0].Header.Dst, want)
		}
	}
}

func TestIPsecPolicyRefusesAPath(t *testing.T) {
	const add, esp = "xfrm policy add src OWN dst PEER ", " tmpl proto esp mode transport"
	const addIn = "xfrm policy add src PEER dst OWN dir in"
	cases := []struct {
		name, commands string
		says           string // nothing if the path is allowed
		needsAdmin     bool
	}{
		{"block", add + "dir out action block", "blocks", false},
		{"ESP without an SA", add + "dir out" + esp, "ESP", false},
		{"network and port", "xfrm policy add dst NET proto udp dport 4791 dir out" + esp, "ESP", false},
		{"interface", add + "dev eth0 dir out action block", "blocks", false},
		{"route with the interface's MTU", "route add PEER dev eth0 mtu 1500; " + add + "dir out" + esp, "ESP", false},
		{"incoming", addIn + esp, "ESP", true},
		{"incoming network", "xfrm policy add src NET dir in action block", "blocks", true},
		{"one source port", add + "proto udp sport 65000 dir out action block", "blocks", true},
		{"another port", add + "proto udp dport 500 dir out" + esp, "", false},
		{"TCP", add + "proto tcp dir out" + esp + "; " + addIn + " mark 7" + esp, "", false},
		{"other direction", "xfrm policy add src PEER dst OWN dir out" + esp + "; " + add + "dir in" + esp, "", false},
		{"exempt", add + "dir out priority 9" + esp + "; " + add + "proto udp dport 4791 dir out priority 1", "", false},
		{"optional", addIn + esp + " level use", "", false},
		{"route with a smaller MTU", "route add PEER dev eth0 mtu 1400; " + add + "proto tcp dir out" + esp, "", false},
	}
	forEachPrivilege(t, func(t *testing.T, b *netns.Host, p pair, admin bool) {
		for _, ends := range [][3]string{{"192.0.2.2", "192.0.2.1", "192.0.2.0/24"}, {"2001:db8::2", "2001:db8::1", "2001:db8::/32"}} {
			own, peer, names := addr(ends[0]), addr(ends[1]), strings.NewReplacer("OWN", ends[0], "PEER", ends[1], "NET", ends[2])
			out, in := p.b.packetsTo(t, peer, 8), p.a.packetsTo(t, own, 8)
			for _, c := range cases {
				if c.needsAdmin && !admin {
					continue
				}
				t.Run(c.name, func(t *testing.T) {
					if runIP(t, b, names.Replace(c.commands)); c.says == "" {
						p.b.socket().sys.ipsec.answers.forget()
						if admin {
							p.b.socket().readPolicies()
						}
						p.b.resolve(t, peer)
						p.judge(t, in, VerdictAdmitted)
					} else {
						awaitRefusal(t, p.b, out, true)
						_, err := p.b.Send(out)
						wantError(t, err, ErrIPsec, c.says, ends[0], ends[1])
						_, err = p.b.Resolve(t.Context(), netip.Addr{}, peer)
						wantError(t, err, ErrNoRoute, "IPsec", c.says)
						_, err = p.b.socket().LookupRoute(own, peer, 0, false)
						wantError(t, err, ErrIPsec)
						p.judge(t, in, VerdictNeedsIPsec)
						p.b.resolve(t, own)
					}
					if runIP(t, b, "xfrm policy flush"); strings.HasPrefix(c.commands, "route") {
						runIP(t, b, "route delete "+ends[1])
					}
					awaitRefusal(t, p.b, out, false)
					exchange(t, p.b, p.a, out) // and nothing has come before it
				})
			}
		}
		if said := strings.Contains(strings.Join(p.b.socket().Unfiltered(), ""), "IPsec"); said == admin {
			t.Errorf("the link's gaps are %q", p.b.socket().Unfiltered())
		}
	})
}

func TestIPsecPolicyCoversGroupsAndDefaults(t *testing.T) {
	forEachPrivilege(t, func(t *testing.T, b *netns.Host, p pair, _ bool) {
		for dst, commands := range map[string]string{
			"239.1.2.3":    "xfrm policy add dst 224.0.0.0/4 dir out action block",
			"ff0e::123":    "xfrm policy add dst ff00::/8 dir out tmpl proto esp mode transport",
			"fe80::1%eth0": "xfrm policy add dst fe80::/10 dir out tmpl proto esp mode transport",
		} {
			runIP(t, b, commands)
			_, err := p.b.Resolve(t.Context(), netip.Addr{}, addr(dst))
			wantError(t, err, ErrIPsec)
			p.b.resolve(t, addrA4)
		}
		if !kernelAtLeast(5, 16) {
			netnstest.Skip(t, "the kernel has no default IPsec policy")
		}
		out := p.b.packetsTo(t, addrA4, 8)
		runIP(t, b, "xfrm policy flush; xfrm policy setdefault out block")
		awaitRefusal(t, p.b, out, true)
	})
}

// A smaller MTU is the sign of a policy only if nothing else explains it.
func TestOtherMTUsAreNoIPsec(t *testing.T) {
	forEachPrivilege(t, func(t *testing.T, b *netns.Host, p pair, _ bool) {
		check(t, b.Sysctl("ipv6/conf/eth0/mtu", "1400"))
		p.b.resolve(t, addrA6)
		for _, mtu := range []int{1280, 9000, 65535} {
			check(t, b.SetMTU("eth0", mtu))
			for _, dst := range []netip.Addr{addrA4, addrA6, addr("239.1.2.3"), addr("ff02::123")} {
				p.b.resolve(t, dst)
			}
		}
		check(t, errors.Join(b.SetMTU("eth0", 1500), b.AddVeth("v0", b.Namespace, "v1"), b.SetUp("v1", true)))
		raise(t, b.Namespace, "v0", "192.0.2.7/32", "2001:db8::7/128")
		p.b.resolve(t, addr("192.0.2.7"))
		p.b.resolve(t, addr("2001:db8::7"))
	})
}
