//go:build interop && linux

package interop

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

var daemonEnds = flag.Int("daemon-ends", 15, "how often TestProgramsOutliveTheirDaemon takes the daemon away")

// tenant is a user who runs programs on the daemon: in Go, or rping under gorxe exec.
type tenant struct {
	*testing.T
	r    *rig.Rig
	run  string // the start of a command line
	goes bool
}

// newTenants returns a Go and a C program of each of two users.
func newTenants(t *testing.T, r *rig.Rig) (all []tenant) {
	const group = 70000
	if r.Host.Start(t, "setpriv --reuid %d true", group).Wait(t) != 0 {
		netnstest.Skip(t, "cannot act as another user")
	}
	dir, err := os.MkdirTemp("", "tenants")
	orFatal(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	r.Host.Run(t, "chmod 755 %s; install %s %s %[1]s", dir, rig.Gorxe(t), rig.CompileGo(t, "./testdata/attached"))
	startDaemon(t, r, fmt.Sprint("--group ", group))
	for uid := group + 1; uid <= group+2; uid++ {
		as := fmt.Sprintf("cd /; exec setpriv --reuid %d --regid %d --clear-groups ", uid, group)
		all = append(all, tenant{t, r, as + filepath.Join(dir, "attached"), true},
			tenant{t, r, as + filepath.Join(dir, "gorxe") + " exec -i eth0 -- stdbuf -oL rping", false})
	}
	return all
}

func (n tenant) start(goArgs, cArgs string) *rig.Proc {
	return n.r.Host.Start(n, "%s %s", n.run, map[bool]string{true: goArgs, false: cArgs}[n.goes])
}

func (n tenant) startServer(port int) *rig.Proc {
	return n.start(fmt.Sprint("serve ", port), fmt.Sprint("-s -d -p ", port))
}

func (n tenant) serve(port int) *rig.Proc {
	p := n.startServer(port)
	n.r.Host.Until(n, "%s conns --all | grep 'LISTEN.*:%d .*\\['", rig.Gorxe(n), port)
	return p
}

// ping makes count pings, or with 0 goes on for ever.
func (n tenant) ping(host fmt.Stringer, port, count int) *rig.Proc {
	cArgs := fmt.Sprintf("-c -V -v -a %v -p %d", host, port)
	if count > 0 {
		cArgs += fmt.Sprint(" -C ", count)
	}
	return n.start(fmt.Sprintf("ping %v:%d %d", host, port, count), cArgs)
}

// goesOn waits until a client has made some more pings.
func goesOn(t *testing.T, p *rig.Proc) {
	t.Helper()
	lines := strings.Count(p.Stdout(), "\n")
	rig.Eventually(t, fmt.Sprint(p, " goes on"), func() bool {
		if !p.Running() {
			t.Fatalf("%v has ended", p)
		}
		return strings.Count(p.Stdout(), "\n") > lines+20
	})
}

// connectedEngine connects the tenant to a new server of peer's. It returns the server, and the
// process that runs the tenant's engine, which under gorxe exec is the supervisor.
func (n tenant) connectedEngine(peer tenant, port int) (server *rig.Proc, pid string) {
	server = peer.serve(port)
	goesOn(n.T, n.ping(rig.HostIPv4, port, 0))
	return server, strings.TrimSpace(n.r.Host.Run(n, `%s conns | awk '$4 ~ /:%d$/ { gsub(/.*\[|\]/, "", $8); print $8 }'`, rig.Gorxe(n), port))
}

func TestProgramsOfTwoUsersShareTheDaemon(t *testing.T) {
	r := rig.Shared(t)
	tenants, port := newTenants(t, r), 7000
	for i, n := range tenants {
		port++
		server := n.serve(port)
		// Linux refuses a wildcard's port with EADDRNOTAVAIL.
		rival := tenants[(i+3)%4]
		refusal := map[bool]string{true: "in use", false: "Cannot assign requested address"}[rival.goes]
		if other := rival.startServer(port); other.Wait(t) == 0 || !strings.Contains(other.Output(), refusal) {
			t.Errorf("%v took another's port", other)
		}
		r.Guest.Run(t, "rping -c -V -C 3 -a %v -p %d", rig.HostIPv4, port)
		server.Signal(syscall.SIGKILL)
		for _, client := range []tenant{tenants[(i+1)%4], tenants[(i+2)%4]} {
			port++
			n.serve(port)
			client.ping(rig.HostIPv4, port, 3).Succeed(t)
		}
		port++
		r.Guest.Start(t, "rping -s -C 3 -p %d", port)
		r.WaitListening(t, port)
		n.ping(rig.GuestIPv4, port, 3).Succeed(t)
	}
}

func TestNoProgramHarmsTheOthers(t *testing.T) {
	r := rig.Shared(t)
	tenants := newTenants(t, r)
	tenants[3].serve(7001)
	r.Guest.Start(t, "rping -s -p 7002")
	r.WaitListening(t, 7002)
	bystanders := []*rig.Proc{tenants[2].ping(rig.HostIPv4, 7001, 0), tenants[3].ping(rig.GuestIPv4, 7002, 0)}
	unharmed := func() {
		t.Helper()
		time.Sleep(time.Second) // longer than any retries
		for _, p := range bystanders {
			goesOn(t, p)
		}
	}
	for i, n := range tenants[:2] {
		_, engine := n.connectedEngine(tenants[2], 7010+i)
		r.Host.Run(t, "kill -STOP %s", engine)
		r.Host.Run(t, "%s conns | grep 'SILENT.*%s'", rig.Gorxe(t), engine)
		unharmed()
		r.Host.Run(t, "kill -KILL %s", engine)

		peer, engine := n.connectedEngine(tenants[2], 7020+i)
		start := time.Now()
		r.Host.Run(t, "kill -KILL %s", engine)
		peer.WaitFor(t, "disconnected")
		t.Logf("the killed program's peer was disconnected after %v", time.Since(start))
	}
	tenants[0].start("flood", "").WaitFor(t, "flooding")
	unharmed()
}

func TestProgramsOutliveTheirDaemon(t *testing.T) {
	r, rng := rig.Shared(t), rand.New(rand.NewPCG(1, 2))
	attached, user := rig.CompileGo(t, "./testdata/attached"), rig.CompileC(t, "testdata/exec_user.c")
	for i := range *daemonEnds {
		sig := []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL, syscall.SIGSTOP}[i%3]
		if !t.Run(fmt.Sprint(i, sig), func(t *testing.T) {
			daemon := startDaemon(t, r, "")
			programs := []*rig.Proc{r.Host.Start(t, "exec %s load", attached), r.Host.Start(t, "exec %s exec -i eth0 -- %s load", rig.Gorxe(t), user)}
			for _, p := range programs {
				p.WaitFor(t, "ready")
			}
			time.Sleep(time.Duration(rng.IntN(50_000)) * time.Microsecond)
			if daemon.Signal(sig); sig == syscall.SIGSTOP {
				// The C program ends by its timeouts alone. The other also waits for the device's end.
				programs[0].WaitFor(t, "retry count exceeded")
				programs[1].Succeed(t)
				daemon.Signal(syscall.SIGKILL)
			}
			for _, p := range programs {
				p.WaitFor(t, "done")
				p.Succeed(t)
			}
			daemon.Wait(t)
		}) {
			break
		}
	}
}
