package escape

import "testing"

func TestLine(t *testing.T) {
	for in, want := range map[string]string{
		`it's "é" \ 1`:     `it's "é" \ 1`,
		"a\r\nb\t\x00\x7f": `a\r\nb\t\x00\x7f`,
		"\x1b[2J\u009b2J":  `\x1b[2J\u009b2J`,
		"\u202egnp\u200b":  `\u202egnp\u200b`,
		"\x9b2J":           "\ufffd2J",
	} {
		if got := Line(in); got != want {
			t.Errorf("Line(%q) = %q, want %q", in, got, want)
		}
	}
}
