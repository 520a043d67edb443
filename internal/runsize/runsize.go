// Package runsize measures the batches of a [link.RunCarrier], for counters.
package runsize

import "github.com/gorxe/gorxe/rxe/link"

// Measure returns how many packets the batch holds, up to limit, and the bytes of those.
func Measure(batch []link.Packet, limit int) (packets, bytes int) {
	for i := 0; i < len(batch) && packets < limit; i++ {
		run := batch[i].Run()
		n := run.Len()
		if n > limit-packets {
			n = limit - packets
			run, _ = run.Cut(n)
		}
		packets, bytes = packets+n, bytes+len(run.Data)
	}
	return packets, bytes
}
