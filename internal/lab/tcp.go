package lab

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// tcpListeners returns the ports on which a host's programs listen. In memory the hosts
// share the machine's table of sockets, so only their descriptors tell whose a socket is.
func (l *Lab) tcpListeners(host string) []uint16 {
	var supervisors []int
	for pid := range l.programs.on(host) {
		supervisors = append(supervisors, pid)
	}
	pids, ports := descendants(supervisors...), []uint16{}
	if len(pids) == 0 {
		return ports
	}
	listeners := listeningSockets(supervisors[0])
	for _, pid := range pids {
		dir := fmt.Sprintf("/proc/%d/fd/", pid)
		files, _ := os.ReadDir(dir) // it may have ended
		for _, f := range files {
			target, _ := os.Readlink(dir + f.Name())
			if port, ok := listeners[target]; ok {
				ports = append(ports, port)
			}
		}
	}
	return ports
}

// listeningSockets returns the port of each TCP listener in the network namespace of a
// process, by the name that its descriptors have.
func listeningSockets(pid int) map[string]uint16 {
	const local, state, inode, listen = 1, 3, 9, "0A"
	ports := map[string]uint16{}
	for _, table := range []string{"tcp", "tcp6"} {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pid, table)) // there may be no IPv6
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); len(fields) > inode && fields[state] == listen {
				_, hex, _ := strings.Cut(fields[local], ":")
				port, _ := strconv.ParseUint(hex, 16, 16)
				ports["socket:["+fields[inode]+"]"] = uint16(port)
			}
		}
	}
	return ports
}
