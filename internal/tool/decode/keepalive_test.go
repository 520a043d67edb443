package decode

import (
	"testing"
	"time"
)

// Kernel rxe answers a keep-alive with a PSN of its own if it has had only READs.
func TestTheAnswerToAKeepAliveAcknowledgesNothingUnsent(t *testing.T) {
	connect().request(1).ack(1).wait(15*time.Second).keepAlive(1).ack(0x7000).
		request(2).wait(time.Second).arp().want(t, "PSN 0x2 of 192.0.2.1 was never acknowledged")
}
