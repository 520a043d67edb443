package fault_test

import (
	"encoding/json"
	"errors"
	"math"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/link"
)

var texts = []struct {
	text, canonical string
	rule            fault.Rule
}{
	{text: "drop op=dreq count=1", rule: fault.Rule{Action: fault.Drop, Op: "dreq", Count: 1}},
	{text: "drop rate=1% seed=7", rule: fault.Rule{Action: fault.Drop, Rate: 0.01, Seed: 7}},
	{text: "link-down after=2s for=500ms", rule: fault.Rule{Action: fault.LinkDown, After: 2 * time.Second, For: 500 * time.Millisecond}},
	{text: "reorder dir=in behind=3 by=250us", rule: fault.Rule{Action: fault.Reorder, Direction: link.Received, Behind: 3, Delay: 250 * time.Microsecond}},
	{text: "corrupt psn=0 round=2", rule: fault.Rule{Action: fault.Corrupt, HasPSN: true, Round: 2}},
	{text: "addr-remove nth=3 addr=2001:db8::1", rule: fault.Rule{Action: fault.RemoveAddr, Skip: 2, Count: 1, Addr: netip.MustParseAddr("2001:db8::1")}},
	{"  ECN  Rate = 0.07\tOP=Write , ACK ", "ecn op=write,ack rate=7%", fault.Rule{Action: fault.MarkECN, Rate: 0.07, Op: "write,ack"}},
	{"Carrier_Loss qp=0x11 peer=::ffff:192.0.2.2 dir=both count=010 for=1s", "carrier-loss peer=192.0.2.2 qp=17 count=10 for=1s",
		fault.Rule{Action: fault.CarrierLoss, QP: 17, Peer: netip.MustParseAddr("192.0.2.2"), Count: 10, For: time.Second}},
}

func TestText(t *testing.T) {
	for _, c := range texts {
		if c.canonical == "" {
			c.canonical = c.text
		}
		r, err := fault.Parse(c.text)
		if err != nil || r != c.rule || r.String() != c.canonical {
			t.Errorf("Parse(%q) = %q, %v", c.text, r, err)
		}
		var back fault.Status
		b, err := json.Marshal(fault.Status{Rule: r})
		if err = errors.Join(err, json.Unmarshal(b, &back)); err != nil || back.Rule != r {
			t.Errorf("%s comes back as %v, %v", b, back.Rule, err)
		}
	}
}

// refusals maps a wrong rule to the word at fault and a valid choice.
var refusals = map[string][2]string{
	"":                        {"empty", "drop, delay"},
	"dorp":                    {`"dorp"`, "link-down"},
	"drop opp=req":            {`"opp=req"`, "peer, port, qp, op"},
	"drop dreq":               {`"dreq"`, "key=value"},
	"drop op=req,dreqq":       {`"dreqq"`, "dreq, drep"},
	"drop op=req,":            {`""`, "send_only"},
	"drop op=0x15":            {`"0x15"`, "number"},
	"drop op=":                {`"op="`, "op=VALUE"},
	"drop dir=up":             {`"dir=up"`, "out, in"},
	"drop rate=5":             {`"rate=5"`, "1%"},
	"drop rate=0%":            {`"rate=0%"`, "above 0"},
	"drop rate=nan":           {`"rate=nan"`, "1%"},
	"drop count=0":            {`"count=0"`, "from 1"},
	"drop qp=16777216":        {`"qp=16777216"`, "16777215"},
	"drop psn=-1":             {`"psn=-1"`, "from 0"},
	"drop peer=10.0.0.0/8":    {`"peer=10.0.0.0/8"`, "IPv4 or IPv6"},
	"drop count=1 count=2":    {`"count=2"`, "twice"},
	"drop nth=2 count=2":      {`"count=2"`, "either"},
	"drop after=5":            {`"after=5"`, "10ms"},
	"drop by=1s":              {"by", "after and for"},
	"drop behind=1":           {"behind", "reorder"},
	"drop addr=192.0.2.1":     {"addr", "peer"},
	"delay":                   {"delay", "by=10ms"},
	"device-remove for=1s":    {"for", "link-down"},
	"link-down count=2":       {"count", "for"},
	"link-down for=2000000h":  {"for", "10000h"},
	"link-down after=-1s":     {`"after=-1s"`, "positive"},
	"drop seed=1 drop seed=2": {`"drop"`, "key=value"},
}

func TestRefusalNamesTheWordAndTheChoices(t *testing.T) {
	for text, want := range refusals {
		_, err := fault.Parse(text)
		if !errors.Is(err, fault.ErrRule) || !strings.Contains(err.Error(), want[0]) || !strings.Contains(err.Error(), want[1]) {
			t.Errorf("Parse(%q) = %v, want %q", text, err, want)
		}
	}
}

func TestAddRefusesWrongGoRules(t *testing.T) {
	w := newWire(t)
	for _, r := range []fault.Rule{
		{}, {Action: 99}, {Action: fault.Drop, Direction: 3}, {Action: fault.Drop, Op: "x"}, {Action: fault.Drop, PSN: 1},
		{Action: fault.Drop, Rate: math.NaN()}, {Action: fault.Drop, Count: -1}, {Action: fault.RemoveAddr, Addr: addrB},
	} {
		if _, err := w.a.Add(r); !errors.Is(err, fault.ErrRule) {
			t.Errorf("Add(%v) = %v", r, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, c := range texts {
		f.Add(c.text)
	}
	for text := range refusals {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		r, err := fault.Parse(text)
		if err != nil {
			return
		}
		if back, err := fault.Parse(r.String()); err != nil || back != r {
			t.Errorf("%q prints as %q, which parses as %q, %v", text, r, back, err)
		}
	})
}
