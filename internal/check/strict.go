package check

import (
	"fmt"

	"github.com/gorxe/gorxe/internal/plural"
	"github.com/gorxe/gorxe/rxe/trace"
)

// These events come only from a strict device.

func (s *scope) bufferChanged(e *trace.Event) {
	s.report(BufferChangedInFlight, s.subject(e), e,
		fmt.Sprintf("sent other data than request %d was posted with: the program changed its %s before the completion", e.WRID, e.Detail))
}

func (s *scope) receiverNotReady(e *trace.Event) {
	s.report(ReceiverNotReady, s.subject(e), e, fmt.Sprintf("never delivered request %d, which %s", e.WRID, e.Detail))
}

func (s *scope) sendQueueStuck(e *trace.Event) {
	s.report(SendQueueStuck, s.subject(e), e,
		fmt.Sprintf("refused a post, and always will: its send queue is full of %s", plural.Count(e.Sends, "unsignalled request")))
}

func (s *scope) memlockExceeded(e *trace.Event) {
	s.report(MemlockExceeded, s.subject(e), e, fmt.Sprintf("refused a registration%s: %s", at(e.Site), e.Detail))
}
