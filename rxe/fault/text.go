package fault

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// key is one key=value word of a rule's text, bound to a rule.
type key struct {
	name string
	set  func(value string) error
	get  func() string // "" if the word is left out
}

// keys returns the words of r's text, in the order of printing.
func (r *Rule) keys() []key {
	return []key{
		{"call", r.setCall, func() string { return r.Call }},
		{"errno", r.setErrno, func() string { return errnoName(r.Errno) }},
		{"dir", r.setDirection, func() string { return map[link.Direction]string{link.Sent: "out", link.Received: "in"}[r.Direction] }},
		addrKey("peer", &r.Peer),
		numberKey("port", &r.Port, 1, math.MaxUint16),
		numberKey("qp", &r.QP, 1, maxQP),
		{"op", r.setOp, func() string { return r.Op }},
		{"psn", r.setPSN, func() string { return when(r.HasPSN, strconv.Itoa(r.PSN)) }},
		numberKey("round", &r.Round, 1, math.MaxInt),
		{"nth", r.setNth, func() string { return when(r.isNth(), strconv.FormatUint(uint64(r.Skip)+1, 10)) }},
		numberKey("skip", &r.Skip, 0, math.MaxInt-1).unless(r.isNth()),
		numberKey("count", &r.Count, 1, math.MaxInt).unless(r.isNth()),
		{"rate", r.setRate, r.rateText},
		numberKey("seed", &r.Seed, 0, math.MaxUint64),
		addrKey("addr", &r.Addr),
		numberKey("behind", &r.Behind, 1, math.MaxInt),
		timeKey("by", &r.Delay, 1),
		timeKey("after", &r.After, 0),
		timeKey("for", &r.For, 1),
	}
}

func (k key) unless(hidden bool) key {
	if hidden {
		k.get = func() string { return "" }
	}
	return k
}

func when(present bool, s string) string {
	if present {
		return s
	}
	return ""
}

func numberKey[T int | uint16 | uint32 | uint64](name string, field *T, low, high uint64) key {
	return key{name, func(value string) error {
		digits, base := value, 10
		if hex, ok := strings.CutPrefix(value, "0x"); ok {
			digits, base = hex, 16
		}
		n, err := strconv.ParseUint(digits, base, 64)
		switch {
		case (err != nil || n < low) && high >= math.MaxInt32:
			return fmt.Errorf("want a whole number from %d up", low)
		case err != nil || n < low || n > high:
			return fmt.Errorf("want a whole number from %d to %d", low, high)
		}
		*field = T(n)
		return nil
	}, func() string { return when(*field != 0, fmt.Sprint(*field)) }}
}

func timeKey(name string, field *time.Duration, low time.Duration) key {
	return key{name, func(value string) (err error) {
		if *field, err = time.ParseDuration(value); err != nil || *field < low {
			return errors.New("want a positive time with its unit, such as 250us, 10ms or 2s")
		}
		return nil
	}, func() string { return when(*field != 0, strings.Replace(field.String(), "µ", "u", 1)) }}
}

func addrKey(name string, field *netip.Addr) key {
	return key{name, func(value string) error {
		addr, err := netip.ParseAddr(value)
		if err != nil {
			return errors.New("want an IPv4 or IPv6 address without a prefix length")
		}
		*field = plain(addr)
		return nil
	}, func() string { return when(field.IsValid(), field.String()) }}
}

// plain returns an address in the form that packets have.
func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

func (r *Rule) setDirection(value string) error {
	switch value {
	case "out", "tx", "sent":
		r.Direction = link.Sent
	case "in", "rx", "received":
		r.Direction = link.Received
	case "both":
	default:
		return errors.New("choose out, in or both")
	}
	return nil
}

func (r *Rule) setOp(value string) error {
	r.Op = value
	_, err := parseOps(value)
	return err
}

func (r *Rule) setPSN(value string) error {
	r.HasPSN = true
	return numberKey("", &r.PSN, 0, uint64(roce.MaxPSN)).set(value)
}

func (r *Rule) isNth() bool { return r.Skip > 0 && r.Count == 1 }

