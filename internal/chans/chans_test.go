package chans_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/internal/chans"
)

func TestSignalsMerge(t *testing.T) {
	c := make(chan struct{}, 1)
	chans.Signal(c)
	chans.Signal(c)
	if first, second := chans.Poll(c), chans.Poll(c); !first || second {
		t.Errorf("the polls gave %v and %v, want one token", first, second)
	}
}

func TestSleepEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		if err := chans.Sleep(ctx, 2*time.Second); err != nil {
			t.Errorf("before the deadline: %v", err)
		}
		if err := chans.Sleep(ctx, 2*time.Second); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("across the deadline: %v", err)
		}
	})
}

func TestBroadcastWakesOnlyThoseWhoWait(t *testing.T) {
	var b chans.Broadcast
	b.Raise()
	first, second := b.Next(), b.Next()
	if chans.Poll(first) {
		t.Error("an earlier Raise woke a waiter")
	}
	b.Raise()
	if !chans.Poll(first) || !chans.Poll(second) || chans.Poll(b.Next()) {
		t.Error("Raise did not wake exactly the two waiters")
	}
}
