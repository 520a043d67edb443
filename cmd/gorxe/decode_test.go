package main

import (
	"bytes"
	"os"
	"strings"
	"testing"
)

func TestDecode(t *testing.T) {
	const file = "../../roce/testdata/cm-rej-consumer.pcap"
	capture, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	tests := []struct {
		args           string
		stdin          []byte
		status         int
		stdout, stderr string
	}{
		{file, nil, 0, "\n\n2 frames, 2 RoCEv2 packets; ICRC: 2 ok\n", ""},
		{"--ladder " + file, nil, 0, "|<--------------|  (2) CM REJ", ""},
		{"--ladder=mermaid " + file, nil, 0, "sequenceDiagram\n", "2 frames"},
		{"--json -", capture, 0, `"opcode":100`, "2 frames"},
		{"--json --summary -", capture, 0, `"fault_frame":2`, "2 frames"},
		{"-", capture[:len(capture)-1], 1, "CM REQ", "standard input: after frame 1: the capture is cut short"},
		{"decode.go", nil, 1, "", "decode.go: not a pcap or pcapng capture"},
		{"missing.pcap", nil, 1, "", "open missing.pcap"},
		{"--ladder mermaid " + file, nil, 2, "", "--ladder=mermaid"},
		{file + " " + file, nil, 0, "2 packets seen again in another capture, and shown once; 0 lost", ""},
		{file + " decode.go", nil, 1, "", "decode.go: not a pcap or pcapng capture"},
		{file + " -", nil, 2, "", "standard input cannot be merged"},
		{strings.Repeat(file+" ", 17), nil, 1, "", "at most 16 captures"},
		{"--qp 44 --peer 192.0.2.2 " + file, nil, 0, "CM REJ", ""},
		{"--qp 1,0x2c --peer 192.0.2.0/24 " + file, nil, 0, "1 of 1 connection shown", ""},
		{"--peer 2001:db8::1 " + file, nil, 0, "no connection has that QP or peer", ""},
		{"--qp 0x1000000 " + file, nil, 2, "", "is no QP number"},
		{"--peer storage " + file, nil, 2, "", "is no IP address"},
		{"", nil, 2, "", "FILE is missing"},
		{"--json --ladder " + file, nil, 2, "", "cannot be combined"},
	}
	for _, tt := range tests {
		var stdout, stderr strings.Builder
		status := run(t.Context(), strings.Fields("decode "+tt.args), bytes.NewReader(tt.stdin), &stdout, &stderr)
		holds := func(got, want string) bool { return strings.Contains(got, want) && (got == "") == (want == "") }
		if status != tt.status || !holds(stdout.String(), tt.stdout) || !holds(stderr.String(), tt.stderr) {
			t.Errorf("decode %s: status %d\nstdout: %s\nstderr: %s", tt.args, status, &stdout, &stderr)
		}
	}
}
