//go:build linux

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/test/testbed"
)

const (
	metricsAddr = "127.0.0.1:9791" // in each host's own namespace
	samples     = 80
	// heapSlackMB allows for what keeps the size of its busiest moment. That is 4 MB in each
	// daemon, most of it the link's queue for local packets and its buffers for datagrams.
	// The rest is for the garbage of two minutes' questions.
	heapSlackMB = 12
)

// vitals are sums over both daemons.
type vitals struct {
	residentMB, heapMB      float64
	goroutines, descriptors float64
	qps, ids                int
}

func (v vitals) String() string {
	return fmt.Sprintf("%.0f MB resident, %.1f MB of heap, %.0f goroutines, %.0f descriptors, %d QPs, %d IDs",
		v.residentMB, v.heapMB, v.goroutines, v.descriptors, v.qps, v.ids)
}

func (s *soak) vitals() (v vitals) {
	for _, h := range s.Hosts() {
		text, err := scrape(h)
		s.check("reading the metrics", err)
		metric := func(name string) (value float64) {
			_, rest, _ := strings.Cut(text, "\n"+name+" ")
			_, err := fmt.Sscan(rest, &value)
			s.check("reading "+name, err)
			return value
		}
		v.residentMB += metric("process_resident_memory_bytes") / 1e6
		v.heapMB += metric("go_memstats_heap_alloc_bytes") / 1e6
		v.goroutines += metric("go_goroutines")
		v.descriptors += metric("process_open_fds")
		v.qps += s.rows(h, "qps")
		v.ids += s.rows(h, "conns", "--all")
	}
	return v
}

func scrape(h *netns.Host) (string, error) {
	var conn net.Conn
	err := h.Do(func() (err error) {
		conn, err = net.Dial("tcp", metricsAddr)
		return err
	})
	if err != nil {
		return "", err
	}
	defer conn.Close()
	if _, err := io.WriteString(conn, "GET /metrics HTTP/1.0\r\n\r\n"); err != nil {
		return "", err
	}
	text, err := io.ReadAll(conn)
	return string(text), err
}

// ask runs a command that reports on h's daemon, and returns its answer.
func ask[Answer daemon.Stats | []json.RawMessage](t *testbed.Testbed, h *netns.Host, args ...string) (answer Answer, err error) {
	p, err := testbed.Run(h, t.Gorxe(h, append(args, "--json")...))
	if err == nil {
		err = json.Unmarshal(p.Out.Bytes(), &answer)
	}
	return answer, err
}

func (s *soak) rows(h *netns.Host, args ...string) int {
	rows, err := ask[[]json.RawMessage](s.Testbed, h, args...)
	s.check("asking the daemon", err)
	return len(rows)
}

// watch samples the daemons' memory until ctx ends.
func (s *soak) watch(ctx context.Context, length time.Duration) (residentMB []float64) {
	for ctx.Err() == nil {
		time.Sleep(length / samples)
		v := s.vitals()
		if residentMB = append(residentMB, v.residentMB); len(residentMB)%(samples/10) == 0 {
			log.Print(v)
		}
	}
	return residentMB
}

// checkGrowth compares the last quarter of the run with the second, when the heap has found its size.
func (s *soak) checkGrowth(residentMB []float64) {
	quarter := func(i int) float64 {
		part := slices.Sorted(slices.Values(residentMB[i*len(residentMB)/4 : (i+1)*len(residentMB)/4]))
		return part[len(part)/2]
	}
	if len(residentMB) < 4 {
		s.check("memory", fmt.Errorf("only %d samples: run for longer", len(residentMB)))
		return
	}
	log.Printf("resident memory of both daemons, by quarter: %.0f, %.0f, %.0f, %.0f MB", quarter(0), quarter(1), quarter(2), quarter(3))
	if quarter(3) > 1.25*quarter(1) {
		s.check("memory", fmt.Errorf("it grew from %.0f to %.0f MB", quarter(1), quarter(3)))
	}
}

// checkIdle waits until the daemons hold no more than they did before. Giving up
// on a peer that never answered takes them up to two minutes, and an idle Go
// program collects its garbage as rarely. The heap shows a leak that is too small
// to tell from the swings in resident memory.
func (s *soak) checkIdle(before vitals) {
	var now vitals
	for end := time.Now().Add(7 * time.Minute); time.Now().Before(end); time.Sleep(10 * time.Second) {
		now = s.vitals()
		if now.qps == before.qps && now.ids == before.ids && now.goroutines <= before.goroutines && now.descriptors <= before.descriptors &&
			now.heapMB <= before.heapMB+heapSlackMB {
			log.Printf("idle before: %v; after: %v", before, now)
			return
		}
	}
	s.check("left over", fmt.Errorf("%v, where there was %v", now, before))
}
