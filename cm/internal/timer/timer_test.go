package timer

import (
	"math/rand/v2"
	"testing"
	"time"
)

type alarm struct {
	Timer
	due  time.Time // zero when stopped
	rang func(*alarm)
}

func (a *alarm) Expire() { a.rang(a) }

func TestRandomUseFiresEachOnceInOrder(t *testing.T) {
	r, now := rand.New(rand.NewPCG(1, 2)), time.Unix(1000, 0)
	var set Set
	var last time.Time
	alarms, fired := make([]alarm, 50), 0
	for i := range alarms {
		alarms[i].rang = func(a *alarm) {
			if a.due.IsZero() || a.due.After(now) || a.due.Before(last) {
				t.Fatalf("at %v, after %v, an alarm for %v rang", now, last, a.due)
			}
			last, a.due = a.due, time.Time{}
			fired++
		}
	}
	for range 10000 {
		switch a := &alarms[r.IntN(len(alarms))]; r.IntN(4) {
		case 0:
			set.Stop(&a.Timer)
			a.due = time.Time{}
		case 1:
			for now = now.Add(5 * time.Second); set.Fire(now); {
			}
			for i := range alarms {
				if due := alarms[i].due; !due.IsZero() && (!due.After(now) || due.Before(set.Next())) {
					t.Fatalf("at %v an alarm for %v is left, and the next is %v", now, due, set.Next())
				}
			}
		default:
			a.due = now.Add(time.Duration(1+r.IntN(60)) * time.Second)
			set.Start(&a.Timer, a.due, a)
		}
	}
	if fired < 1000 {
		t.Errorf("only %d alarms rang", fired)
	}
}
