//go:build interop && linux

package interop

import "testing"

func TestExecKeepsSignalsIgnored(t *testing.T) {
	h := newExecHost(t)
	const ignoring, show = "env --ignore-signal=PIPE,QUIT,TERM,USR1,CHLD,SEGV,RTMIN+2 ", "grep SigIgn /proc/self/status"
	h.run(t, ignoring+"gorxe exec -- "+show, h.run(t, ignoring+show))
}

func TestExecPassesEachSignalOnce(t *testing.T) {
	h := newExecHost(t, "python3", "setsid", "pgrep")
	// count takes as many signals as it should get, and prints how many more came before
	// SIGRTMAX. Real-time signals queue, so none is merged with another.
	h.write(t, "count", `#!/usr/bin/env python3
import os, sys
from signal import *
counted = [SIGRTMIN + 1]
pthread_sigmask(SIG_BLOCK, counted + [SIGRTMAX])
if sys.argv[2:]:
    os.setpgid(0, 0)
open("up", "w").close()
for _ in range(int(sys.argv[1])):
    assert sigtimedwait(counted, 60)
open("taken", "w").close()
sigwait([SIGRTMAX])
print(len(list(iter(lambda: sigtimedwait(counted, 0), None))), "more")
`)
	const toGroup, toCommand = "kill -RTMIN+1 -- -$!; ", "kill -RTMIN+1 $!; "
	// The runtime merges signals that come together. gorxe has seen one for the group when it has a new idle process.
	const noticed = "await eval '! kill -0 $idle'; "
	for name, c := range map[string]struct{ start, signals string }{
		"for the group":               {"setsid gorxe exec ./count 1", toGroup},
		"for the group and for it":    {"setsid gorxe exec ./count 2", toGroup + noticed + toCommand},
		"for a group that it left":    {"setsid gorxe exec ./count 1 apart", toGroup},
		"one that it starts ignoring": {"env --ignore-signal=RTMIN+1 gorxe exec ./count 1", toCommand},
	} {
		t.Run(name, func(t *testing.T) {
			h.run(t, "rm -f up taken; "+c.start+" & await test -e up; idle=$(pgrep -P $! -f ^idle); "+
				c.signals+"await eval 'test -e taken || ! kill -0 $!'; kill -RTMAX $!; wait $!", "0 more")
		})
	}
}

func TestExecHoldsNoInheritedDescriptor(t *testing.T) {
	// The program ends only once the reader has seen it close descriptor 9.
	newExecHost(t).run(t, `mkfifo fifo; { cat fifo; >closed; } &
		exec gorxe exec bash -c 'exec 9>&-; timeout 60 bash -c "await test -e closed"' 9>fifo`)
}
