//go:build interop && linux

package interop

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/gorxe/gorxe/test/rig"
)

const (
	probeNQN = "nqn.2026-01.org.example:test"
	probeIQN = "iqn.2026-01.org.example:test"
)

// kernelTargets serves a file of random bytes for each storage protocol, and RDS.
const kernelTargets = `
modprobe -a configfs nvmet-rdma target_core_file ib_isert ib_srpt rds_rdma
mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
for name in nvmeof iser srp; do head -c 1M /dev/urandom >/dev/shm/$name; done

cd /sys/kernel/config/nvmet
s=subsystems/` + probeNQN + `
mkdir $s $s/namespaces/7 ports/1 subsystems/nqn.2026-01.org.example:closed
echo 1 >$s/attr_allow_any_host
echo -n /dev/shm/nvmeof >$s/namespaces/7/device_path
echo 1 >$s/namespaces/7/buffered_io
echo 1 >$s/namespaces/7/enable
echo rdma >ports/1/addr_trtype
echo ipv4 >ports/1/addr_adrfam
echo 192.0.2.2 >ports/1/addr_traddr
echo 4420 >ports/1/addr_trsvcid
ln -s $PWD/subsystems/* ports/1/subsystems/

cd /sys/kernel/config/target
for name in iser srp; do
	mkdir -p core/fileio_0/$name
	echo fd_dev_name=/dev/shm/$name,fd_dev_size=1048576 >core/fileio_0/$name/control
	echo 1 >core/fileio_0/$name/enable
done
t=iscsi/` + probeIQN + `/tpgt_1
mkdir -p $t/lun/lun_0 $t/np/192.0.2.2:3260
ln -s $PWD/core/fileio_0/iser $t/lun/lun_0/disk
echo 1 >$t/np/192.0.2.2:3260/iser
echo 0 >$t/attrib/authentication
echo 1 >$t/attrib/generate_node_acls
echo 1 >$t/attrib/cache_dynamic_acls
echo 1 >$t/enable

gid=$(</sys/class/infiniband/rxe0/ports/1/gids/0)
t=srpt/0x${gid//:/}/0x${gid//:/}
acl=$t/acls/0x0000000000000000000000fffe000001
mkdir -p $t/lun/lun_0 $acl/lun_0
echo 5555 >srpt/discovery_auth/rdma_cm_port
ln -s $PWD/core/fileio_0/srp $t/lun/lun_0/disk
ln -s $PWD/$t/lun/lun_0 $acl/lun_0/lun
echo 1 >$t/enable
`

// kernelTarget is a target that is up in the guest.
type kernelTarget struct {
	protocol string
	// flags log in, and backing is the guest's file behind the disk.
	flags, backing string
	// says is in the description of the target.
	says string
	// refusals has flags that the target must refuse, and the words for it.
	refusals map[string]string
}

func TestProbe(t *testing.T) {
	r := rig.Boot(t, rig.Config{})
	r.Guest.Run(t, "%s", kernelTargets)
	testProbes(t, r, []kernelTarget{
		{"nvmeof", "--target " + probeNQN, "/dev/shm/nvmeof", "namespace 7, 256 blocks of 4096 bytes", map[string]string{
			"--target nqn.2026-01.org.example:wrong":  `NVMe-oF login rejected: no subsystem "nqn.2026-01.org.example:wrong"`,
			"--target nqn.2026-01.org.example:closed": "is not allowed on this subsystem",
			"--unit 1 --target " + probeNQN:           "no namespace 1, only [7]",
		}},
		{"iser", "--target " + probeIQN, "/dev/shm/iser", "LUN 0, 2048 blocks of 512 bytes", map[string]string{
			"--target iqn.2026-01.org.example:wrong": `iSCSI login rejected: no target "iqn.2026-01.org.example:wrong"`,
			"--unit 3 --target " + probeIQN:          "LUN 3 is not a disk of this target",
		}},
		{"srp", "--target 0000:00ff:fe00:0002", "/dev/shm/srp", "LIO-ORG FILEIO", map[string]string{
			"--target 0x1111111111111111":                            "SRP login rejected: the target's port ID is not",
			"--target 000000fffe000002 --initiator 2222222222222222": "SRP login rejected: no access list entry for this initiator",
		}},
		{"rds", "", "", "RDS 3.1", map[string]string{"--target any": "RDS knows hosts by their addresses alone"}},
	})

	t.Run("discovery", func(t *testing.T) {
		out := r.Host.Run(t, "%s probe nvmeof %v", rig.Gorxe(t), rig.GuestIPv4)
		if !regexp.MustCompile(probeNQN+` +nvme +rdma +192.0.2.2 +4420`).MatchString(out) || strings.Contains(out, ":closed") {
			t.Errorf("want the open subsystem alone:\n%s", out)
		}
		t.Log("\n" + out)
	})
	t.Run("RDS over IPv6", func(t *testing.T) { r.Host.Run(t, "%s probe rds %v", rig.Gorxe(t), rig.GuestIPv6) })
	t.Run("tgt", func(t *testing.T) { testTgt(t, r) })
}

