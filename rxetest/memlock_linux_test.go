package rxetest_test

import (
	"errors"
	"os"
	"runtime"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxetest"
)

// dropCapabilities takes them from every thread.
func dropCapabilities(t *testing.T) {
	header, none := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, new([2]unix.CapUserData)
	_, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(header)), uintptr(unsafe.Pointer(none)), 0)
	runtime.KeepAlive(header)
	if errno != 0 && os.Geteuid() == 0 {
		t.Skipf("cannot give up CAP_IPC_LOCK: %v", errno)
	}
}

func TestStrictDevicesEnforceMemlock(t *testing.T) {
	if !isChild() {
		if out, passed := child(t, "-test.run=^"+t.Name()+"$"); !passed {
			t.Error(out)
		}
		return
	}
	dropCapabilities(t)
	page := os.Getpagesize()
	ok(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: uint64(16 * page), Max: uint64(16 * page)}))
	pd := must(rxetest.NewNetwork(t, rxetest.StrictDevices()).AddHost("a").Device().AllocPD())
	defer pd.Close()
	buf := make([]byte, 10*page)
	mr := must(pd.RegisterMR(buf, 0))
	defer mr.Close()
	if _, err := pd.RegisterMR(buf, 0); !errors.Is(err, rxe.ErrLimit) {
		t.Fatalf("20 pages of 16 gave %v", err)
	}
	ok(t, mr.Reregister(rxe.MRChange{Buf: buf[:page]}))
	for range 2 {
		ok(t, must(pd.RegisterMR(buf, 0)).Close())
	}
}
