package perf

import (
	"math"
	"math/bits"
	"time"
)

// precision is how many bits of a duration a histogram keeps: better than 1%.
const precision = 8

// histogram counts durations in fixed memory, however long a run is.
type histogram struct {
	counts [64 - precision + 1][1 << precision]uint64
	total  uint64
}

func (h *histogram) add(d time.Duration) {
	ns := uint64(max(d, 0))
	shift := max(bits.Len64(ns)-precision, 0)
	h.counts[shift][ns>>shift]++
	h.total++
}

// quantile returns the least duration that the fraction q of them do not exceed.
func (h *histogram) quantile(q float64) time.Duration {
	rank := max(uint64(math.Ceil(q*float64(h.total))), 1)
	for shift := range h.counts {
		for top, n := range &h.counts[shift] {
			if n >= rank {
				return time.Duration(top) << shift
			}
			rank -= n
		}
	}
	return 0
}
