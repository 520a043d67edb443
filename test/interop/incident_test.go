//go:build interop && linux

package interop

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gorxe/gorxe/test/rig"
)

const tracefs = "/sys/kernel/tracing"

// A step is a line for testdata/incident_steps.c and its answer. The guest's program takes it,
// or with "peer " the host's. With "$ " it is a command in the guest.
type step struct{ line, answer string }

// linkUp ends an outage of the guest.
const linkUp = "ip link set eth0 up; ip addr replace 192.0.2.2/24 dev eth0; until ip link show eth0 | grep -q 'state UP'; do sleep 0.1; done"

// Each list begins with the connections 0 to 3 established. Waiting for no event also gives
// a stack the time to learn of an outage.
var (
	linkDownOn510 = []step{
		{"$ ip link set eth0 down", ""}, {"event", "none"},
		{"send 0", "local protection error"},
		{"disconnect 0", "done"}, {"event", "0 RDMA_CM_EVENT_DISCONNECTED -110"}, {"event", "0 RDMA_CM_EVENT_TIMEWAIT_EXIT 0"},
		{"disconnect 1", "done"}, {"disconnect 2", "done"}, {"event", "none"},
		{"destroy 0", "done"}, {"destroy 1", "waits"},
		// The link's return frees nothing, and QP1 has lost its receives.
		{"$ " + linkUp, ""},
		{"peer connect 4 192.0.2.2", "done"}, {"event", "none"}, {"peer event", "none"},
		// The next message takes the stuck ones with it. Their DREPs are not heard.
		{"disconnect 3", "done"},
		{"peer event", "1 RDMA_CM_EVENT_DISCONNECTED 0"},
		{"peer event", "2 RDMA_CM_EVENT_DISCONNECTED 0"},
		{"peer event", "3 RDMA_CM_EVENT_DISCONNECTED 0"},
		{"peer disconnect 3", "done"}, {"event", "none"},
	}
	ifdownOn510 = []step{
		{"$ ip -4 addr flush dev eth0; ip link set eth0 down", ""}, {"event", "none"},
		{"disconnect 0", "done"}, {"disconnect 1", "done"}, {"disconnect 2", "done"}, {"event", "none"},
		{"destroy 0", "done"}, {"destroy 1", "done"}, {"destroy 2", "done"},
	}
	// targetOn510 has the calls of the kernel's NVMe-oF target. Under exec a process's next
	// call waits until the stuck one has given up.
	targetOn510 = []step{
		{"$ ip link set eth0 down", ""}, {"event", "none"},
		{"disconnect 0", "done"}, {"disconnect 1", "done"}, {"disconnect 2", "done"}, {"disconnect 3", "done"},
		{"event", "0 RDMA_CM_EVENT_DISCONNECTED -110"},
		{"destroy 0", "done"}, {"destroy 1", "waits"}, {"join", "done"}, {"destroy 2", "waits"}, {"join", "done"}, {"destroy 3", "waits"},
	}
	linkDownOn73 = []step{
		{"$ ip link set eth0 down", ""}, {"event", "none"},
		{"send 0", "Work Request Flushed Error"},
		{"disconnect 0", "done"}, {"disconnect 1", "done"}, {"disconnect 2", "done"}, {"event", "none"},
		{"destroy 0", "done"}, {"destroy 1", "done"}, {"destroy 2", "done"},
		{"$ " + linkUp, ""},
		{"peer connect 4 192.0.2.2", "done"}, {"event", "none"},
		{"disconnect 3", "done"}, {"peer event", "none"},
	}
)

