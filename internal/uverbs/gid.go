package uverbs

import (
	"encoding/binary"
	"slices"
	"syscall"

	"github.com/gorxe/gorxe/gidtable"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
)

// gidEntries returns the slots in use, among those that sysfs shows.
func (c *verbsContext) gidEntries() (entries []abi.GIDEntry, slots int) {
	const roceV2 = 2
	slots = len(c.port.shown.Load().GIDs)
	for _, e := range c.dev.GIDs() {
		if e.State == gidtable.StateValid && e.Index < slots {
			entries = append(entries, abi.GIDEntry{
				GID: e.GID.As16(), Index: uint32(e.Index), Port: portNumber, Type: roceV2, Interface: uint32(e.Interface.Index),
			})
		}
	}
	return entries, slots
}

func (c *verbsContext) queryGID(_ command, r abi.QueryGIDRequest) (Reply, error) {
	entries, slots := c.gidEntries()
	if r.Flags != 0 || r.Port != portNumber || r.Index >= uint64(slots) {
		return Reply{}, failf(syscall.EINVAL, "port %d has %d GIDs and the query takes no flags: not port %d, index %d and flags %#x",
			portNumber, slots, r.Port, r.Index, r.Flags)
	}
	i := slices.IndexFunc(entries, func(e abi.GIDEntry) bool { return uint64(e.Index) == r.Index })
	if i < 0 { // no failure to explain, since programs go through all slots
		return Reply{Errno: syscall.ENODATA}, nil
	}
	return Reply{Data: abi.Encode(entries[i])}, nil
}

// queryGIDTable answers with the number of entries, and then each in the size that the library has for one.
func (c *verbsContext) queryGIDTable(cmd command, r abi.QueryGIDTableRequest) (Reply, error) {
	entries, _ := c.gidEntries()
	room := uint64(cmd.Out[1].Size)
	if r.Flags != 0 || r.EntrySize == 0 || room == 0 || room%r.EntrySize != 0 || room/r.EntrySize < uint64(len(entries)) {
		return Reply{}, failf(syscall.EINVAL, "the query takes no flags, and needs room for all %d GIDs", len(entries))
	}
	data := binary.LittleEndian.AppendUint64(nil, uint64(len(entries)))
	for _, e := range entries {
		sized := make([]byte, r.EntrySize)
		copy(sized, abi.Encode(e))
		data = append(data, sized...)
	}
	return Reply{Data: data}, nil
}
