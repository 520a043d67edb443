//go:build !race

// Under the race detector sync.Pool discards what it is given at random.

package rxe_test

import "testing"

func TestDataPathAllocatesNothing(t *testing.T) {
	for op, size := range dataOps {
		move := transfer(t, op, size)
		for range 50 { // until the queues have grown
			move()
		}
		if n := testing.AllocsPerRun(100, move); n != 0 {
			t.Errorf("%v allocates %v times for each request", op, n)
		}
	}
}
