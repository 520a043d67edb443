package rxe

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/gorxe/gorxe/internal/attach"
	"github.com/gorxe/gorxe/internal/ctlsock"
	"github.com/gorxe/gorxe/roce"
)

// Attach makes a device wherever the program runs. name is an interface, a daemon's
// device such as "rxe0", or empty for the one that GORXE_INTERFACE names or else the first.
//
//   - If GORXE_SOCKET is set, as it is under gorxe exec, the device is that daemon's.
//     Where gorxe exec itself shares a daemon's device, Attach goes to that daemon, whose
//     faults, captures and traces then cover the program.
//   - If the default daemon owns the interface, the device is the daemon's.
//   - Otherwise Attach is [Open].
//
// A daemon's device needs no privilege besides access to its socket. The program runs its
// own engine, and shares the interface, its addresses and the RDMA CM ports with the daemon's
// other programs. The device has the daemon's name, GUID, quirks and GID indexes, and ignores
// cfg.GUID, cfg.LowestQPN and cfg.Link. If the daemon ends, the device fails as it would if
// its interface were removed, and the program may attach again.
//
// If two programs of one user register the same page, their atomics on it exclude each other.
// While one is stopped in the middle of an atomic, the other's are dropped as atomic_busy.
func Attach(name string, cfg Config) (*Device, error) {
	cfg.Link.Logger = cmp.Or(cfg.Link.Logger, cfg.Logger)
	l, err := attach.Find(context.Background(), cmp.Or(name, os.Getenv(ctlsock.InterfaceEnv)), os.Getenv(ctlsock.Env), cfg.Link)
	if err != nil {
		return nil, err
	}
	return New(l, cfg)
}

// leaseQPN returns a number from the daemon, or 0 if the device has its numbers to itself.
func (d *Device) leaseQPN() (uint32, error) {
	if d.member == nil {
		return 0, nil
	}
	qpn, err := d.member.TakeQPN()
	switch {
	case errors.Is(err, attach.ErrLimit):
		return 0, errorOf(ErrLimit, err)
	case err != nil:
		return 0, d.linkError(fmt.Errorf("getting a QP number: %w", err))
	}
	return qpn, nil
}

func (d *Device) returnQPN(qpn uint32) {
	if d.member != nil && qpn != roce.GSIQPN {
		d.member.ReturnQPN(qpn)
	}
}

// reportToDaemon lets the daemon show the device's QPs, counters and events.
func (d *Device) reportToDaemon() {
	if d.member == nil {
		return
	}
	d.member.ServeDevice(attach.Device{
		Identity: attach.Identity{Name: d.Name(), GUID: d.GUID(), Quirks: uint32(d.Quirks()), Strict: d.cfg.Strict, NICSegments: d.nicSegments},
		Tracer:   d.Tracer(), Sync: d.Sync, QPs: d.describeQPs, FailQPs: (*privateDevice)(d).FailQPs,
		Counters: func() json.RawMessage {
			text, _ := json.Marshal(d.Counters()) // it has only numbers and text
			return text
		},
	})
}

func (d *Device) describeQPs() (all []attach.QP) {
	for _, qp := range d.QPs() {
		info, err := qp.Query()
		if err != nil {
			continue
		}
		q := attach.QP{
			Device: d.Name(), QPN: qp.num, Type: qp.cfg.Type.String(), State: info.State.String(),
			SendPSN: uint32(info.SQPSN), RecvPSN: uint32(info.RQPSN),
			Sends: info.Sends, Recvs: info.Recvs, Retransmits: info.Retransmits,
		}
		if info.AH.Dest.IsValid() {
			q.Local, q.Remote, q.RemoteQPN, q.PathMTU = info.LocalGID, info.AH.Dest, info.DestQP, int(info.PathMTU)
		}
		if info.Err != nil {
			q.Error = info.Err.Error()
		}
		all = append(all, q)
	}
	return all
}

// pageOffset returns where in its page of memory a byte of the region lies, which is the
// same for every program that has registered that page.
func (r *region) pageOffset(offset uint64) int {
	const pageSize = 4096
	return int(r.programAddr(offset) % pageSize)
}