func testProbes(t *testing.T, r *rig.Rig, targets []kernelTarget) {
	command := func(k kernelTarget, flags string) string {
		return fmt.Sprintf("exec %s probe %s %s %v", rig.Gorxe(t), k.protocol, flags, rig.GuestIPv4)
	}
	// reading adds -o, and returns the check of that file.
	reading := func(t *testing.T, k kernelTarget) (flags string, check func()) {
		if k.backing == "" {
			return k.flags, func() {}
		}
		file := filepath.Join(rig.Dir(t), "read")
		return k.flags + " -o " + file, func() {
			t.Helper()
			got, err := os.ReadFile(file)
			if want := r.Guest.Run(t, "head -c 4096 %s | sha256sum", k.backing); !strings.HasPrefix(want, fmt.Sprintf("%x ", sha256.Sum256(got))) {
				t.Errorf("the %d bytes read are not the start of %s: %v", len(got), k.backing, err)
			}
		}
	}

	for _, k := range targets {
		t.Run(k.protocol+" works", func(t *testing.T) {
			r.Guest.Run(t, "dmesg -C")
			flags, check := reading(t, k)
			out := r.Host.Run(t, "%s", command(k, "--timeout 1m "+flags))
			t.Log("\n" + out)
			if check(); !strings.Contains(out, k.says) {
				t.Errorf("the description lacks %q", k.says)
			}
			// A target frees its side after the probe has gone.
			r.Guest.Until(t, `! rdma resource show qp | grep 'type RC' | grep -v 'state INIT'`)
			// RDS calls back at once, and logs the refusal if the probe has yet to exit.
			log := r.Guest.Run(t, "dmesg -l emerg,alert,crit,err,warn | sed '/RDS.RDMA: conn .* rejected, dropping connection/d'")
			if log != "" {
				t.Errorf("the kernel warns:\n%s", log)
			}
		})
	}
	for _, k := range targets {
		t.Run(k.protocol+" refuses", func(t *testing.T) {
			fails := func(command, want string) string {
				t.Helper()
				p := r.Host.Start(t, "%s", command)
				if p.Wait(t) == 0 || !strings.Contains(p.Output(), want) {
					t.Errorf("%v: want a failure with %q", p, want)
				}
				return p.Stdout()
			}
			for flags, want := range k.refusals {
				// A wrong unit shows only after the login, and the target must confirm the logout.
				steps := fails(command(k, flags), want)
				if strings.Contains(flags, "--unit") && !regexp.MustCompile(`s  (logout|shut down) .*\n.*s  disconnect `).MatchString(steps) {
					t.Errorf("%s: no logout in\n%s", flags, steps)
				}
			}
			fails(command(k, k.flags)+":999", "nothing listens on RDMA port 999")
		})
	}

	// One daemon lets all the probes live through the same outage, and shows what they leave.
	t.Run("link down", func(t *testing.T) {
		startDaemon(t, r, "")
		var probes []*rig.Proc
		var checks []func()
		for _, k := range targets {
			flags, check := reading(t, k)
			probes, checks = append(probes, r.Host.Start(t, "%s", command(k, "--hold 10m "+flags))), append(checks, check)
		}
		awaitAll := func(pattern string) {
			t.Helper()
			for _, p := range probes {
				for step := regexp.MustCompile(pattern); !step.MatchString(p.ReadLine(t)); {
				}
			}
		}
		// This is long enough for the heartbeats of RTRS and the pings of iSCSI.
		awaitAll(`^ +([7-9]|\d\d+)\.\d+s  (read|ping) `)
		r.Host.Run(t, `%s qps --json | grep '"RC"'`, rig.Gorxe(t))
		r.Host.Run(t, "ip link set %s down", rig.Interface)
		awaitAll(`s  retry `)
		r.Host.Until(t, `qps=$(%s qps --json) && [[ $qps != *'"RC"'* ]]`, rig.Gorxe(t))
		r.Host.Run(t, "ip link set %s up", rig.Interface)
		orFatal(t, r.Net.Restore())
		awaitAll(`s  (read|ping) `)
		for i, p := range probes {
			p.Signal(syscall.SIGINT)
			out := p.Succeed(t)
			if checks[i](); !strings.Contains(out, "1 outage, 2 logins") {
				t.Errorf("%v: want one outage", p)
			}
			t.Log("\n" + out)
		}
	})
	if log := r.KernelLog(); regexp.MustCompile(`WARNING:|BUG:|Call Trace`).MatchString(log) {
		t.Errorf("the kernel has tripped:\n%s", log)
	}
}

