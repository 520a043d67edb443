// Package demo is a tour of gorxe between two hosts in a private lab. It is an
// ordinary program on packages rxe and cm, and checks all that it reports.
package demo

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/rxe/trace"
)

// stepTimeout keeps a step that went wrong from hanging.
const stepTimeout = time.Minute

// Line is something that the demo has done or seen.
type Line struct {
	// Step counts from 1, and Title is the same for each line of a step.
	Step  int    `json:"step"`
	Title string `json:"title"`
	Text  string `json:"text"`
}

type demo struct {
	lab      fabric.Kind
	a, b     *node // a dials, and b listens
	listener *cm.Listener

	// Counts of objects, from the trace.
	made, freed, leaked atomic.Int64

	line   Line
	report func(Line)
}

// Run runs the demo in memory, or on veth, for which the process must be
// in the sandbox of package netns.
func Run(ctx context.Context, lab fabric.Kind, report func(Line)) (err error) {
	network, a, b, err := fabric.NewPair(lab)
	if err != nil {
		return err
	}
	d := &demo{lab: lab, a: &node{port: a}, b: &node{port: b}, report: report}
	defer func() { err = errors.Join(err, d.a.hangUp(), d.b.hangUp(), d.a.Close(), d.b.Close(), network.Close()) }()

	for i, step := range []struct {
		title string
		run   func(context.Context) error
	}{
		{"Build a lab", d.build},
		{"Connect", d.connect},
		{"Move data", d.move},
		{"Lose packets", d.lose},
		{"Pull the cable", d.pull},
		{"Recover", d.reconnect},
		{"Tear down", d.tearDown},
	} {
		d.line = Line{Step: i + 1, Title: step.title}
		limited, cancel := context.WithTimeout(ctx, stepTimeout)
		err := step.run(limited)
		cancel()
		if ctx.Err() != nil {
			return fmt.Errorf("interrupted at step %d; the lab has been removed", i+1)
		}
		if err != nil {
			return fmt.Errorf("step %d (%s): %w", i+1, step.title, err)
		}
	}
	return nil
}

func (d *demo) say(text string) {
	d.line.Text = text
	d.report(d.line)
}

func (d *demo) count(e trace.Event) {
	switch e.Name {
	case trace.ObjectCreate:
		d.made.Add(1)
	case trace.ObjectDestroy:
		d.freed.Add(1)
	case trace.ObjectLeak:
		d.leaked.Add(1)
	}
}

// since returns the time since t, to about three digits.
func since(t time.Time) time.Duration {
	elapsed, unit := time.Since(t), time.Duration(1)
	for elapsed >= 1000*unit {
		unit *= 10
	}
	return elapsed.Round(unit)
}
