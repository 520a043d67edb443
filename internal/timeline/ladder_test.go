package timeline

import (
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

var epoch = time.Unix(1700000000, 0)

func draw(l *Ladder) {
	l.Host("client")
	l.Host("a very long server name")
	l.Arrow(Arrow{Time: epoch, From: "client", To: "a very long server name", Text: "RC_SEND_ONLY qp=0x11 psn=0x1 bytes=5"})
	l.Note(epoch.Add(time.Second), "client", "link down\x1b[2J")
	l.Arrow(Arrow{Time: epoch.Add(2 * time.Second), From: "c", To: "client", Text: "a;b\n<i>#%%", Lost: true})
	l.Arrow(Arrow{From: "c", To: "c", Text: "looped"})
	l.Note(time.Time{}, "", "the end")
}

func TestLadder(t *testing.T) {
	var out strings.Builder
	draw(NewLadder(&out))
	const want = `             client          a very long server name
    0.000000 |-------------->|  RC_SEND_ONLY qp=0x11 psn=0x1 bytes=5
    1.000000 *               |  link down\x1b[2J
             client          a very long server name
                                             c
    2.000000 |x------------------------------|  a;b\n<i>#%%
             |               |               |< looped
             *               *               *  the end
`
	if diff := cmp.Diff(want, out.String()); diff != "" {
		t.Error(diff)
	}
}

func TestMermaid(t *testing.T) {
	var out strings.Builder
	draw(NewMermaid(&out))
	const want = `sequenceDiagram
    participant h0 as client
    participant h1 as a very long server name
    h0->>h1: RC_SEND_ONLY qp=0x11 psn=0x1 bytes=5
    Note over h0: link down#92;x1b#91;2J
    participant h2 as c
    h2-xh0: a#59;b#92;n#60;i#62;#35;#37;#37;
    h2->>h2: looped
    Note over h0,h2: the end
`
	if diff := cmp.Diff(want, out.String()); diff != "" {
		t.Error(diff)
	}
}

func TestLadderIsBounded(t *testing.T) {
	var out strings.Builder
	l := NewMermaid(&out)
	for i := range 100 {
		l.Note(epoch, strings.Repeat("h", i+1), "here")
	}
	if n := strings.Count(out.String(), "participant"); n != maxHosts || !strings.Contains(out.String(), "as others") {
		t.Errorf("%d lifelines", n)
	}
}
