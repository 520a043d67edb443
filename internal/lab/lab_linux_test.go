package lab_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/internal/explore"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/lab"
	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/internal/report"
	"github.com/gorxe/gorxe/internal/timeline"
	"github.com/gorxe/gorxe/rxe"
)

// The test binary is also the labs' command, where its first argument names the job.
func TestMain(m *testing.M) {
	if lab.Inside() == "" {
		os.Exit(m.Run())
	}
	if err := job(os.Args[1]); err != nil {
		fmt.Println(err)
		os.Exit(3)
	}
}

// attach returns a manager on an interface of a host.
func attach(host, iface string) (*rxe.Device, *cm.Manager, error) {
	h, err := lab.Inside().Host(context.Background(), host)
	if err != nil {
		return nil, nil, err
	}
	os.Setenv(ctlsock.Env, h.Socket)
	dev, err := rxe.Attach(iface, rxe.Config{})
	if err != nil {
		return nil, nil, err
	}
	m, err := cm.New(cm.Config{}, dev)
	return dev, m, err
}

func job(name string) error {
	if name == "nothing" {
		return nil
	}
	if name == "vanish" { // as a gorxe exec that is killed
		_, err := lab.Inside().Join(context.Background(), "server", []string{"/bin/program"})
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	_, server, err := attach("server", "eth1")
	if err != nil {
		return err
	}
	dev, client, err := attach("client", "")
	if err != nil {
		return err
	}
	listener, err := server.Listen(":7500", cm.ListenConfig{})
	if err != nil {
		return err
	}
	go listener.Accept(ctx)
	go func() {
		for range time.Tick(10 * time.Millisecond) {
			if h, _ := lab.Inside().Host(ctx, "server"); h.State == lab.Crashed {
				os.Exit(4)
			}
		}
	}()
	conn, err := client.Dial(ctx, os.Getenv("GORXE_ADDR_SERVER_ETH1")+":7500", cm.ConnConfig{})
	if err != nil {
		return err
	}
	if name == "burst" { // more events than may wait for the lab
		for range 5000 {
			pd, err := dev.AllocPD()
			if err != nil {
				return err
			}
			pd.Close()
		}
	}
	if name == "leak" || name == "burst" {
		if _, err := dev.AllocPD(); err != nil {
			return err
		}
	}
	return errors.Join(conn.Disconnect(ctx), conn.Close(), client.Close(), dev.Close())
}

func run(t *testing.T, cfg lab.Config, job string) (*lab.Result, report.Case, string) {
	t.Helper()
	netnstest.Must(t, cfg.Hosts.Set("server:2,client"))
	l, err := lab.Start(cfg)
	netnstest.Must(t, err)
	defer func() { netnstest.Must(t, l.Close()) }()
	var output strings.Builder
	args := []string{os.Args[0], job}
	r, err := l.Run(t.Context(), lab.Command{Args: args, Stdout: &output, Stderr: &output})
	netnstest.Must(t, err)
	return r, r.Case(cfg, args), output.String()
}

func inBoth(t *testing.T, body func(*testing.T, fabric.Kind)) {
	t.Run("memory", func(t *testing.T) { body(t, fabric.Memory) })
	t.Run("veth", func(t *testing.T) {
		if netnstest.Enter(t) {
			body(t, fabric.Veth)
		}
	})
}

func TestGoPrograms(t *testing.T) {
	inBoth(t, func(t *testing.T, kind fabric.Kind) {
		cfg := lab.Config{Kind: kind, Check: lab.Check{On: true}, Timeline: timeline.New(100), Pcap: io.Discard}
		r, c, output := run(t, cfg, "leak")
		if got := r.Tally; r.Status != 0 || got.Devices != 2 || got.Connections != 1 || got.Sent < 5 {
			t.Fatalf("%s %s\n%s", c.Summary, got.Counts(), output)
		}
		if text := r.Tally.Text(); !strings.Contains(text, "left-open") || !strings.Contains(text, "lab_linux_test.go") {
			t.Errorf("the findings are:\n%s", text)
		}
		seen := map[string]bool{}
		for _, row := range c.Record.Rows {
			if row.Event != nil && row.Event.Status == "ESTABLISHED" && row.From.Process != "" {
				seen[row.From.Host] = true
			}
		}
		if !seen["client"] {
			t.Errorf("the timeline has the event ESTABLISHED only on %v", seen)
		}
	})
}

func TestABurstOfEventsDoesNotEndTheCheck(t *testing.T) {
	r, c, output := run(t, lab.Config{Kind: fabric.Memory, Check: lab.Check{On: true}}, "burst")
	if text := r.Tally.Text(); c.Outcome != report.Passed || !strings.Contains(text, "left-open: client: PD") {
		t.Errorf("%s\n%s%s", c.Summary, text, output)
	}
}

func TestAProgramWhoseFindingsAreLostFails(t *testing.T) {
	_, c, output := run(t, lab.Config{Kind: fabric.Memory, Check: lab.Check{On: true}}, "vanish")
	if c.Outcome != report.Failed || !strings.HasPrefix(c.Summary, "program on server was not checked") {
		t.Errorf("%s: %s\n%s", c.Outcome, c.Summary, output)
	}
}

func TestNothingTestedFails(t *testing.T) {
	if r, c, _ := run(t, lab.Config{Kind: fabric.Memory, Check: lab.Check{On: true}}, "nothing"); r.Status != 0 || c.Outcome != report.Failed {
		t.Errorf("%s: %s", c.Outcome, c.Summary)
	}
}

// Several labs run at once, each with a fault at a packet.
func TestPlans(t *testing.T) {
	inBoth(t, func(t *testing.T, kind fabric.Kind) {
		t.Run("at once", func(t *testing.T) {
			for name, want := range map[string]int{"duplicate:client:req:1": 0, "crash:client:req:1": 4} {
				t.Run(name, func(t *testing.T) {
					t.Parallel()
					steps, err := explore.ParseCase(name)
					netnstest.Must(t, err)
					search := explore.Search{Run: func(plan *explore.Plan) (passed, stop bool) {
						r, c, output := run(t, lab.Config{Kind: kind, Plan: plan, Timeline: timeline.New(100)}, "connect")
						if r.Status.ExitStatus() != want {
							t.Errorf("%s\n%s", c.Summary, output)
						}
						return false, false
					}}
					if search.Only(steps); search.Unreached > 0 {
						t.Error("the fault never met its packet")
					}
				})
			}
		})
	})
}
