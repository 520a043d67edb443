package lab

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

// processes returns the children of each process, and which have ended.
func processes() (children map[int][]int, dead map[int]bool) {
	entries, _ := os.ReadDir("/proc") // without it there are none to be found
	children, dead = map[int][]int{}, map[int]bool{}
	for _, e := range entries {
		pid, err := strconv.Atoi(e.Name())
		if err != nil {
			continue
		}
		stat, _ := os.ReadFile("/proc/" + e.Name() + "/stat")
		const state, parent, threads = 0, 1, 17 // after the name
		if fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(fields) > threads {
			ppid, _ := strconv.Atoi(fields[parent])
			children[ppid], dead[pid] = append(children[ppid], pid), fields[state] == "Z" && fields[threads] == "1"
		}
	}
	return children, dead
}

// descendants returns the living descendants of some processes, each after its parent.
func descendants(of ...int) (living []int) {
	children, dead := processes()
	for queue := append([]int(nil), of...); len(queue) > 0; queue = queue[1:] {
		for _, pid := range children[queue[0]] {
			if queue = append(queue, pid); !dead[pid] {
				living = append(living, pid)
			}
		}
		delete(children, queue[0])
	}
	return living
}

// commandLines returns those of the living descendants of a process, by their PIDs. It leaves
// out the processes of gorxe exec itself, and shells that only wait for their children.
func commandLines(of int, supervisors map[int]*member) map[int][]string {
	children, _ := processes()
	isSupervisor := func(pid int) bool { return supervisors[pid] != nil }
	read := func(pid int, name string) string {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name)) // it may have ended
		return string(text)
	}
	found := map[int][]string{}
	for queue := []int{of}; len(queue) > 0; queue = queue[1:] {
		pid, next := queue[0], children[queue[0]]
		delete(children, pid)
		if i := slices.IndexFunc(next, isSupervisor); i >= 0 && pid != of {
			queue = append(queue, next[i])
			continue
		}
		queue = append(queue, next...)
		line, place := read(pid, "cmdline"), read(pid, "wchan")
		waits := len(next) > 0 && (strings.HasPrefix(place, "do_wait") || strings.Contains(place, "sigsuspend"))
		if line != "" && !waits && pid != of && !isSupervisor(pid) {
			found[pid] = strings.Split(strings.TrimRight(line, "\x00"), "\x00")
		}
	}
	return found
}

// killDescendants returns once those of a subreaper have ended, or cannot be made to.
func killDescendants(of int) {
	const limit = 5 * time.Second
	for start, pause := time.Now(), time.Millisecond; time.Since(start) < limit; pause *= 2 {
		killed := false
		for _, pid := range descendants(of) {
			killed = kill(pid) || killed
		}
		if !killed {
			return
		}
		time.Sleep(min(pause, 100*time.Millisecond))
	}
}

func kill(pid int) bool {
	p, err := os.FindProcess(pid)
	if err != nil {
		return false
	}
	defer p.Release() //nolint:errcheck // it only closes a descriptor
	return p.Kill() == nil
}
