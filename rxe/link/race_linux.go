//go:build race

package link

import "sync/atomic"

// wireOrder tells the race detector, which does not see into raw system calls, that
// sending a packet happens before receiving it. It is shared because the receiver
// may be any link in the process.
var wireOrder atomic.Uint64

func beforeSend()   { wireOrder.Add(1) }
func afterReceive() { wireOrder.Load() }
