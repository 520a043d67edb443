// Package memlock counts registered pages against RLIMIT_MEMLOCK, as Linux does.
package memlock

import (
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"sync"
)

// Unlimited is the limit of a process that has none.
const Unlimited = math.MaxUint64

// Limit returns how many bytes a thread's process may register.
func Limit(tid int) uint64 {
	const capIPCLock = 14
	capabilities, _ := strconv.ParseUint(firstWord(tid, "status", "CapEff:"), 16, 64)
	limit, err := strconv.ParseUint(firstWord(tid, "limits", "Max locked memory"), 10, 64)
	if err != nil || capabilities&(1<<capIPCLock) != 0 && inFirstUserNamespace(tid) {
		return Unlimited
	}
	return limit
}

// inFirstUserNamespace reports whether the thread's capabilities count for the whole system.
func inFirstUserNamespace(tid int) bool {
	users, err := os.ReadFile(procFile(tid, "uid_map"))
	return err != nil || strings.Join(strings.Fields(string(users)), " ") == "0 0 4294967295"
}

func procFile(tid int, name string) string { return fmt.Sprintf("/proc/%d/%s", tid, name) }

// firstWord returns the word that follows key in one of a thread's files, or "".
func firstWord(tid int, file, key string) string {
	text, _ := os.ReadFile(procFile(tid, file)) // where there is none, there is no limit
	_, rest, _ := strings.Cut(string(text), "\n"+key)
	word, _, _ := strings.Cut(strings.TrimSpace(rest), "\n")
	word, _, _ = strings.Cut(word, " ")
	return word
}

// Ledger is the pages that each owner has registered. A page counts once for each
// region that touches it. The zero value is ready, and safe for concurrent use.
type Ledger[Owner comparable] struct {
	mu    sync.Mutex
	pages map[Owner]uint64
}

// Pin counts the pages of a region until unpin is called, which must be once, or says why
// they pass the limit.
func (l *Ledger[Owner]) Pin(owner Owner, start, length, limit uint64) (unpin func(), err error) {
	size := uint64(os.Getpagesize())
	pages := (start%size + length + size - 1) / size
	l.mu.Lock()
	defer l.mu.Unlock()
	if held := l.pages[owner]; held+pages > limit/size {
		return nil, fmt.Errorf("%d KiB on top of the %d KiB that are registered would pass RLIMIT_MEMLOCK (ulimit -l), which is %d KiB",
			pages*size>>10, held*size>>10, limit>>10)
	}
	if l.pages == nil {
		l.pages = map[Owner]uint64{}
	}
	l.pages[owner] += pages
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.pages[owner] -= pages; l.pages[owner] == 0 {
			delete(l.pages, owner)
		}
	}, nil
}
