//go:build linux

// Command gidparity runs beside a kernel rxe device and keeps a gidtable.Table
// for the same interface:
//
//	gidparity INTERFACE DEVICE
//
// It reads steps, one to a line: an ip command, "hold ADDRESS" or "release". After
// each it prints three lines: "ok" or why the step was refused, the kernel's table
// and its own.
package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/gidtable"
)

const (
	// patience is how long the kernel's work queues may lag.
	patience = 15 * time.Second
	// spare is how many slots beyond gorxe's last are read, as reading all is slow.
	spare = 8
)

type parity struct {
	device  string
	table   *gidtable.Table
	watcher *gidtable.Watcher
	release []func()
}

func main() {
	p := &parity{device: os.Args[2], table: gidtable.New()}
	var err error
	p.watcher, err = gidtable.Watch(gidtable.WatchConfig{Interface: os.Args[1]}, func(events []gidtable.Event) {
		for _, e := range events {
			p.table.Apply(e)
		}
	})
	if err != nil {
		log.Fatal(err)
	}
	for steps := bufio.NewScanner(os.Stdin); steps.Scan(); {
		outcome := "ok"
		if err := p.step(strings.Fields(steps.Text())); err != nil {
			outcome = strings.Join(strings.Fields(err.Error()), " ")
		}
		kernel, own := p.settle(strings.Contains(steps.Text(), "mtu"))
		fmt.Printf("%s\n%s\n%s\n", outcome, kernel, own)
	}
}

func (p *parity) step(words []string) error {
	switch words[0] {
	case "hold":
		return p.hold(netip.MustParseAddr(words[1]))
	case "release":
		for _, f := range p.release {
			f()
		}
		p.release = nil
		return nil
	}
	if out, err := exec.Command(words[0], words[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

// createdID receives the kernel's answer, so it must not move.
var createdID uint32

// hold holds an IPv4 address's entry in both tables: in the kernel's, by binding
// an RDMA CM ID to it.
func (p *parity) hold(addr netip.Addr) error {
	const createID, bindIP, portSpaceTCP = 0, 2, 0x106
	cm, err := os.OpenFile("/dev/infiniband/rdma_cm", os.O_RDWR, 0)
	if err != nil {
		log.Fatal(err)
	}
	call := func(command uint32, body []byte) error {
		header := binary.NativeEndian.AppendUint32(nil, command)
		header = binary.NativeEndian.AppendUint16(header, uint16(len(body)))
		_, err := cm.Write(append(binary.NativeEndian.AppendUint16(header, 4), body...))
		return err
	}
	create, bind := make([]byte, 24), make([]byte, 32)
	binary.NativeEndian.PutUint64(create[8:], uint64(uintptr(unsafe.Pointer(&createdID))))
	binary.NativeEndian.PutUint16(create[16:], portSpaceTCP)
	if err := call(createID, create); err != nil {
		log.Fatal(err)
	}
	binary.NativeEndian.PutUint16(bind, unix.AF_INET)
	copy(bind[4:], addr.AsSlice())
	binary.NativeEndian.PutUint32(bind[28:], createdID)
	if err := call(bindIP, bind); err != nil {
		cm.Close()
		return err
	}
	index, ok := p.table.Lookup(addr, 0)
	ref, err := p.table.Hold(index)
	if !ok || err != nil {
		log.Fatalf("the kernel binds to %v, which has no GID here", addr)
	}
	p.release = append(p.release, ref.Release, func() { cm.Close() })
	return nil
}

// settle returns both tables once they have been equal twice running, or time is up.
func (p *parity) settle(withMTU bool) (kernel, own string) {
	last := ""
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		// Asking for an interface makes the kernel act on its change of carrier now.
		links, _ := netlink.LinkList()
		for _, l := range links {
			_, _ = netlink.LinkByIndex(l.Attrs().Index)
		}
		if err := p.watcher.Sync(context.Background()); err != nil {
			log.Fatal(err)
		}
		var slots int
		own, slots = p.own()
		if kernel = p.kernel(slots + spare); kernel == own && own == last {
			break
		}
		last = own
		if soon := time.Now().Add(time.Second); unordered(kernel) == unordered(own) && soon.Before(deadline) {
			deadline = soon // only the order differs, which waiting seldom changes
		}
	}
	if withMTU {
		info, _ := exec.Command("ibv_devinfo", "-d", p.device).Output()
		kernel += " mtu " + regexp.MustCompile(`(?s).*active_mtu:\s*(\d+).*`).ReplaceAllString(string(info), "$1")
		own += fmt.Sprint(" mtu ", int(p.table.Port().MTU))
	}
	return kernel, own
}

var slotNumber = regexp.MustCompile(`\d+=`)

func unordered(table string) string {
	words := strings.Fields(slotNumber.ReplaceAllString(table, ""))
	slices.Sort(words)
	return strings.Join(words, " ")
}

func (p *parity) own() (s string, slots int) {
	port := p.table.Port()
	s = "1: DOWN"
	if port.Active {
		s = "4: ACTIVE"
	}
	s += fmt.Sprintf(", %d: %v,", port.Physical, port.Physical)
	valid := 0
	for _, e := range p.table.Entries() {
		if slots = e.Index + 1; e.State == gidtable.StateValid {
			s += fmt.Sprintf(" %d=%v@%s", e.Index, e.GID, e.Interface.Name)
			valid++
		}
	}
	if valid == 0 {
		return "removed", 0
	}
	return s, slots
}

func (p *parity) kernel(slots int) string {
	read := func(name ...any) string {
		b, _ := os.ReadFile("/sys/class/infiniband/" + p.device + "/ports/1/" + fmt.Sprint(name...))
		return strings.TrimSpace(string(b))
	}
	if read("state") == "" {
		return "removed"
	}
	s := read("state") + ", " + read("phys_state") + ","
	for i := range slots {
		if gid, err := netip.ParseAddr(read("gids/", i)); err == nil && !gid.IsUnspecified() {
			s += fmt.Sprintf(" %d=%v@%s", i, gid.Unmap(), read("gid_attrs/ndevs/", i))
		}
	}
	return s
}
