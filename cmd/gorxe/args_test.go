package main

import (
	"errors"
	"strings"
	"testing"
)

func TestByteSize(t *testing.T) {
	for text, want := range map[string]byteSize{
		"0": 0, "4096": 4096, "4k": 4096, "4K": 4096, "4KiB": 4096, "4kib": 4096, "4KB": 4096, "4 k": 4096,
		"64B": 64, "1MiB": 1 << 20, "1g": 1 << 30,
	} {
		var got byteSize
		if err := got.Set(text); err != nil || got != want {
			t.Errorf("%q is %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "k", "-1", "1.5M", "4x", "4kk", "4ib", "0x10", "9999999999999g", "99999999999999999999"} {
		if err := new(byteSize).Set(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func FuzzByteSize(f *testing.F) {
	for _, seed := range []string{"4096", "4k", "1MiB", "8589934591g", "İk"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var size, again byteSize
		if size.Set(text) != nil {
			return
		}
		if err := again.Set(size.String()); err != nil || again != size || size < 0 {
			t.Errorf("%q is %d, which reads back as %d, %v", text, size, again, err)
		}
	})
}

func TestResolveHost(t *testing.T) {
	for arg, want := range map[string]string{
		"192.0.2.2": "192.0.2.2:7174", "192.0.2.2:9": "192.0.2.2:9", "::ffff:192.0.2.2": "192.0.2.2:7174",
		"2001:db8::2": "[2001:db8::2]:7174", "[2001:db8::2]": "[2001:db8::2]:7174", "[2001:db8::2]:9": "[2001:db8::2]:9",
		"fe80::2%eth0": "[fe80::2%eth0]:7174", "[fe80::2%eth0]:9": "[fe80::2%eth0]:9",
	} {
		if got, err := resolveHost(t.Context(), arg, 7174); err != nil || got.String() != want {
			t.Errorf("%q is %v, %v; want %s", arg, got, err, want)
		}
	}
	for _, arg := range []string{
		"", "[]", ":9", "192.0.2", "192.0.2.256", "192.0.2.2/24", "192.0.2.2:0", "192.0.2.2:65536", "a:b:c", "0.0.0.0", "::", "ff02::1",
	} {
		if got, err := resolveHost(t.Context(), arg, 7174); !errors.As(err, new(usageError)) {
			t.Errorf("%q is %v, %v; want a usage error", arg, got, err)
		}
	}
}

func FuzzSplitHost(f *testing.F) {
	for _, seed := range []string{"host:9", "[fe80::2%eth0]:9", "::1", "[", "[]"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, arg string) {
		if host, port, err := splitHost(arg, 1); err == nil && (host == "" || port == 0 || !strings.Contains(arg, host)) {
			t.Errorf("%q is host %q and port %d", arg, host, port)
		}
	})
}

func TestErrorsAreOneSafeLine(t *testing.T) {
	err := errors.Join(errors.New("first"), errors.New("\x1b[2Jsecond\n\nthird"))
	if got, want := oneLine(err), `first; \x1b[2Jsecond; third`; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