// testTgt has the kernel's initiator use a disk that tgt serves through gorxe.
func testTgt(t *testing.T, r *rig.Rig) {
	const hostIQN = "iqn.2026-01.org.example:host"
	dir := rig.Dir(t)
	env := fmt.Sprintf("export PATH=%s/sbin:%[1]s/usr/sbin:$PATH LD_LIBRARY_PATH=%[1]s/usr/lib/x86_64-linux-gnu TGT_IPC_SOCKET=%s/socket",
		rig.StoragePeers(t, "iscsi"), t.TempDir())
	r.Host.Start(t, "%s; exec %s exec -i %s -- tgtd -f --iser pool_sz_mb=128", env, rig.Gorxe(t), rig.Interface)
	r.Host.Until(t, "%s; tgtadm --op show --mode system", env)
	r.Host.Run(t, `%s
		truncate -s 32M %s/disk
		adm="tgtadm --lld iser --tid 1"
		$adm --op new --mode target -T %s
		$adm --op new --mode logicalunit --lun 1 -b %[2]s/disk
		$adm --op bind --mode target -I ALL
		$adm --op bind --mode target -Q %[4]s`, env, dir, probeIQN, hostIQN)

	r.Guest.Run(t, `modprobe -a ib_iser sd_mod
		mkdir -p /etc/iscsi /run/lock/iscsi
		echo InitiatorName=%s >/etc/iscsi/initiatorname.iscsi
		touch /etc/iscsi/iscsid.conf`, hostIQN)
	r.Guest.Start(t, "%s; exec iscsid -f", env)
	r.Guest.Until(t, "grep ISCSIADM_ABSTRACT_NAMESPACE /proc/net/unix")
	r.Guest.Run(t, `%s
		node="iscsiadm -m node -T %s -p %v:3260 -I iser"
		$node -o new
		$node --login
		until [[ -b /dev/sda ]]; do sleep 0.1; done
		head -c 16M /dev/urandom >/dev/shm/written
		dd if=/dev/shm/written of=/dev/sda bs=1M oflag=direct conv=nocreat,fsync
		dd if=/dev/sda of=/dev/shm/read bs=1M count=16 iflag=direct
		cmp /dev/shm/written /dev/shm/read
		$node --logout
		cp /dev/shm/written %s`, env, probeIQN, rig.HostIPv4, dir)
	r.Host.Run(t, "cmp -n 16M %s/written %[1]s/disk", dir)
}
