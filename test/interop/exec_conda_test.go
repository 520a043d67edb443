//go:build interop && linux

package interop

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
	"github.com/gorxe/gorxe/test/rig"
)

// condaJob is a script that runs conda-forge's programs. $CONDA is their prefix, and
// $MPI_JOB is exec_mpi.c, built with that Open MPI.
type condaJob struct {
	name, script, want string
	payload            int // the fewest bytes that the job can send, if it uses the device
}

func condaJobs() []condaJob {
	const (
		// UCX's strong fence reads with a key that only Mellanox devices have, and fails on the kernel's rxe too.
		ucx = "export UCX_TLS=rc_verbs,ud_verbs,self UCX_NET_DEVICES=rxe0:1 UCX_FENCE_MODE=weak; "
		// The ranks have process groups of their own, so only mpirun can end a job that hangs.
		mpirun = "mpirun --timeout 150 -np 3 --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca btl self "
		// Three ranks send 1 MiB three times.
		mpiPayload = 9 << 20
	)
	// twice runs a server, and the same command as its client.
	twice := func(command, client string) string { return fmt.Sprintf("pair '%s' '%[1]s %s'", command, client) }
	perftest := func(flags string) string {
		return ucx + twice("ucx_perftest", "192.0.2.1 -n 50 -w 5 -s 65536 "+flags)
	}
	// conda-forge has no fi_pingpong, so Debian's runs on its library.
	fabric := func(flags string) string {
		return `export LD_LIBRARY_PATH=$CONDA/lib; ldd "$(type -p fi_pingpong)" | grep "$CONDA/lib/libfabric"; ` +
			twice("fi_pingpong -p verbs -c -I 20 "+flags, "192.0.2.1")
	}
	return []condaJob{
		{"rc_pingpong", twice("ibv_rc_pingpong -g 1 -n 50 -c -e", "192.0.2.1"), "50 iters in", 2 * 50 * 4096},
		{"uc_pingpong", twice("ibv_uc_pingpong -g 1 -n 50 -c -e", "192.0.2.1"), "50 iters in", 2 * 50 * 4096},
		{"ud_pingpong", twice("ibv_ud_pingpong -g 1 -n 50 -c -e -s 1024", "192.0.2.1"), "50 iters in", 2 * 50 * 1024},
		{"srq_pingpong", twice("ibv_srq_pingpong -g 1 -n 50 -c -e", "192.0.2.1"), "50 iters in", 2 * 50 * 4096},
		{"rping", "pair 'rping -s -C 20 -S 60000' 'rping -c -C 20 -S 60000 -V -a 192.0.2.1'", "DISCONNECT", 2 * 20 * 60000},
		{"rstream", twice("rstream -T verify -T blocking -S 65536 -C 10 -I 2", "-s 192.0.2.1"), "custom", 2 * 20 * 65536},
		{"rcopy", `head -c 3000000 /dev/urandom >original; rcopy -p 7000 & await listening
			rcopy original 192.0.2.1:$PWD/copy -p 7000; kill $!; cmp original copy`, "3000000 bytes in", 3000000},

		{"ucx_perftest-tag", perftest("-t tag_bw"), "Final:", 50 * 65536},
		{"ucx_perftest-get", perftest("-t ucp_get"), "Final:", 50 * 65536},
		{"ucx_perftest-sleep", perftest("-t tag_lat -E sleep"), "Final:", 2 * 50 * 65536},
		// With -q, both ends abort on a wrong byte.
		{"io_demo", ucx + `io_demo -q -d 64K:256K & await listening
			io_demo -q -d 64K:256K -i 50 -o read,write -w 4 192.0.2.1; kill -INT $!; wait $!`, "Client exit with status 'OK'", 50 * 65536},

		{"fi_pingpong-msg", fabric("-e msg -S 65536"), "=20", 2 * 20 * 65536},
		{"fi_pingpong-rdm", safeRDM + fabric("-e rdm -S 65536"), "=20", 2 * 20 * 65536},
		{"fi_pingpong-dgram", fabric("-e dgram -S 1024"), "=20", 2 * 20 * 1024},

		// Open MPI takes UCX only for Mellanox devices unless it is told.
		{"mpi-ucx", ucx + mpirun +
			"--mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any $MPI_JOB one-sided", "checked", mpiPayload},
		// This libmpi links UCX, whose hook of sbrk would hide a trimmed heap from libfabric's registration cache.
		{"mpi-libfabric", safeRDM + "UCX_MEM_EVENTS=no FI_PROVIDER='verbs;ofi_rxm' " + mpirun + "--mca pml cm --mca mtl ofi $MPI_JOB", "checked", mpiPayload},
	}
}

// condaEnvironment returns the line of a script that sets $CONDA, $MPI_JOB and the PATH.
func condaEnvironment(t *testing.T) string {
	prefix, mpiJob := rig.CondaForge(t), filepath.Join(t.TempDir(), "exec_mpi")
	mpicc := exec.Command(prefix+"/bin/mpicc", "-O2", "-Wall", "-Werror", "-o", mpiJob, "testdata/exec_mpi.c")
	mpicc.Env = append(os.Environ(), "OMPI_CC="+netnstest.Tool(t, "gcc"))
	if output, err := mpicc.CombinedOutput(); err != nil {
		t.Fatalf("mpicc: %v\n%s", err, output)
	}
	// Open MPI names its temporary files by host, user and PID, so each job has a directory of its own.
	return fmt.Sprintf("export CONDA=%q PATH=%[1]q/bin:$PATH MPI_JOB=%q TMPDIR=$PWD\n", prefix, mpiJob)
}

// TestExecCondaForge runs each job under --check, in namespace mode and in redirect mode under a
// container's seccomp policy. All but ucx_perftest check their data.
func TestExecCondaForge(t *testing.T) {
	environment := condaEnvironment(t)
	for mode, confine := range map[string]string{"namespace": "", "redirect": "exec_confine container "} {
		for _, job := range condaJobs() {
			t.Run(mode+"/"+job.name, func(t *testing.T) {
				t.Parallel()
				h := newExecHost(t, "fi_pingpong")
				output := h.run(t, confine+underExec("--check --mode "+mode, environment+job.script+"\ngorxe stats --json >stats"), job.want)
				if received := bytesReceived(t, filepath.Join(h.dir, "stats")); received < job.payload {
					t.Errorf("the device received %d bytes, and the job sends at least %d:\n%s", received, job.payload, output)
				}
				rejectInvalidData(t, output)
			})
		}
	}
}

// bytesReceived reads the output of gorxe stats --json.
func bytesReceived(t *testing.T, path string) (total int) {
	text, err := os.ReadFile(path)
	netnstest.Must(t, err)
	var stats struct {
		Devices []struct {
			Bytes int `json:"bytes_received"`
		}
	}
	netnstest.Must(t, json.Unmarshal(text, &stats))
	for _, device := range stats.Devices {
		total += device.Bytes
	}
	return total
}
