//go:build interop && linux

package interop

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

var (
	gidFirstSeed = flag.Uint64("gid.seed", 1, "the first seed of TestGIDParity")
	gidSeeds     = flag.Uint64("gid.seeds", 4, "the number of sequences in TestGIDParity")
)

const gidSteps = 60

// gidScript draws steps for the gidparity program. The kernel refuses some, such
// as the removal of an address that is not there, which must change neither table.
type gidScript struct {
	*rand.Rand
	links  []gidLink // the base first
	serial int
}

type gidLink struct {
	name   string
	subnet int // its own, so that an IPv4 address names one entry
}

func (s *gidScript) pick(choices string) string {
	all := strings.Fields(choices)
	return all[s.IntN(len(all))]
}

// next returns a step, and what to remember if it succeeds.
func (s *gidScript) next() (step string, done func()) {
	s.serial++
	i := max(0, s.IntN(len(s.links)+1)-1) // the base twice as often as an upper
	dev, fresh, nothing := s.links[i].name, fmt.Sprint("n", s.serial), func() {}
	net := fmt.Sprintf("10.%d.", s.links[i].subnet)
	addr := strings.ReplaceAll(s.pick("N0.1/24 N0.1/24 N0.2/24 N0.1/16 N1.1/24 fd00::1/64 fd00::2/64 fe80::5/64"), "N", net)
	mac := fmt.Sprintf("02:00:00:00:09:%02x", s.serial)
	grow := func() { s.links = append(s.links, gidLink{fresh, s.serial}) }
	switch n := s.IntN(32); {
	case n < 9:
		return "ip addr add " + addr + " dev " + dev, nothing
	case n < 13:
		return "ip addr del " + addr + " dev " + dev, nothing
	case n < 19:
		return "ip link set " + dev + " " + s.pick("up up up down"), nothing
	case n < 21:
		return "ip link set peer " + s.pick("up up down"), nothing
	case n == 21:
		return "ip " + s.pick("-4 -6 -s") + " addr flush dev " + dev, nothing
	case n == 22:
		return "ip link set " + dev + " mtu " + s.pick("591 1104 1279 1280 1500 2128 4175 4176"), nothing
	case n < 25:
		return "ip link set " + dev + " address " + mac, nothing
	case n == 25:
		return "ip link set " + dev + " name " + fresh, func() { s.links[i].name = fresh }
	case n < 28:
		return "hold " + net + "0.1", nothing
	case n == 28:
		return "release", nothing
	case i > 0 && len(s.links) > 3:
		return "ip link del " + dev, func() { s.links = slices.Delete(s.links, i, i+1) }
	case s.IntN(2) == 0:
		return fmt.Sprintf("ip link add %s link %s type vlan id %d", fresh, s.links[0].name, 1+s.IntN(50)), grow
	}
	return fmt.Sprintf("ip link add %s link %s address %s type macvlan", fresh, s.links[0].name, mac), grow
}

// Kernel rxe and a gidtable.Table follow the same veth in the guest. Odd seeds
// leave IPv6's duplicate address detection on, which delays netlink's news.
func TestGIDParity(t *testing.T) {
	program := rig.CompileGo(t, "./testdata/gidparity")
	r := rig.Boot(t, rig.Config{})
	r.Guest.Run(t, "cp %s /run; modprobe -a veth 8021q macvlan", program)
	for seed := *gidFirstSeed; seed < *gidFirstSeed+*gidSeeds; seed++ {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) { compareGIDs(t, r, seed) })
	}
}

func compareGIDs(t *testing.T, r *rig.Rig, seed uint64) {
	defer r.Guest.Run(t, "ip link del peer || true")
	r.Guest.Run(t, `echo %d >/proc/sys/net/ipv6/conf/default/accept_dad
		ip link add v0 address 02:00:00:00:01:01 type veth peer name peer
		ip link set peer up
		for a in 10.0.0.1/24 10.0.0.2/24 10.0.1.1/24 fd00::1/64 fd00::2/64; do ip addr add $a dev v0; done
		rdma link add rxe1 type rxe netdev v0`, seed%2)
	parity := r.Guest.Start(t, "exec /run/gidparity v0 rxe1")
	script := &gidScript{Rand: rand.New(rand.NewPCG(seed, 0)), links: []gidLink{{name: "v0"}}}
	c := &gidComparison{t: t, parity: parity, tables: map[string]bool{}}
	c.do("release", func() {})
	for range gidSteps {
		c.do(script.next())
	}
	if c.do("ip link del "+script.links[0].name, func() {}); c.kernel != "removed" {
		t.Errorf("without its interface the device has %s", c.kernel)
	}
	t.Logf("%d steps, %d accepted, %d different tables, %d races", len(c.history), c.accepted, len(c.tables), c.races)
	if len(c.tables) < gidSteps/7 {
		t.Error("too little happened for the agreement to mean anything")
	}
}

type gidComparison struct {
	t               *testing.T
	parity          *rig.Proc
	kernel, own     string // the tables after the last step
	history         []string
	tables          map[string]bool
	accepted, races int
}

func (c *gidComparison) run(step string) (accepted bool) {
	c.parity.WriteLine(step)
	outcome := c.parity.ReadLine(c.t)
	c.kernel, c.own = c.parity.ReadLine(c.t), c.parity.ReadLine(c.t)
	c.history = append(c.history, step+": "+outcome+"\n\t"+c.kernel)
	c.tables[c.kernel] = true
	return outcome == "ok"
}

func (c *gidComparison) do(step string, done func()) {
	before := c.kernel
	if c.run(step) {
		c.accepted++
		done()
	}
	if c.kernel != c.own && strings.HasSuffix(step, " up") && raced(before, c.kernel, c.own) {
		c.races++
		for _, subnet := range []string{"fe80::/64", "10.0.0.0/8"} {
			if c.kernel != c.own {
				c.run("ip addr flush to " + subnet)
			}
		}
	}
	if c.kernel != c.own {
		c.t.Fatalf("%s\nbut gorxe has\n\t%s", strings.Join(c.history, "\n"), c.own)
	}
}

// raced reports whether two tables differ only in how the new entries of several
// interfaces share the same new slots. When interfaces come up together, the
// kernel's own order varies from run to run.
func raced(before, kernel, own string) bool {
	old := strings.Fields(before)
	split := func(table string) (shape, news []string, interfaces map[string]bool) {
		interfaces = map[string]bool{}
		for _, word := range strings.Fields(table) {
			if slot, entry, ok := strings.Cut(word, "="); ok && !slices.Contains(old, word) {
				word, news = slot, append(news, entry)
				_, name, _ := strings.Cut(entry, "@")
				interfaces[name] = true
			}
			shape = append(shape, word)
		}
		slices.Sort(news)
		return shape, news, interfaces
	}
	kernelShape, kernelNews, interfaces := split(kernel)
	ownShape, ownNews, _ := split(own)
	return len(interfaces) > 1 && slices.Equal(kernelShape, ownShape) && slices.Equal(kernelNews, ownNews)
}
