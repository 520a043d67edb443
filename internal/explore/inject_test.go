package explore

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// sendLog notes the first byte of each packet, and when it was sent.
type sendLog struct {
	link.Link
	start time.Time
	sent  chan string
}

func (l sendLog) Send(packets []link.Packet) (int, error) {
	l.sent <- fmt.Sprint(packets[0].Data[0], " at ", time.Since(l.start))
	return 1, nil
}

func TestLag(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := ParseCase("delay:a:malformed:1,delay:a:malformed:4")
		p, log := NewPlan(c), sendLog{start: time.Now(), sent: make(chan string, 4)}
		p.Lag = 1500 * time.Millisecond
		in := &injector{Link: log, Sender: Sender{Name: "a", Before: func(Step, roce.MAC) {}}, plan: p}
		packet := []link.Packet{{Data: []byte{0}}}
		for range 4 {
			packet[0].Data[0]++
			in.Send(packet)
			time.Sleep(time.Second)
		}
		for _, want := range []string{"2 at 1s", "3 at 2s", "1 at 2.5s", "4 at 13s"} {
			if got := <-log.sent; got != want {
				t.Errorf("packet %s, want %s", got, want)
			}
		}
	})
}
