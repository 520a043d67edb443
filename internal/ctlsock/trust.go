package ctlsock

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/gorxe/gorxe/internal/rundir"
)

// Peer is the process at the other end of a control socket, when it connected.
type Peer struct {
	// PID is 0 for a process that is not in this one's PID namespace.
	PID, UID int
	// Groups has its primary and supplementary groups.
	Groups []int
}

// IsOwner reports whether the process is root's, or this process's user's.
func (p Peer) IsOwner() bool { return p.UID == 0 || p.UID == os.Geteuid() }

// checkDaemon is every client's check of who answers on a socket, where "" is the
// default one. Any user can bind an abstract name, or a path in /tmp, and would then get
// the client's requests and the memory of its program, and make up the answers.
func checkDaemon(socket string, peer Peer) error {
	// To spell out the default is to accept whoever has it.
	if socket == Default || isTrusted(peer.UID) || isProtected(socket) {
		return nil
	}
	if socket == "" {
		return fmt.Errorf("the control socket is held by another user (pid %d, uid %d), who could pose as the daemon; "+
			"if you trust that user, say so with --socket %s", peer.PID, peer.UID, Default)
	}
	return fmt.Errorf("%s is held by another user (pid %d, uid %d), and anyone could have taken that name; "+
		"if it is your daemon, give it a --socket in a directory that only its user can write to, outside /tmp", socket, peer.PID, peer.UID)
}

// isTrusted reports whether uid is root, this user or the service's.
func isTrusted(uid int) bool {
	if (Peer{UID: uid}).IsOwner() {
		return true
	}
	info, err := os.Lstat(rundir.Dir)
	if err != nil || ownerOf(info) != uid {
		return false
	}
	uidMap, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || isMapped(string(uidMap), uid)
}

// isMapped reports whether a user namespace has uid. It shows all the users that
// it lacks as one and the same.
func isMapped(uidMap string, uid int) bool {
	for line := range strings.Lines(uidMap) {
		var first, outside, count int64
		if _, err := fmt.Sscan(line, &first, &outside, &count); err == nil && int64(uid) >= first && int64(uid) < first+count {
			return true
		}
	}
	return false
}

// isProtected reports whether socket is a path that not just any user could have made.
func isProtected(socket string) bool {
	if socket == "" || strings.HasPrefix(socket, "@") {
		return false
	}
	named, err := filepath.Abs(socket)
	if err != nil {
		return false
	}
	resolved, err := filepath.EvalSymlinks(socket)
	if err == nil {
		resolved, err = filepath.Abs(resolved)
	}
	return err == nil && hasNoPublicPart(named) && hasNoPublicPart(resolved)
}

// hasNoPublicPart accepts a directory that everyone may write to only if it is
// sticky, and the path goes on through an entry of a trusted user.
func hasNoPublicPart(path string) bool {
	const othersWrite = 0o002
	for ; path != filepath.Dir(path); path = filepath.Dir(path) {
		entry, err := os.Lstat(path)
		if err != nil {
			return false
		}
		dir, err := os.Stat(filepath.Dir(path))
		if err != nil || dir.Mode()&othersWrite != 0 && (dir.Mode()&fs.ModeSticky == 0 || !isTrusted(ownerOf(entry))) {
			return false
		}
	}
	return true
}
