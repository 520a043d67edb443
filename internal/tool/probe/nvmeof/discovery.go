package nvmeof

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
)

const (
	logEntrySize  = 1024 // also of the header
	maxLogEntries = 4096
)

// discover reads the discovery log, and starts again if that changes meanwhile.
func (s *session) discover(ctx context.Context) ([]ulp.Subsystem, error) {
	const tries = 8
	before, err := s.logHeader(ctx)
	if err != nil {
		return nil, err
	}
	for range tries {
		list := []ulp.Subsystem{}
		for len(list) < before.entries {
			data, err := s.logPage(ctx, (1+len(list))*logEntrySize, min(pageSize, (before.entries-len(list))*logEntrySize))
			if err != nil {
				return nil, err
			}
			list = append(list, parseLogEntries(data)...)
		}
		after, err := s.logHeader(ctx)
		if err != nil {
			return nil, err
		}
		if after == before {
			return list, nil
		}
		before = after
	}
	return nil, fmt.Errorf("the discovery log changed during each of %d readings; try again once the target has settled", tries)
}

func (s *session) logPage(ctx context.Context, offset, length int) ([]byte, error) {
	lastWord := uint32(length/4 - 1)
	return s.admin.read(ctx, "Get Log Page", newCommand(opGetLogPage, 0, lastWord<<16|logDiscovery, 0, uint32(offset)), length)
}

func (s *session) logHeader(ctx context.Context) (logHeader, error) {
	data, err := s.logPage(ctx, 0, logEntrySize)
	if err != nil {
		return logHeader{}, err
	}
	return parseLogHeader(data)
}

type logHeader struct {
	generation uint64
	entries    int
}

func parseLogHeader(b []byte) (logHeader, error) {
	if len(b) < logEntrySize {
		return logHeader{}, ulp.Malformed("the discovery log's header has %d bytes", len(b))
	}
	if n := le.Uint64(b[8:]); n > maxLogEntries {
		return logHeader{}, ulp.Malformed("the discovery log claims %d entries, and the probe takes %d", n, maxLogEntries)
	}
	return logHeader{le.Uint64(b), int(le.Uint64(b[8:]))}, nil
}

func parseLogEntries(b []byte) (list []ulp.Subsystem) {
	name := func(names map[byte]string, code byte) string { return cmp.Or(names[code], fmt.Sprint(code)) }
	for ; len(b) >= logEntrySize; b = b[logEntrySize:] {
		list = append(list, ulp.Subsystem{
			Transport: name(map[byte]string{1: "rdma", 2: "fc", 3: "tcp", 254: "loop"}, b[0]),
			Type:      name(map[byte]string{1: "referral", 2: "nvme", 3: "discovery"}, b[2]),
			Service:   ulp.Text(b[32:64]), NQN: ulp.Text(b[256:512]), Address: ulp.Text(b[512:768]),
		})
	}
	return list
}
