//go:build linux

// Bench compares gorxe with TCP and other baselines, between two processes on a
// veth pair in a private lab, and prints the figures of docs/performance.md. Each
// case alternates between gorxe and its baseline, so that both meet the same machine.
//
// A case runs gorxe, other programs, or this one again as a helper. runHelper lists those.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/gorxe/gorxe/internal/netns"
)

type settings struct {
	gorxe, release string
	rounds         int
	time           time.Duration
}

// sample is one run of one program.
type sample struct {
	value float64 // in the case's unit
	cost  float64 // CPU seconds of both ends for each gigabyte, if known
	note  string
}

// benchCase is a row of the table.
type benchCase struct {
	name, unit        string
	network           network
	subject, baseline func(*bed) (sample, error)
	against           string
	// The ratio of subject to baseline must reach goal, or with atMost stay under it.
	goal   float64
	atMost bool
	// costGoal, if set, bounds the ratio of their CPU costs.
	costGoal float64
	// ofRelease runs the baseline with the binary of the release, in a lab of its own.
	ofRelease bool
	// brief cases get at most five rounds, of a quarter of the time.
	brief bool
}

func main() {
	log.SetFlags(0)
	if len(os.Args) > 2 && os.Args[1] == helperArg {
		if err := runHelper(os.Args[2], os.Args[3:]); err != nil {
			log.Fatal(err)
		}
		return
	}
	var s settings
	flag.StringVar(&s.gorxe, "gorxe", "./gorxe", "the binary to measure")
	flag.StringVar(&s.release, "release", "", "the binary of the latest release; without one, its rows are left out")
	flag.IntVar(&s.rounds, "rounds", 7, "runs of each program in each case")
	flag.DurationVar(&s.time, "time", time.Second, "length of a run, in whole seconds")
	only := flag.String("run", "", "measure only the cases that match this regular expression")
	flag.Parse()
	filter, err := regexp.Compile(*only)
	if err == nil && (s.rounds < 1 || s.time < time.Second || s.time%time.Second != 0) {
		err = errors.New("-rounds must be at least 1, and -time a whole number of seconds")
	}
	if err == nil {
		err = netns.Enter()
	}
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("| Case | gorxe | Baseline | Ratio (range) | Goal | CPU per byte | Met |")
	fmt.Println("|---|---|---|---|---|---|---|")
	for _, c := range slices.Concat(cases(), rsocketCases(), execCases(), nicCases(), briefCases()) {
		if !filter.MatchString(c.name) || c.ofRelease && s.release == "" {
			continue
		}
		if err := c.run(s); err != nil {
			log.Fatalf("%s: %v", c.name, err)
		}
	}
}

func (c benchCase) run(s settings) error {
	if c.brief {
		s.rounds, s.time = min(s.rounds, 5), s.time/4
	}
	t, err := newBed(s, c.network)
	if err != nil {
		return err
	}
	defer t.Close()
	other := t
	if c.ofRelease {
		s.gorxe = s.release
		if other, err = newBed(s, c.network); err != nil {
			return err
		}
		defer other.Close()
	}
	var ours, theirs, ratios, costs []float64
	var note string
	for range s.rounds {
		a, err := c.subject(t)
		if err != nil {
			return err
		}
		b, err := c.baseline(other)
		if err != nil {
			return err
		}
		ours, theirs, note = append(ours, a.value), append(theirs, b.value), a.note
		ratios, costs = append(ratios, a.value/b.value), append(costs, a.cost/b.cost)
	}
	ratio, goal, cost := median(ratios), fmt.Sprintf("≥ %g", c.goal), ""
	met := ratio >= c.goal
	if c.atMost {
		goal, met = fmt.Sprintf("≤ %g", c.goal), ratio <= c.goal
	}
	if c.costGoal > 0 {
		cost, met = fmt.Sprintf("%.2f × (≤ %g)", median(costs), c.costGoal), met && median(costs) <= c.costGoal
	}
	fmt.Printf("| %s | %.3g %s%s | %.3g, %s | %.2f (%.2f–%.2f) | %s | %s | %s |\n", c.name, median(ours), c.unit, note,
		median(theirs), c.against, ratio, slices.Min(ratios), slices.Max(ratios), goal, cost, map[bool]string{true: "yes", false: "**no**"}[met])
	return nil
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
