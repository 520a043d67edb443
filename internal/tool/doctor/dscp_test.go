package doctor

import (
	"net"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/roce"
)

// classPath leads to a pingedHost, and gives packets of one class another or drops them.
type classPath struct {
	*pingedHost
	from, to uint8
	drops    bool
}

func (p classPath) WriteTo(b []byte, addr net.Addr) (int, error) {
	if b[1] == p.from {
		if p.drops {
			return len(b), nil
		}
		b[1] = p.to
	}
	return p.pingedHost.WriteTo(b, addr)
}

func TestTrafficClassOnALossyPath(t *testing.T) {
	const class = 26 << 2
	for _, c := range []struct {
		path    classPath
		verdict Verdict
		text    string
	}{
		{classPath{from: class + 4, drops: true}, OK, "pings keep DSCP 26"},
		{classPath{from: class, to: class | roce.ECNMask}, OK, "pings keep DSCP 26"},
		{classPath{from: class, to: 8 << 2}, Warn, "remarked to 8"},
		{classPath{from: class, drops: true}, Fail, "pings with DSCP 26 are dropped"},
	} {
		synctest.Test(t, func(t *testing.T) {
			c.path.pingedHost = &pingedHost{limit: 1500, life: 1 << 20, delay: overtake, replies: make(chan []byte, 1000)}
			found := map[string]Finding{}
			e := examination{
				prober: newProber(c.path, nil, here, there), iface: gidtable.Interface{Name: "eth0", MTU: 1500}, mtu: 1024,
				report: func(f Finding) { found[f.Check] = f },
			}
			e.class = class
			if err := e.run(t.Context()); err != nil {
				t.Fatal(err)
			}
			want(t, found["dscp"], c.verdict, c.text)
			want(t, found["path"], OK, "1500 bytes get through")
		})
	}
}
