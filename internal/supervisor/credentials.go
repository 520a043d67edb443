//go:build linux && (amd64 || arm64)

package supervisor

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/gorxe/gorxe/internal/uverbs"
)

// Capable reports whether the thread has a capability in its own user namespace.
func (t thread) Capable(c uverbs.Capability) bool {
	effective, _ := strconv.ParseUint(t.field("status", "CapEff"), 16, 64)
	return effective&(1<<c) != 0
}

// credentials say who a thread is. Linux takes an event channel's commands only under the
// credentials that opened it, and a forked child has its own.
type credentials struct {
	process string
	rights  string // its users, groups and capabilities
}

func (t thread) credentials() (c credentials) {
	for line := range strings.Lines(t.read("status")) {
		switch key, value, _ := strings.Cut(line, ":"); key {
		case "Tgid":
			c.process = strings.TrimSpace(value)
		case "Uid", "Gid", "Groups", "CapPrm", "CapEff":
			c.rights += value
		}
	}
	return c
}

// admit returns why the channel that was opened under c is not the thread's to use, or nil.
func (c credentials) admit(t thread) error {
	switch now := t.credentials(); {
	case now.process != c.process:
		return fmt.Errorf("the event channel belongs to process %s: create one after the fork", c.process)
	case now.rights != c.rights:
		return fmt.Errorf("process %s has changed its user, groups or capabilities since it created the event channel: create one after the change", c.process)
	}
	return nil
}
