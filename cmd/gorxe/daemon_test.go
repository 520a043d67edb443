package main

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

type slowCloser time.Duration

func (c slowCloser) Close() error {
	time.Sleep(time.Duration(c))
	return nil
}

func TestStopTakesUnderTwoSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if err := closeWithin(slowCloser(time.Second), stopLimit); err != nil {
			t.Error(err)
		}
		start := time.Now()
		err := closeWithin(slowCloser(3*time.Second), stopLimit)
		if took := time.Since(start); err == nil || !strings.Contains(err.Error(), "gave up") || took >= 2*time.Second {
			t.Errorf("a stalled close took %v and returned %v", took, err)
		}
		time.Sleep(2 * time.Second) // for the closer to end
	})
}