// TestLinkDownIncident has Linux 5.10 hang as it was reported, and Linux 7.3 not. One program
// takes the same steps on each kernel and on gorxe with its quirk, and the traces must be equal.
func TestLinkDownIncident(t *testing.T) {
	traces := map[string][]string{}
	t.Run("5.10", func(t *testing.T) {
		r := bootTracing(t, rig.Linux510)
		traces["ifdown"] = stepsOnKernel(t, r, ifdownOn510)
		// For a datagram, the second argument lies in the request's slot of the send queue.
		r.Guest.Run(t, "cd %s; echo 'p:slot rxe_init_packet $arg2' >kprobe_events; echo 1 >events/kprobes/enable", tracefs)
		traces["link down"] = stepsOnKernel(t, r, linkDownOn510)
		testCursor(t, kernelTrace(t, r))
		traces["target"] = closeNVMeoFTarget(t, r, true)
	})
	t.Run("7.3", func(t *testing.T) {
		r := bootTracing(t, rig.Linux73)
		traces["control"] = stepsOnKernel(t, r, linkDownOn73)
		t.Run("target", func(t *testing.T) { closeNVMeoFTarget(t, r, false) })
		r.Guest.Run(t, "rdma link del rxe0")
		for _, c := range []struct {
			name, quirk string
			steps       []step
			order       func([]string) []string
		}{
			{"ifdown", "stuck-cursor", ifdownOn510, slices.Clone[[]string]},
			{"link down", "stuck-cursor", linkDownOn510, slices.Clone[[]string]},
			{"target", "stuck-cursor", targetOn510, byConnection},
			{"control", "flush-on-link-down", linkDownOn73, slices.Clone[[]string]},
		} {
			t.Run("gorxe/"+c.name, func(t *testing.T) {
				if traces[c.name] == nil {
					t.Fatal("the kernel has left no trace to compare with")
				}
				// The last gorxe may still be giving up on an ID.
				r.Guest.Until(t, "%s; ! ss -Hlun | grep :4791", linkUp)
				wrapper := fmt.Sprintf("%s exec -i eth0 --trace --quirk %s --", rig.Gorxe(t), c.quirk)
				if diff := cmp.Diff(c.order(traces[c.name]), c.order(takeSteps(t, r, wrapper, c.steps, (*rig.Proc).Output))); diff != "" {
					t.Errorf("-Linux +gorxe:\n%s", diff)
				}
				t.Logf("%d events:\n%s", len(traces[c.name]), strings.Join(traces[c.name], "\n"))
			})
		}
	})
}

func bootTracing(t *testing.T, kernel string) *rig.Rig {
	r := rig.Boot(t, rig.Config{Kernel: kernel})
	r.Guest.Run(t, "mount -t tracefs none %s; echo 1 | tee %[1]s/events/{rdma_cma,ib_cma}/enable", tracefs)
	return r
}

// renewDevice gives the guest a QP1 that no outage has harmed, and an empty trace.
func renewDevice(t *testing.T, r *rig.Rig) {
	r.Guest.Run(t, "rdma link del rxe0; %s; rdma link add rxe0 type rxe netdev eth0; : >%s/trace", linkUp, tracefs)
}

func kernelTrace(t *testing.T, r *rig.Rig) string { return r.Guest.Run(t, "cat %s/trace", tracefs) }

func stepsOnKernel(t *testing.T, r *rig.Rig, steps []step) []string {
	renewDevice(t, r)
	return takeSteps(t, r, "", steps, func(*rig.Proc) string { return kernelTrace(t, r) })
}

// takeSteps runs the program in the guest behind a wrapper, and returns the teardown in its trace.
func takeSteps(t *testing.T, r *rig.Rig, wrapper string, steps []step, trace func(*rig.Proc) string) []string {
	program := rig.CompileC(t, "testdata/incident_steps.c")
	target := r.Guest.Start(t, "exec %s %s", wrapper, program)
	peer := r.Host.Start(t, "exec %s exec -i %s -- %s", rig.Gorxe(t), rig.Interface, program)
	for _, p := range []*rig.Proc{peer, target} {
		defer p.Wait(t)
		defer p.Signal(syscall.SIGKILL)
	}
	all := []step{{"listen", "done"}}
	for n := range 4 {
		all = append(all, step{fmt.Sprintf("peer connect %d %v", n, rig.GuestIPv4), "done"}, step{fmt.Sprint("accept ", n), "done"},
			step{"peer event", fmt.Sprint(n, " RDMA_CM_EVENT_ESTABLISHED 0")}, step{"event", fmt.Sprint(n, " RDMA_CM_EVENT_ESTABLISHED 0")})
	}
	for i, s := range append(all, steps...) {
		if command, ok := strings.CutPrefix(s.line, "$ "); ok {
			r.Guest.Run(t, "%s", command)
			continue
		}
		p, patience := target, rig.Patience.Milliseconds()/2
		line, forPeer := strings.CutPrefix(s.line, "peer ")
		if forPeer {
			p = peer
		}
		if s.answer == "none" || s.answer == "waits" {
			patience = 2000
		}
		ask := func() string {
			p.WriteLine(fmt.Sprint(line, " ", patience))
			return p.ReadLine(t)
		}
		got := ask()
		if forPeer && got == "0 RDMA_CM_EVENT_DISCONNECTED 0" { // 5.10 sends the failed slot too, from memory that it has freed
			got = ask()
		}
		if got != s.answer {
			t.Fatalf("step %d, %q: got %q, want %q", i-len(all), s.line, got, s.answer)
		}
	}
	return teardown(trace(target))
}

