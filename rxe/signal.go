package rxe

import "github.com/gorxe/gorxe/internal/chans"

// signal is a channel that holds a token while its queue has something to take.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

// set puts the token in or takes it out. The channel must be open.
func (s signal) set(on bool) {
	if on {
		chans.Signal(s)
	} else {
		chans.Poll(s)
	}
}
