// Package scsi finds a disk and reads its start, over any SCSI transport. It has
// no command that changes the medium.
package scsi

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
)

var be = binary.BigEndian

// MaxLUN is the highest number that a single-level LUN can have.
const MaxLUN = 1<<14 - 1

// LUN is the address of a logical unit, as it is on the wire.
type LUN [8]byte

func lunOf(n uint32) LUN {
	if n > 255 {
		n |= 0x4000 // flat addressing
	}
	return LUN{byte(n >> 8), byte(n)}
}

func (l LUN) String() string {
	if be.Uint64(l[:])<<16 != 0 || l[0] >= 0x80 {
		return fmt.Sprintf("LUN %#x", l[:])
	}
	return fmt.Sprint("LUN ", be.Uint16(l[:])&MaxLUN)
}

// Command asks a logical unit for at most Length bytes.
type Command struct {
	LUN    LUN
	CDB    [16]byte
	Length int
}

// Reply is the outcome of a [Command].
type Reply struct {
	Status      byte
	Sense, Data []byte
}

// Transport carries a command out. An error means that the session is lost.
type Transport func(context.Context, Command) (Reply, error)

// Unit is a logical unit that can be read.
type Unit struct {
	transport Transport
	lun       LUN
	disk      ulp.Disk
}

// The operation codes.
const (
	opInquiry        = 0x12
	opReadCapacity10 = 0x25
	opRead10         = 0x28
	opServiceIn      = 0x9e
	opReportLUNs     = 0xa0
)

// Identify describes the attempt's unit, or else the target's first disk, in a step.
func Identify(ctx context.Context, a *ulp.Attempt, t Transport) (u *Unit, id ulp.Identity, err error) {
	u = &Unit{transport: t}
	err = a.Step(ctx, "identify", func(ctx context.Context) (string, error) {
		if id, err = u.find(ctx, a.Unit); err != nil {
			return "", err
		}
		if id.Serial, err = u.serial(ctx); err != nil {
			return "", err
		}
		if u.disk, err = u.capacity(ctx); err != nil {
			return "", err
		}
		u.disk.Name, id.Disk = u.lun.String(), &u.disk
		return u.disk.Name, u.disk.Check()
	})
	return u, id, err
}

// find sets u.lun.
func (u *Unit) find(ctx context.Context, want *uint32) (ulp.Identity, error) {
	data, err := u.run(ctx, "REPORT LUNS", [16]byte{opReportLUNs, 8: 0x10}, 0x1000)
	if err != nil {
		return ulp.Identity{}, err
	}
	all, err := parseLUNs(data)
	if err != nil {
		return ulp.Identity{}, err
	}
	candidates := all
	if want != nil {
		candidates = []LUN{lunOf(*want)}
		// A target may address a low number in either of two ways.
		if i := slices.IndexFunc(all, func(l LUN) bool { return l.String() == candidates[0].String() }); i >= 0 {
			candidates[0] = all[i]
		}
	}
	for _, u.lun = range candidates {
		data, err := u.run(ctx, "INQUIRY", [16]byte{opInquiry, 4: 36}, 36)
		if refused(err) && want != nil {
			break
		} else if err != nil {
			return ulp.Identity{}, err
		}
		if id, isDisk, err := parseInquiry(data); isDisk || err != nil {
			return id, err
		}
	}
	if want != nil {
		return ulp.Identity{}, fmt.Errorf("%v is not a disk of this target, which lists %v", u.lun, all)
	}
	return ulp.Identity{}, fmt.Errorf("the target shows this initiator no disk, only %v; check its LUN mapping", all)
}

// serial returns "" for a unit that will not tell.
func (u *Unit) serial(ctx context.Context) (string, error) {
	data, err := u.run(ctx, "INQUIRY", [16]byte{opInquiry, 1, 0x80, 4: 255}, 255)
	if refused(err) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	return parseSerial(data)
}

func (u *Unit) capacity(ctx context.Context) (ulp.Disk, error) {
	data, err := u.run(ctx, "READ CAPACITY", [16]byte{opServiceIn, 0x10, 13: 32}, 32)
	if err == nil {
		return parseCapacity(data, 8)
	}
	if refused(err) {
		if data, err = u.run(ctx, "READ CAPACITY", [16]byte{opReadCapacity10}, 8); err == nil {
			return parseCapacity(data, 4)
		}
	}
	return ulp.Disk{}, err
}

// Read is [ulp.Session.Read].
func (u *Unit) Read(ctx context.Context) ([]byte, error) {
	blocks := u.disk.FirstBlocks()
	data, err := u.run(ctx, "READ", [16]byte{opRead10, 8: byte(blocks)}, blocks*int(u.disk.BlockSize))
	if err != nil {
		return nil, err
	}
	return u.disk.Head(data)
}

// run repeats a command that draws a unit attention, as the first of a session does.
func (u *Unit) run(ctx context.Context, name string, cdb [16]byte, length int) ([]byte, error) {
	const tries = 8
	for try := 1; ; try++ {
		reply, err := u.transport(ctx, Command{u.lun, cdb, length})
		if err != nil || reply.Status == statusGood {
			return reply.Data, err
		}
		failure := parseStatus(reply)
		if failure.key != keyUnitAttention || try == tries {
			return nil, fmt.Errorf("SCSI %s on %v failed: %w", name, u.lun, failure)
		}
	}
}

// refused reports whether the unit does not know the command, or does not exist.
func refused(err error) bool {
	var failure *statusError
	return errors.As(err, &failure) && failure.key == keyIllegalRequest
}

// parseLUNs returns as much of the list as there was room for.
func parseLUNs(b []byte) (luns []LUN, err error) {
	if len(b) < 8 {
		return nil, ulp.Malformed("the list of LUNs has %d bytes", len(b))
	}
	for i := range min(int(be.Uint32(b)/8), len(b)/8-1) {
		luns = append(luns, LUN(b[8+8*i:]))
	}
	return luns, nil
}

func parseInquiry(b []byte) (id ulp.Identity, isDisk bool, err error) {
	if len(b) < 36 {
		return id, false, ulp.Malformed("the INQUIRY data has %d bytes, not 36", len(b))
	}
	// Direct access, CD or DVD, optical, simplified direct access and zoned, each
	// with the qualifier for "connected".
	isDisk = slices.Contains([]byte{0x00, 0x05, 0x07, 0x0e, 0x14}, b[0])
	return ulp.Identity{Vendor: ulp.Text(b[8:16]), Model: ulp.Text(b[16:32]), Revision: ulp.Text(b[32:36])}, isDisk, nil
}

func parseSerial(b []byte) (string, error) {
	if len(b) < 4 {
		return "", ulp.Malformed("the serial number page has %d bytes", len(b))
	}
	return ulp.Text(b[4:min(len(b), 4+int(be.Uint16(b[2:])))]), nil
}

// parseCapacity takes the last block's number, of 4 or 8 bytes, and the block size.
func parseCapacity(b []byte, width int) (ulp.Disk, error) {
	if len(b) < width+4 {
		return ulp.Disk{}, ulp.Malformed("the capacity has %d bytes", len(b))
	}
	last := uint64(be.Uint32(b))
	if width == 8 {
		last = min(be.Uint64(b), math.MaxUint64-1)
	}
	return ulp.Disk{Blocks: last + 1, BlockSize: be.Uint32(b[width:])}, nil
}
