//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/tool/perf"
	"github.com/gorxe/gorxe/test/testbed"
)

// daemonCPU returns the CPU time that the daemons have used.
func (t *bed) daemonCPU() (total time.Duration) {
	for _, p := range t.Daemons {
		var ts unix.Timespec
		// The clock of a process's CPU time, as clock_getcpuclockid makes it.
		if unix.ClockGettime(int32(^p.Process.Pid<<3|2), &ts) == nil {
			total += time.Duration(ts.Nano())
		}
	}
	return total
}

// gorxePerf measures the rate, or with --latency the median round trip.
func gorxePerf(args ...string) func(*bed) (sample, error) {
	return func(t *bed) (sample, error) {
		before := t.daemonCPU()
		p, err := testbed.Run(t.A, t.Gorxe(t.A, slices.Concat([]string{"perf", "--json", "--duration", t.time.String()}, args, []string{t.server()})...))
		if err != nil {
			return sample{}, err
		}
		var r perf.Result
		if err := json.Unmarshal(p.Out.Bytes(), &r); err != nil {
			return sample{}, err
		}
		s := sample{value: r.GbitPerS, cost: (t.daemonCPU() - before).Seconds() / (r.GbitPerS / 8 * r.Seconds)}
		if r.RTTP50us > 0 {
			s.value = r.RTTP50us
		}
		if r.QPs > 1 {
			s.note = fmt.Sprintf("; %d to %d messages on each", r.QPMinMessages, r.QPMaxMessages)
		}
		return s, nil
	}
}

// standalonePerf is gorxePerf without daemons.
func standalonePerf(t *bed) (sample, error) {
	return t.withPerfServer(gorxePerf("write", "-s", "1MiB"))
}

// overLink is gorxePerf without daemons, with that kind of link at both ends.
func overLink(kind string, args ...string) func(*bed) (sample, error) {
	return func(t *bed) (sample, error) {
		return t.withPerfServer(gorxePerf(slices.Concat(args, []string{"--link", kind})...), "--link", kind)
	}
}

func (t *bed) withPerfServer(measure func(*bed) (sample, error), flags ...string) (s sample, err error) {
	server, err := testbed.Start(t.B, t.Gorxe(t.B, append([]string{"perf", "--listen", "-i", t.B.Link}, flags...)...))
	if err != nil {
		return s, err
	}
	defer server.Stop()
	time.Sleep(300 * time.Millisecond) // a request that comes too early is repeated only after seconds
	err = testbed.Retry(func() error {
		s, err = measure(t)
		return err
	})
	return s, err
}

// lossy has both daemons drop single packets of the data path at a rate.
func lossy(rate string, measure func(*bed) (sample, error)) func(*bed) (sample, error) {
	return func(t *bed) (s sample, err error) {
		both := func(args func() []string) (err error) {
			for _, h := range t.Hosts() {
				err = errors.Join(err, t.Do(h, args()...))
			}
			return err
		}
		err = both(func() []string {
			return []string{"fault", "add", fmt.Sprintf("drop dir=out op=write,ack,nak rate=%s seed=%d", rate, rand.Uint32())}
		})
		if err == nil {
			s, err = measure(t)
		}
		return s, errors.Join(err, both(func() []string { return []string{"fault", "clear"} }))
	}
}

func daemonMemory(t *bed) (sample, error) {
	kib, err := testbed.MemoryKiB(t.Daemons[0].Process.Pid, "VmRSS")
	return sample{value: kib * 1024 / 1e6}, err
}

// clientAndServer runs a client, again until the server is up, and waits for both.
func (t *bed) clientAndServer(serverCmd *exec.Cmd, clientCmd func() *exec.Cmd) (client, server *testbed.Process, err error) {
	if server, err = testbed.Start(t.serverHost(), serverCmd); err != nil {
		return nil, nil, err
	}
	err = testbed.Retry(func() error {
		client, err = testbed.Run(t.A, clientCmd())
		return err
	})
	if err != nil {
		server.Stop()
		return nil, nil, fmt.Errorf("%w\nserver: %s%s", err, &server.Out, &server.Err)
	}
	return client, server, server.Finish()
}

// iperf measures one TCP stream.
func iperf(t *bed) (sample, error) { return t.iperf() }

func (t *bed) iperf(flags ...string) (sample, error) {
	client, server, err := t.clientAndServer(exec.Command("iperf3", "-s", "-1"), func() *exec.Cmd {
		return exec.Command("iperf3", append([]string{"-c", t.server(), "-t", strconv.Itoa(int(t.time.Seconds())), "-f", "m"}, flags...)...)
	})
	if err != nil {
		return sample{}, err
	}
	// The receiver's line ends in "RATE Mbits/sec receiver".
	rate, err := numberNear(client, "receiver", -2)
	rate /= 1e3
	return sample{value: rate, cost: (usedCPU(client) + usedCPU(server)).Seconds() / (rate / 8 * t.time.Seconds())}, err
}

// numberNear returns the number that a program printed offset words after the first mark.
func numberNear(p *testbed.Process, mark string, offset int) (float64, error) {
	words := strings.Fields(p.Out.String())
	i := slices.Index(words, mark)
	if i < 0 || i+offset < 0 || i+offset >= len(words) {
		return 0, fmt.Errorf("%v printed no result near %q:\n%s", p.Args, mark, &p.Out)
	}
	return strconv.ParseFloat(words[i+offset], 64)
}

// helperPair runs this program at both ends, and takes the number that they print.
// If both print one, it takes the larger.
func helperPair(name string, args ...string) func(*bed) (sample, error) {
	return func(t *bed) (s sample, err error) {
		self, err := os.Executable()
		if err != nil {
			return s, err
		}
		command := func(role string) *exec.Cmd {
			return exec.Command(self, append([]string{helperArg, name + role, t.server(), t.time.String()}, args...)...)
		}
		client, server, err := t.clientAndServer(command("-server"), func() *exec.Cmd { return command("-client") })
		if err != nil {
			return s, err
		}
		for word := range strings.FieldsSeq(client.Out.String() + server.Out.String()) {
			value, err := strconv.ParseFloat(word, 64)
			if err != nil {
				return s, err
			}
			s.value = max(s.value, value)
		}
		return s, nil
	}
}

// usedCPU returns the CPU time of a process that has ended.
func usedCPU(p *testbed.Process) time.Duration {
	return p.ProcessState.UserTime() + p.ProcessState.SystemTime()
}
