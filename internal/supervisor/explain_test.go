//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// alone reports whether the test has a process to itself, without root. If not, it
// runs the test in one, and the caller must return.
func alone(t *testing.T) bool {
	const variable = "GORXE_TEST_ALONE"
	if os.Getenv(variable) != "" {
		return true
	}
	requireSupervision(t)
	cmd := exec.Command("/proc/self/exe", "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), variable+"=1", netnstest.QuickExit())
	if os.Geteuid() == 0 {
		const nobody = 65534
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		cmd.Dir, cmd.Env = "/", append(cmd.Env, "TMPDIR=/tmp", "GOTMPDIR=", "GOCOVERDIR=")
	}
	output, err := cmd.CombinedOutput()
	log := "| " + strings.ReplaceAll(string(output), "\n", "\n| ")
	switch {
	case cmd.Process == nil:
		netnstest.Skip(t, "cannot run as another user: "+err.Error())
	case strings.Contains(log, "--- SKIP"):
		netnstest.Skip(t, log)
	case !strings.Contains(log, "--- PASS: "+t.Name()+" "):
		t.Errorf("%v:\n%s", err, log)
	}
	return false
}

// Root would see through it.
func TestNonDumpableProgramIsNamed(t *testing.T) {
	if !alone(t) {
		return
	}
	for _, c := range []struct {
		scenario string
		mode     Mode
		want     string
	}{
		{"hideBeforeOpen", Redirect, "cannot open a device"},
		{"hideAfterOpen", Redirect, "has lost its device"},
		{"hideAfterOpen", Namespace, "has lost its device"},
	} {
		if warnings := runScenario(t, c.scenario, c.mode); !strings.Contains(warnings, c.want) || !strings.Contains(warnings, "non-dumpable") {
			t.Errorf("%+v: %q", c, warnings)
		}
	}
	if warnings := runScenario(t, "hideWithoutRDMA", Redirect); warnings != "" {
		t.Errorf("a program without RDMA: %q", warnings)
	}
}

func hide() { unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) }

func hideBeforeOpen() error {
	unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_RDMA)
	hide()
	var st unix.Stat_t
	if fd, err := openCM(); err == nil && unix.Fstat(fd, &st) == nil && st.Rdev == cmRdev { // librdmacm's check
		return errors.New("the device was opened")
	}
	return nil
}

func hideAfterOpen() error {
	fd, err := openCM()
	if err != nil {
		return err
	}
	hide()
	if _, err := unix.Write(fd, listen); err == nil {
		return errors.New("the command was carried out")
	}
	return nil
}

// hideWithoutRDMA makes intercepted calls that have nothing to do with a device.
func hideWithoutRDMA() error {
	hide()
	var limit unix.Rlimit
	unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	reserved := int(chooseNumbers(limit.Max, false).Channels.First)
	fd, err := unix.Open(os.DevNull, deviceOpenFlags, 0)
	if err = errors.Join(err, unix.Dup3(fd, reserved, 0)); err == nil {
		_, err = unix.Write(reserved, listen)
	}
	return err
}

func TestLimitOnFileSizesIsNamed(t *testing.T) {
	if !alone(t) {
		return
	}
	netnstest.Must(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 1 << 24, Max: 1 << 24}))
	if warnings := runScenario(t, "openVerbs", Auto); !strings.Contains(warnings, "ulimit -f") {
		t.Errorf("warnings: %q", warnings)
	}
}

func failToOpenVerbs() error {
	if _, err := unix.Open(verbsNode(), deviceOpenFlags, 0); !errors.Is(err, unix.EFBIG) {
		return fmt.Errorf("open: %w", err)
	}
	return nil
}
