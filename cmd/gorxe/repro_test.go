package main

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/netns"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

func runRepro(ctx context.Context, args string) (status int, stdout, stderr string) {
	var out, errOut strings.Builder
	status = run(ctx, strings.Fields("repro "+args), nil, &out, &errOut)
	return status, out.String(), errOut.String()
}

func TestRepro(t *testing.T) {
	for _, tt := range []struct {
		args           string
		status         int
		stdout, stderr string
	}{
		{"list", 0, "\ntimewait-stale ", ""},
		{"list --json", 0, "\n{\"name\":\"ifdown\",", ""},
		{"Link-Down-Hang --lab MEMORY", 0, "B  Close gives up", ""},
		{"srq-leak --fixed --lab memory", 0, "Last WQE Reached\n", ""},
		{"ifdown --trace --lab memory", 0, "state=TIMEWAIT lap_state=LAP_UNINIT\n", ""},
		{"all --lab memory", 0, "fixed     memory  no symptom, as expected\n", "ladder"},
		{"", 2, "", "NAME is missing"},
		{"hang", 2, "", "choose from link-down-hang, ifdown"},
		{"ifdown --lab qemu", 2, "", "choose from veth, memory"},
		{"all --trace", 2, "", "one scenario"},
	} {
		synctest.Test(t, func(t *testing.T) {
			status, stdout, stderr := runRepro(t.Context(), tt.args)
			if status != tt.status || !strings.Contains(stdout, tt.stdout) || !strings.Contains(stderr, tt.stderr) {
				t.Errorf("repro %s: status %d\nstdout: %s\nstderr: %s", tt.args, status, stdout, stderr)
			}
		})
	}
}

func TestReproAllAsJSON(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		status, stdout, stderr := runRepro(t.Context(), "all --json --lab memory")
		var runs, symptoms []string
		for line := range strings.Lines(stdout) {
			var r struct {
				Name, Variant string
				SymptomSeen   *bool `json:"symptom_seen"`
				Events        []string
			}
			if err := json.Unmarshal([]byte(line), &r); err != nil || r.SymptomSeen == nil || len(r.Events) == 0 {
				t.Fatalf("%v in %s", err, line)
			}
			if runs = append(runs, r.Name+" "+r.Variant); *r.SymptomSeen {
				symptoms = append(symptoms, r.Variant)
			}
		}
		if status != 0 || stderr != "" || len(runs) != 14 || runs[1] != "link-down-hang fixed" ||
			!slices.Equal(symptoms, slices.Repeat([]string{"reported"}, 6)) {
			t.Errorf("status %d, runs %q, symptoms in %q\n%s", status, runs, symptoms, stderr)
		}
	})
}

func TestReproFailsIfARunDoes(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	status, stdout, stderr := runRepro(ctx, "all --lab memory")
	if status != 1 || !strings.Contains(stdout, "FAILED") || !strings.Contains(stderr, "runs did not behave as expected") {
		t.Errorf("status %d\nstdout: %s\nstderr: %s", status, stdout, stderr)
	}
}

func TestReproPrefersVeth(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	netnstest.Must(t, fabric.Veth.Check())
	if status, stdout, stderr := runRepro(t.Context(), "ifdown"); status != 0 || !strings.Contains(stdout, "veth lab") || stderr != "" {
		t.Errorf("status %d\nstdout: %s\nstderr: %s", status, stdout, stderr)
	}
}

func TestReproWithoutNamespaces(t *testing.T) {
	var stderr strings.Builder
	a := &app{stderr: &stderr}
	if _, err := a.vethOrMemory("repro", fabric.Veth, netns.ErrRefused); !errors.Is(err, netns.ErrRefused) || stderr.Len() > 0 {
		t.Errorf("asking for veth gave %v and %q", err, &stderr)
	}
	if got, err := a.vethOrMemory("repro", "", netns.ErrRefused); got != fabric.Memory || err != nil || !strings.Contains(stderr.String(), "using the memory lab") {
		t.Errorf("the default gave %q, %v and %q", got, err, &stderr)
	}
}
