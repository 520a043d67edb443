//go:build interop && long && linux

package interop

import (
	"flag"
	"fmt"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

var releasePackages = flag.String("release-packages", "", "the directory with the .deb of the latest release")

// member runs a command as a user who is in the group gorxe, and stranger as one who is not.
const (
	member   = "setpriv --reuid 1234 --regid 1234 --groups gorxe "
	stranger = "setpriv --reuid 1235 --regid 1235 --clear-groups "
)

// serviceGuest is a guest under systemd. The host runs a daemon, as its peer.
type serviceGuest struct {
	*testing.T
	*rig.Rig
}

func (g serviceGuest) run(format string, args ...any) string {
	g.Helper()
	return strings.TrimSpace(g.Guest.Run(g, "cd /; "+format, args...))
}

// is checks properties of a unit, each given as NAME=VALUE.
func (g serviceGuest) is(unit string, properties ...string) {
	g.Helper()
	shown := "\n" + g.run("systemctl show %s", unit) + "\n"
	for _, p := range properties {
		if !strings.Contains(shown, "\n"+p+"\n") {
			name, _, _ := strings.Cut(p, "=")
			g.Fatalf("%s has %s, want %s", unit, g.run("systemctl show -p %s %s", name, unit), p)
		}
	}
}

func (g serviceGuest) pid() string { return g.run("systemctl show --value -p MainPID gorxe") }

func (g serviceGuest) configure(options string) {
	g.run(`sed -i 's|^GORXE_OPTIONS=.*|GORXE_OPTIONS="%s"|' /etc/default/gorxe`, options)
}

// startFails returns the journal of that attempt.
func (g serviceGuest) startFails(unit string) string {
	g.Helper()
	return g.run(`journalctl -q -n0 --cursor-file=/run/cursor; journalctl -q -n1 --cursor-file=/run/cursor >/dev/null
		if systemctl start %s; then exit 1; fi
		journalctl --sync; journalctl -o cat --cursor-file=/run/cursor`, unit)
}

func (g serviceGuest) contains(text, want string) {
	g.Helper()
	if !strings.Contains(text, want) {
		g.Fatalf("%q is missing from:\n%s", want, text)
	}
}

// client starts rdma-core's rping on the service, without privilege, and returns once it is connected.
func (g serviceGuest) client() *rig.Proc {
	g.Helper()
	p := g.Guest.Start(g, "cd /; exec "+member+"gorxe exec -i eth0 -- rping -c -V -a %v", rig.HostIPv4)
	rig.Eventually(g, "the client is connected", func() bool {
		if !p.Running() {
			g.Fatalf("%v has ended", p)
		}
		return strings.Contains(g.run("gorxe conns --json"), fmt.Sprintf(`"%v:7174"`, rig.HostIPv4))
	})
	return p
}

// serves checks the service from both sides.
func (g serviceGuest) serves() {
	g.Helper()
	g.is("gorxe", "ActiveState=active")
	g.Host.Run(g, "%s ping -c 1 --timeout 2m %v", rig.Gorxe(g), rig.GuestIPv4)
	g.run(member+"gorxe exec -i eth0 -- rping -c -V -C 2 -a %v", rig.HostIPv4)
}

// replacedBy runs a script, with a client connected, and waits for the daemon's successor.
// The client must end, and not hang.
func (g serviceGuest) replacedBy(format string, args ...any) {
	g.Helper()
	client, old := g.client(), g.pid()
	g.run(format, args...)
	client.Wait(g)
	g.Guest.Until(g, `test "$(systemctl show --value -p MainPID gorxe)" != %s && systemctl is-active gorxe`, old)
	g.serves()
}

func TestServiceUnderSystemd(t *testing.T) {
	if *releasePackages == "" {
		netnstest.Skip(t, "the release's package is missing; run `make interop-service`")
	}
	for _, tool := range []string{"systemctl", "setpriv", "rping", "tshark"} {
		netnstest.Tool(t, tool)
	}
	dir := rig.Dir(t)
	shellIn(t, "../..", `make dist DIST="$dir/new" ARCHES=amd64; cp "$old"/*_amd64.deb "$dir/old.deb"; mv "$dir"/new/*.deb "$dir/new.deb"`,
		"dir="+dir, "old="+*releasePackages)
	r := rig.Boot(t, rig.Config{Systemd: true})
	startDaemon(t, r, "")
	// dpkg would take minutes to read the lists of the host's packages.
	r.Guest.Run(t, `test "$(cat /proc/1/comm)" = systemd
		rdma link delete rxe0; modprobe -r rdma_rxe
		status=$(dpkg -s passwd | grep -E '^(Package|Status|Version|Architecture|Maintainer|Description):')
		mount -t tmpfs empty /var/lib/dpkg; mkdir /var/lib/dpkg/{info,updates}
		echo "$status" >/var/lib/dpkg/status; touch /var/lib/dpkg/info/passwd.list
		cat >/etc/systemd/system/dependent.service <<-END
			[Unit]
			Requires=gorxe.service
			After=gorxe.service
			[Service]
			Type=oneshot
			RemainAfterExit=yes
			ExecStart=/usr/bin/gorxe status
		END`)
	install := func(name string) string { return fmt.Sprintf("dpkg -i %s/%s.deb </dev/null", dir, name) }

	// Each step goes on from the last.
	step := func(name string, f func(serviceGuest)) {
		if !t.Run(name, func(t *testing.T) { f(serviceGuest{t, r}) }) {
			t.Fatal(r.Guest.Run(t, "journalctl -n 60 -u gorxe -u dependent"))
		}
	}
	step("install", func(g serviceGuest) {
		g.run("%s", install("new"))
		g.is("gorxe", "ActiveState=inactive", "UnitFileState=disabled")
	})
	step("no interface", func(g serviceGuest) {
		g.contains(g.startFails("gorxe"), "name an interface in /etc/default/gorxe")
		g.is("gorxe", "ActiveState=failed", "ExecMainStatus=78", "NRestarts=0")
	})
	step("wrong interface", func(g serviceGuest) {
		g.configure("-i eth7")
		g.contains(g.startFails("dependent"), `no such interface "eth7"`)
		g.is("dependent", "ActiveState=inactive", "ExecMainStartTimestampMonotonic=0")
		g.run("systemctl stop gorxe")
		g.contains(g.startFails("gorxe"), "use one of: eth0")
	})
	step("late interface", func(g serviceGuest) {
		g.run("ip link add eth7 type veth")
		g.Guest.Until(g, "systemctl is-active gorxe")
		g.run("systemctl stop gorxe; ip link delete eth7")
	})
	step("dependent unit", func(g serviceGuest) {
		g.configure("-i eth0 --pcap /var/log/gorxe/all.pcap")
		g.run("systemctl enable gorxe; systemctl start dependent; systemctl stop dependent")
		g.serves()
	})
	step("reload", func(g serviceGuest) {
		client, pid := g.client(), g.pid()
		for n, hangUp := range []string{"systemctl reload gorxe", "kill -HUP " + pid} {
			g.run("cd /var/log/gorxe; mv all.pcap %d.pcap; %s", n, hangUp)
			g.Guest.Until(g, `test "$(stat -c %%s /var/log/gorxe/all.pcap)" -gt 1000`)
		}
		g.is("gorxe", "MainPID="+pid)
		if !client.Running() {
			g.Error("the client has ended")
		}
		g.run("cp /var/log/gorxe/?.pcap %s", dir)
		g.Host.Run(g, `for n in 0 1; do packets=$(tshark -r %s/$n.pcap -Y infiniband); test -n "$packets"; done`, dir)
	})
	for _, signal := range []string{"ABRT", "KILL"} {
		step("SIG"+signal, func(g serviceGuest) {
			capture := g.run("stat -c %%i /var/log/gorxe/all.pcap")
			g.replacedBy("systemctl kill --kill-who=main -s %s gorxe", signal)
			g.run("test $(stat -c %%i /var/log/gorxe/all.pcap.old) = %s", capture)
		})
	}
	step("names taken", func(g serviceGuest) {
		g.contains(g.run("journalctl -u gorxe"), "status=2/INVALIDARGUMENT") // of SIGABRT
		g.configure("-i eth0")
		g.run("systemctl stop gorxe")
		// Without privilege a daemon runs on the UDP link, and takes both names.
		g.Guest.Start(g, "cd /; exec "+stranger+"gorxe daemon -i eth0 --link udp --no-responders").WaitFor(g, "msg=ready")
		g.run("systemctl start gorxe")
		g.contains(g.run(member+"gorxe status"), "pid "+g.pid())
		g.contains(g.run("journalctl --sync; journalctl -u gorxe"), "overriding another user's claim")
		g.run(member + "gorxe exec -i eth0 -- ibv_devinfo | grep PORT_ACTIVE")
	})
	step("names free again", func(g serviceGuest) {
		g.run("if gorxe daemon -i eth0 --socket /run/other 2>/run/error; then exit 1; fi; grep 'interface is in use' /run/error")
		g.serves()
	})
	step("upgrade", func(g serviceGuest) {
		g.replacedBy("%s", install("new"))
		g.is("gorxe", "UnitFileState=enabled")
	})
	step("policy-rc.d", func(g serviceGuest) {
		pid := g.pid()
		g.run("printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d; %s; rm /usr/sbin/policy-rc.d", install("new"))
		g.is("gorxe", "MainPID="+pid)
	})
	step("remove and install", func(g serviceGuest) {
		client := g.client()
		g.run("dpkg -r gorxe")
		client.Wait(g)
		g.is("gorxe", "ActiveState=inactive", "LoadState=not-found")
		g.run("%s", install("new"))
		g.serves()
	})
	purge := func(g serviceGuest) {
		client := g.client()
		g.run("dpkg -P gorxe")
		client.Wait(g)
		g.is("gorxe", "ActiveState=inactive", "LoadState=not-found")
		if left := g.run(`find /etc/default /etc/systemd /var/lib/systemd /var/log /run /lib/systemd/system /usr/bin -name '*gorxe*'`); left != "" {
			g.Errorf("these are left:\n%s", left)
		}
	}
	step("purge", purge)
	step("upgrade from the release", func(g serviceGuest) {
		g.run("%s", install("old"))
		g.configure("-i eth0")
		g.run("systemctl enable --now gorxe")
		g.Guest.Until(g, "gorxe status")
		g.is("gorxe", "Type=exec")
		g.replacedBy("%s", install("new"))
		g.is("gorxe", "Type=notify", "UnitFileState=enabled")
		g.contains(g.run("gorxe status"), g.run("dpkg-deb -f %s/new.deb Version", dir))
	})
	step("purge after that", purge)
}
