//go:build interop && linux

package interop

import (
	"context"
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// shellIn runs a bash script in dir, with env added, and returns its output.
func shellIn(t *testing.T, dir, script string, env ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute) // for a build with a cold cache
	defer cancel()
	cmd := exec.CommandContext(ctx, "bash", "-euo", "pipefail", "-c", script)
	// The sandbox is the tests' own, and a packaged demo must make one for itself.
	for _, v := range os.Environ() {
		if !strings.HasPrefix(v, "GORXE_") {
			cmd.Env = append(cmd.Env, v)
		}
	}
	cmd.Dir, cmd.Env = dir, append(cmd.Env, env...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

func TestPackageInstalls(t *testing.T) {
	for _, tool := range []string{"dpkg", "systemd-analyze", "useradd", "git", "lintian", "ibv_devinfo"} {
		netnstest.Tool(t, tool)
	}
	dir := t.TempDir()
	shellIn(t, "../..", `make dist DIST="$dir" ARCHES=`+runtime.GOARCH, "dir="+dir)

	// The maintainer scripts run outside the throw-away root, and are told of it.
	const dpkg = `dpkg --root="$PWD/root" --log=/dev/null --force-script-chrootless --force-depends `
	shellIn(t, dir, `sha256sum -c SHA256SUMS
		mkdir -p root/var/lib/dpkg root/etc
		touch root/var/lib/dpkg/status root/etc/{passwd,group,shadow,gshadow}
		`+dpkg+`-i gorxe_*.deb gorxe_*.deb
		grep '^gorxe:' root/etc/passwd
		grep '^gorxe:' root/etc/group
		test ! -e root/etc/systemd
		zgrep -q -e --metrics root/usr/share/man/man1/gorxe-daemon.1.gz
		bash -n root/usr/share/bash-completion/completions/gorxe
		test -f root/usr/share/doc/gorxe/examples/hello/hello.c -a -x root/usr/share/doc/gorxe/examples/failover/test.sh
		tar -xf gorxe_*.tar.gz
		cmp gorxe_*/gorxe root/usr/bin/gorxe`)

	// verify only warns of a key or value that it does not know.
	if out := shellIn(t, dir, `cp /lib/systemd/system/*.{target,slice} root/lib/systemd/system
		systemd-analyze verify --root=root --man=no --recursive-errors=no gorxe.service`); out != "" {
		t.Errorf("systemd-analyze verify:\n%s", out)
	}
	shellIn(t, dir, "systemd-analyze security --offline=yes --threshold=25 root/lib/systemd/system/gorxe.service")

	binary, err := elf.Open(filepath.Join(dir, "root/usr/bin/gorxe"))
	orFatal(t, err)
	defer binary.Close()
	if binary.Section(".interp") != nil {
		t.Error("the binary is not static")
	}
	if modules := shellIn(t, dir, "go version -m root/usr/bin/gorxe"); strings.Contains(modules, "md2man") {
		t.Errorf("the generator of manual pages is in the binary:\n%s", modules)
	}
	version := strings.TrimSpace(shellIn(t, dir, "dpkg-deb -f gorxe_*.deb Version"))
	if out := shellIn(t, dir, "root/usr/bin/gorxe version"); !strings.Contains(out, strings.ReplaceAll(version, "~", "-")) {
		t.Errorf("package %s has %s", version, out)
	}
	shellIn(t, dir, "root/usr/bin/gorxe demo")
	// The second needs the binary's symbol table.
	shellIn(t, dir, `root/usr/bin/gorxe exec -- ibv_devinfo | grep PORT_ACTIVE
		ignored() { env --ignore-signal=USR1 "$@" grep SigIgn /proc/self/status; }
		test "$(ignored root/usr/bin/gorxe exec --)" = "$(ignored)"`)
	// The licence, which belongs in the copyright file, is the owner's to choose.
	if out := shellIn(t, dir, "lintian --allow-root --fail-on none --suppress-tags no-copyright-file gorxe_*.deb"); out != "" {
		t.Errorf("lintian:\n%s", out)
	}
	shellIn(t, dir, dpkg+"--purge gorxe; test ! -e root/usr/bin/gorxe -a ! -e root/etc/default/gorxe")
}

// go install sees the last commit. Its module cache is new, and is filled from
// the usual one, so that nothing of the test stays behind.
func TestPackageByGoInstall(t *testing.T) {
	netnstest.Tool(t, "git")
	checkout, err := filepath.Abs("../..")
	orFatal(t, err)
	shellIn(t, t.TempDir(), `git init -q --bare -b release origin
		git -C origin fetch -q --update-shallow "$checkout" HEAD:refs/heads/release
		export GOPROXY=file://$(go env GOMODCACHE)/cache/download GONOPROXY=github.com/gorxe GOSUMDB=off
		export GOMODCACHE=$PWD/modules GOBIN=$PWD/bin GOFLAGS="-modcacherw -trimpath" CGO_ENABLED=0
		export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=url.file://$PWD/origin.insteadOf GIT_CONFIG_VALUE_0=https://github.com/gorxe/gorxe
		export GIT_ALLOW_PROTOCOL=file
		go install github.com/gorxe/gorxe/cmd/gorxe@release
		bin/gorxe version
		bin/gorxe demo`, "checkout="+checkout)
}
