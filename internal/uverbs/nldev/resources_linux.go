package nldev

import (
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gorxe/gorxe/internal/uverbs"
	"github.com/gorxe/gorxe/internal/uverbs/abi"
	"github.com/gorxe/gorxe/rxe"
)

// kind has the numbers for a kind of resource: its command, the attribute that holds
// a table of them, whose entries have the next number, and the one that names one.
type kind struct {
	name                   string
	command, table, number uint16
}

var kinds = [...]kind{
	uverbs.PDResource:      {"pd", cmdPD, attrPDs, attrPD},
	uverbs.CQResource:      {"cq", cmdCQ, attrCQs, attrCQ},
	uverbs.QPResource:      {"qp", cmdQP, attrQPs, attrQPN},
	uverbs.IDResource:      {"cm_id", cmdID, attrIDs, attrID},
	uverbs.MRResource:      {"mr", cmdMR, attrMRs, attrMR},
	uverbs.ContextResource: {"ctx", cmdContext, attrContexts, attrContext},
	uverbs.SRQResource:     {"srq", cmdSRQ, attrSRQs, attrSRQ},
}

func summarize(d *Device) attributes {
	var counts [len(kinds)]uint64
	for _, res := range d.Live.Resources() {
		counts[res.Kind]++
	}
	var table attributes
	for i, k := range kinds {
		table = table.bytes(attrSummaryEntry, attributes(nil).text(attrSummaryName, k.name).u64(attrSummaryCount, counts[i]))
	}
	return d.handle().bytes(attrSummary, table)
}

// describer returns the attributes of a resource. The QPs are those of an SRQ.
type describer func(res *uverbs.Resource, qps []uverbs.Resource) attributes

// resources describes the resource that r names, or in a dump all those of its kind.
func (c *Client) resources(r *request, of uverbs.ResourceKind, describe describer) (bodies []attributes, _ syscall.Errno) {
	d, k := c.device(r), kinds[of]
	number, named := r.number(k.number)
	if d == nil || !r.isDump() && !named {
		return nil, unix.EINVAL
	}
	all := d.Live.Resources()
	bySRQ := map[uint32][]uverbs.Resource{}
	for _, res := range all {
		if of == uverbs.SRQResource && res.SRQ != 0 {
			bySRQ[res.SRQ] = append(bySRQ[res.SRQ], res)
		}
	}
	all = slices.DeleteFunc(all, func(res uverbs.Resource) bool {
		return res.Kind != of || !r.isDump() && res.Number != number || r.has(attrPort) && !hasPort(&res) && of == uverbs.QPResource
	})
	if !r.isDump() {
		if len(all) == 0 {
			return nil, unix.ENOENT
		}
		return []attributes{append(d.handle(), describe(&all[0], bySRQ[number])...)}, 0
	}
	var table attributes
	flush := func() { bodies, table = append(bodies, d.handle().bytes(int(k.table), table)), nil }
	room := maxDatagram - unix.SizeofNlMsghdr - len(d.handle()) - unix.SizeofNlAttr
	for i := range all {
		entry := attributes(nil).bytes(int(k.table)+1, describe(&all[i], bySRQ[all[i].Number]))
		if len(table)+len(entry) > room {
			flush()
		}
		table = append(table, entry...)
	}
	if table != nil {
		flush()
	}
	return bodies, 0
}

// hasPort reports whether a QP has been given its port.
func hasPort(qp *uverbs.Resource) bool { return qp.State != uint8(rxe.StateReset) }

func (c *Client) describe(res *uverbs.Resource, qps []uverbs.Resource) attributes {
	a := attributes(nil).u32(int(kinds[res.Kind].number), res.Number)
	if res.Creator == 0 {
		a = a.text(attrKernelName, "gorxe")
	} else if a = a.u32(attrPID, res.Creator); res.PD != 0 {
		a = a.u32(attrPD, res.PD)
	} else if res.Context != 0 {
		a = a.u32(attrContext, res.Context)
	}
	switch res.Kind {
	case uverbs.PDResource:
		if a = a.u64(attrUsers, uint64(res.Users)); c.Admin() {
			a = a.u32(attrDMAKey, 0)
		}
	case uverbs.CQResource:
		a = a.u32(attrEntries, uint32(res.Size)).u64(attrUsers, uint64(res.Users)).u8(attrModeration, 0)
	case uverbs.MRResource:
		if a = a.u64(attrLength, res.Size); c.Admin() {
			a = a.u32(attrRKey, res.Key).u32(attrLKey, res.Key)
		}
	case uverbs.SRQResource:
		const basic = 0
		a = a.u8(attrType, basic).bytes(attrQPs, ranges(qps))
	case uverbs.QPResource:
		a = describeQP(a, res)
	case uverbs.IDResource:
		a = describeID(a, res)
	case uverbs.ContextResource:
	}
	return a
}

func describeQP(a attributes, qp *uverbs.Resource) attributes {
	const migrated = 0
	if hasPort(qp) {
		a = a.u32(attrPort, onlyPort)
	}
	if qp.Type == rxe.RC || qp.Type == rxe.UC {
		a = a.u32(attrRemoteQPN, qp.QPN).u32(attrRecvPSN, uint32(qp.RecvPSN)).u8(attrMigration, migrated)
	}
	return a.u32(attrSendPSN, uint32(qp.SendPSN)).u8(attrType, uint8(qp.Type)).u8(attrState, qp.State)
}

func describeID(a attributes, id *uverbs.Resource) attributes {
	if id.QPN != 0 {
		a = a.u32(attrQPN, id.QPN).u8(attrType, uint8(id.Type))
	}
	a = a.u32(attrPort, onlyPort).u32(attrPortSpace, id.PortSpace).u8(attrState, id.State)
	for i, addr := range []abi.SockAddr{id.Local, id.Remote} {
		if addr != (abi.SockAddr{}) {
			var storage [128]byte // struct sockaddr_storage
			copy(storage[:], addr[:])
			a = a.bytes([]int{attrSource, attrDest}[i], storage[:])
		}
	}
	return a
}

// ranges lists the numbers of QPs, which are in order, as runs. It leaves out those
// that would make an entry too long for a datagram.
func ranges(qps []uverbs.Resource) (table attributes) {
	for len(qps) > 0 && len(table) < maxDatagram-512 {
		n := 1
		for n < len(qps) && qps[n].Number == qps[0].Number+uint32(n) {
			n++
		}
		entry := attributes(nil).u32(attrQPN, qps[0].Number)
		if n > 1 {
			entry = attributes(nil).u32(attrRangeFirst, qps[0].Number).u32(attrRangeLast, qps[n-1].Number)
		}
		table, qps = table.bytes(attrQPs+1, entry), qps[n:]
	}
	return table
}