func (r *Rule) setNth(value string) error {
	err := numberKey("", &r.Skip, 1, math.MaxInt).set(value)
	r.Skip, r.Count = r.Skip-1, 1
	return err
}

func (r *Rule) setRate(value string) (err error) {
	// Moving the exponent is exact, where dividing by 100 would round twice.
	if percent, ok := strings.CutSuffix(value, "%"); ok {
		value = percent + "e-2"
	}
	if r.Rate, err = strconv.ParseFloat(value, 64); err != nil || !(r.Rate > 0 && r.Rate <= 1) {
		return errors.New("want a chance above 0 and up to 100%, such as 1% or 0.01")
	}
	return nil
}

func (r *Rule) rateText() string {
	percent := strconv.FormatFloat(r.Rate*100, 'g', 12, 64)
	if back, err := strconv.ParseFloat(percent+"e-2", 64); err == nil && back == r.Rate {
		return when(r.Rate != 0, percent+"%")
	}
	return strconv.FormatFloat(r.Rate, 'g', -1, 64)
}

func actionNames() string {
	var names []string
	for _, a := range actions {
		names = append(names, a.name)
	}
	return strings.Join(names, ", ")
}

var spacedSign = regexp.MustCompile(`\s*([=,])\s*|\s+(%)`)

// Parse reads the text of a rule: an action and key=value words, in any letter
// case and with any spacing. The error wraps [ErrRule], and names the word at
// fault and the valid choices.
//
// The keys are call, errno, dir (out or in), peer, port, qp, op, psn, round, skip, count, rate, seed,
// after, for, by (for [Rule.Delay]), behind and addr. nth=N stands for skip=N-1 count=1.
func Parse(text string) (Rule, error) {
	words := strings.Fields(spacedSign.ReplaceAllString(strings.ToLower(text), "$1$2"))
	if len(words) == 0 {
		return Rule{}, fmt.Errorf("%w: it is empty; start with one of %s", ErrRule, actionNames())
	}
	var r Rule
	for _, a := range actions {
		if a.name == strings.ReplaceAll(words[0], "_", "-") {
			r.Action = a.Action
		}
	}
	if r.Action == 0 {
		return Rule{}, fmt.Errorf("%w: %q is no action; choose one of %s", ErrRule, words[0], actionNames())
	}
	seen := map[string]bool{}
	for _, word := range words[1:] {
		if err := r.setWord(word, seen); err != nil {
			return Rule{}, fmt.Errorf("%w: %q: %w", ErrRule, word, err)
		}
	}
	if err := r.Validate(); err != nil {
		return Rule{}, err
	}
	return r, nil
}

func (r *Rule) setWord(word string, seen map[string]bool) error {
	name, value, _ := strings.Cut(word, "=")
	keys := r.keys()
	i := slices.IndexFunc(keys, func(k key) bool { return k.name == name })
	switch {
	case i < 0:
		var names []string
		for _, k := range keys {
			names = append(names, k.name)
		}
		return fmt.Errorf("want key=value, with one of the keys %s", strings.Join(names, ", "))
	case value == "":
		return fmt.Errorf("want %s=VALUE", name)
	case seen[name]:
		return fmt.Errorf("%s is given twice", name)
	}
	if seen[name] = true; seen["nth"] && (seen["skip"] || seen["count"]) {
		return errors.New("give either nth, or skip and count")
	}
	return keys[i].set(value)
}

// String returns the rule's text, which [Parse] reads back.
func (r Rule) String() string {
	words := []string{r.Action.String()}
	for _, k := range r.keys() {
		if value := k.get(); value != "" {
			words = append(words, k.name+"="+value)
		}
	}
	return strings.Join(words, " ")
}

// MarshalText returns the text of a valid rule.
func (r Rule) MarshalText() ([]byte, error) { return []byte(r.String()), r.Validate() }

// UnmarshalText is [Parse].
func (r *Rule) UnmarshalText(text []byte) (err error) {
	*r, err = Parse(string(text))
	return err
}
