package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestReportFiles(t *testing.T) {
	capture, err := os.ReadFile("../../roce/testdata/cm-rej-consumer.pcap")
	if err != nil {
		t.Fatal(err)
	}
	const absent = "no such file"
	for _, tt := range []struct {
		args   string
		status int
		output string
		files  map[string]string
	}{
		{"decode --report old.html a.pcap", 0, "rejected by 192.0.2.2", map[string]string{"old.html": ">gorxe decode --report old.html a.pcap</pre>"}},
		{"decode --report new.html a.pcap", 0, "", map[string]string{"new.html": "private data &#34;no thanks&#34;"}},
		{"decode --report new.html cut.pcap", 1, "cut short", map[string]string{"new.html": "The end is missing"}},
		{"decode --report old.html old.html", 1, "not a pcap", map[string]string{"old.html": absent}},
		{"decode --report a.pcap cut.pcap", 2, "would overwrite a.pcap", map[string]string{"a.pcap": "no thanks"}},
		{"decode --report --summary a.pcap", 2, "needs the name of a file", nil},
		{"decode --report no/new.html a.pcap", 1, "--report: open", nil},
		{"repro srq-leak --lab memory --report new.html --junit new.xml", 0, "", map[string]string{
			"new.html": "<b>srq-buffers-lost</b>", "new.xml": `<testcase name="srq-leak (reported)"`,
		}},
		{"repro srq-leak --lab memory --report new.html --junit ./new.html", 2, "the same file", map[string]string{"new.html": absent}},
		{"repro list --report new.html", 2, "need a run", map[string]string{"new.html": absent}},
	} {
		t.Run(tt.args, func(t *testing.T) {
			dir := t.TempDir()
			t.Chdir(dir)
			for name, data := range map[string][]byte{"a.pcap": capture, "cut.pcap": capture[:len(capture)-1], "old.html": []byte("<p>passed")} {
				if err := os.WriteFile(filepath.Join(dir, name), data, 0o600); err != nil {
					t.Fatal(err)
				}
			}
			var output strings.Builder
			if status := run(t.Context(), strings.Fields(tt.args), nil, &output, &output); status != tt.status || !strings.Contains(output.String(), tt.output) {
				t.Errorf("status %d: %s", status, &output)
			}
			for name, want := range tt.files {
				if got, err := os.ReadFile(name); os.IsNotExist(err) != (want == absent) || err == nil && !strings.Contains(string(got), want) {
					t.Errorf("%s should have %q: %v", name, want, err)
				}
			}
		})
	}
}