var (
	cmEvent = regexp.MustCompile(`(?m) (i?cm_\w+: .*)$`)
	// chosen matches what each run chooses anew.
	chosen = regexp.MustCompile(`(cm\.id=|local_id=|remote_id=|src=\S+:|dst=\S+:)\d+`)
)

// teardown returns the CM's events of a trace from the first disconnect on. IDs and
// ports of each kind are numbered as they appear.
func teardown(trace string) (events []string) {
	seen := map[string][]string{}
	for _, m := range cmEvent.FindAllStringSubmatch(trace, -1) {
		if events == nil && !strings.HasPrefix(m[1], "cm_disconnect:") {
			continue
		}
		events = append(events, chosen.ReplaceAllStringFunc(m[1], func(field string) string {
			key := strings.TrimRight(field, "0123456789")
			if !slices.Contains(seen[key], field) {
				seen[key] = append(seen[key], field)
			}
			return fmt.Sprint(key, slices.Index(seen[key], field))
		}))
	}
	return events
}

// testCursor checks the cause of the hang in the trace of linkDownOn510: whichever DREQ is
// posted, the requester begins with the first one's slot.
func testCursor(t *testing.T, trace string) {
	var slots []string
	for _, afterPost := range strings.Split(trace, "icm_send_dreq:")[1:5] {
		slots = append(slots, regexp.MustCompile(`slot: .*`).FindString(afterPost))
	}
	if slots[0] == "" || len(slices.Compact(slices.Clone(slots))) != 1 {
		t.Errorf("the four DREQs do not begin with one slot:\n%s", strings.Join(slots, "\n"))
	}
}

// closeNVMeoFTarget has the kernel's target close the four connections of two sessions while its
// link is down, and returns that teardown.
func closeNVMeoFTarget(t *testing.T, r *rig.Rig, hangs bool) []string {
	renewDevice(t, r)
	r.Guest.Run(t, "%s", kernelTargets)
	startDaemon(t, r, "")
	for range 2 {
		r.Host.Start(t, "exec %s probe nvmeof --hold 10m --timeout 1m --target %s %v", rig.Gorxe(t), probeNQN, rig.GuestIPv4).WaitFor(t, "s  read ")
	}
	r.Guest.Run(t, "ip link set eth0 down")
	// The probe asks for no keep-alive, so the target needs a reason to disconnect.
	r.Guest.Start(t, "(rm /sys/kernel/config/nvmet/ports/1/subsystems/%s &) >/dev/null 2>&1", probeNQN)
	r.Guest.Until(t, "(( $(sed -n '/cm_disconnect/,$p' %s/trace | grep -c cm_id_destroy) >= 4 ))", tracefs)
	if !hangs {
		r.Guest.Until(t, "! rdma resource show qp | grep 'type RC'")
	}
	// A worker that only passes through cm_destroy_id has left it by then.
	stacks := r.Guest.Run(t, "sleep 5; cat /proc/[0-9]*/stack 2>/dev/null || :")
	stuck, want := len(regexp.MustCompile(`cm_destroy_id\+.*\n(.*\n){1,3}.*nvmet_rdma_free_queue`).FindAllString(stacks, -1)), 0
	if hangs {
		want = 3
	}
	if stuck != want {
		t.Errorf("%d workers wait in cm_destroy_id, want %d:\n%s", stuck, want, stacks)
	}
	return teardown(kernelTrace(t, r))
}

// byConnection puts each connection's events together, for a trace whose order among them is up
// to a scheduler. So is whether timewait ends before the destroy, which is therefore left out.
func byConnection(events []string) []string {
	events = slices.DeleteFunc(slices.Clone(events), func(e string) bool { return strings.Contains(e, "TIMEWAIT_EXIT") })
	number := regexp.MustCompile(`\d+`)
	slices.SortStableFunc(events, func(a, b string) int { return strings.Compare(number.FindString(a), number.FindString(b)) })
	return events
}
