package roce

// PSN is a 24-bit packet sequence number. It wraps, so compare two with
// [PSN.Sub] or [PSN.Since], never with <.
type PSN uint32

// MaxPSN is the last sequence number before the wrap.
const MaxPSN PSN = 1<<24 - 1

// Add returns the sequence number n packets later, or earlier if n is negative.
func (p PSN) Add(n int) PSN { return (p + PSN(n)) & MaxPSN }

// Sub returns how far p is ahead of q the short way round, in [-2²³, 2²³).
func (p PSN) Sub(q PSN) int { return int(int32(p-q) << 8 >> 8) }

// Since returns how far p is ahead of a q that is known to be no later, in [0, 2²⁴).
func (p PSN) Since(q PSN) int { return int((p - q) & MaxPSN) }
