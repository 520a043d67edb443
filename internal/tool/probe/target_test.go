package probe

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/gorxe/gorxe/cm"
	pt "github.com/gorxe/gorxe/internal/tool/probe/probetest"
	"github.com/gorxe/gorxe/internal/tool/probe/ulp"
	"github.com/gorxe/gorxe/rxe"
)

var be, le = binary.BigEndian, binary.LittleEndian

// disk is the start of every scripted target's.
var disk = bytes.Repeat([]byte("0123456789abcdefg"), 256)[:4096]

// script is a target, which replays what Linux sent where it can.
type script struct {
	port   uint16
	target string
	// accept is the private data of its acceptance or, with reject set, its refusal.
	accept []byte
	reject bool
	answer func(p *peer, m []byte, imm uint32)
	// tamper changes each message that it sends. It drops one by returning nil.
	tamper func([]byte) []byte
	// noData makes it leave out the disk's bytes, and report success.
	noData bool
	// restless makes it change its discovery log at every reading.
	restless bool
	// pongs counts the answers to its keep-alives.
	pongs chan struct{}
}

// peer is the target's end of a connection.
type peer struct {
	*script
	conn *cm.Conn
}

func (p *peer) post(wr rxe.SendWR, data []byte) {
	if mr, err := p.conn.RegisterMR(bytes.Clone(data), 0); err == nil {
		wr.SGL = []rxe.SGE{mr.SGE(0, len(data))}
		p.conn.QP().PostSend(wr)
	}
}

func (p *peer) sendAs(wr rxe.SendWR, m []byte) {
	if p.tamper != nil {
		m = p.tamper(bytes.Clone(m))
	}
	if m != nil {
		p.post(wr, m)
	}
}

func (p *peer) send(m []byte) { p.sendAs(rxe.SendWR{Op: rxe.OpSend}, m) }

func (p *peer) write(addr uint64, key uint32, data []byte) {
	if len(data) > 0 && (!p.noData || !bytes.Equal(data, disk)) {
		p.post(rxe.SendWR{Op: rxe.OpWrite, Remote: rxe.Remote{Addr: addr, RKey: key}}, data)
	}
}

func newScript(t *testing.T, protocol Protocol) *script {
	s := map[Protocol]func(*testing.T) *script{NVMeOF: nvmeScript, ISER: iserScript, SRP: srpScript, RTRS: rtrsScript, RDS: rdsScript}[protocol](t)
	s.pongs = make(chan struct{}, 1000)
	return s
}

// scsiUnit starts with a unit attention, and has a controller for LUN 0, as tgt has.
func scsiUnit(t *testing.T) func(lun, cdb []byte) (data, sense []byte) {
	inquiry, capacity, attention := pt.Captured(t, "srp", 8), pt.Captured(t, "srp", 39), true
	return func(lun, cdb []byte) (data, sense []byte) {
		switch op := cdb[0]; {
		case op == 0xa0:
			return []byte{3: 16, 17: 1, 23: 0}, nil
		case op == 0x12 && cdb[1] == 1:
			return nil, []byte{0x70, 2: 5, 12: 0x24, 17: 0}
		case op == 0x12 && lun[1] == 0:
			return []byte{0x0c, 35: 0}, nil
		case op == 0x12:
			return inquiry, nil
		case attention:
			attention = false
			return nil, []byte{0x70, 2: 6, 12: 0x29, 17: 0}
		case op == 0x9e:
			return capacity, nil
		case op != 0x28 || lun[1] != 1:
			t.Errorf("the probe sends % x to LUN % x", cdb, lun)
		}
		return disk, nil
	}
}

func srpScript(t *testing.T) *script {
	unit := scsiUnit(t)
	return &script{port: 5555, target: "000000fffe000002", accept: pt.Captured(t, "srp", 2), answer: func(p *peer, m []byte, _ uint32) {
		if m[0] == 0x41 {
			p.pongs <- struct{}{}
			return
		}
		data, sense := unit(m[20:28], m[32:48])
		p.write(be.Uint64(m[48:]), be.Uint32(m[56:]), data)
		rsp := append([]byte{0xc1, 7: 1, 31: byte(len(sense)), 35: 0}, sense...)
		if copy(rsp[8:], m[8:16]); sense != nil {
			rsp[18], rsp[19] = 2, 2
		}
		p.send([]byte{0x81, 15: 9})
		p.send(rsp)
	}}
}

// setWindow sets the ExpCmdSN and MaxCmdSN of an iSER message.
func setWindow(m []byte, first, last uint32) {
	be.PutUint32(m[56:], first)
	be.PutUint32(m[60:], last)
}

func iserScript(t *testing.T) *script {
	unit, login := scsiUnit(t), pt.Captured(t, "iser", 6)
	return &script{port: 3260, target: "iqn.2026-01.org.example:test", answer: func(p *peer, m []byte, _ uint32) {
		h := m[28:]
		rsp := []byte{0x10, 28: h[0]&0x3f | 0x20, 0x80, 75: 0}
		switch h[0] & 0x3f {
		case 0:
			p.pongs <- struct{}{}
			return
		case 3:
			rsp = bytes.Clone(login)
		case 1:
			p.send([]byte{0x10, 28: 0x20, 0x80, 51: 9, 75: 0})
			data, sense := unit(h[8:16], h[32:48])
			if p.write(be.Uint64(m[20:]), be.Uint32(m[16:]), data); sense != nil {
				rsp[31], rsp[35] = 2, byte(2+len(sense))
				rsp = append(append(rsp, 0, byte(len(sense))), sense...)
			}
		}
		copy(rsp[44:], h[16:20])
		next := be.Uint32(h[24:])
		if h[0] == 1 {
			next++
		}
		setWindow(rsp, next, next)
		p.send(rsp)
	}}
}

func nvmeScript(t *testing.T) *script {
	identify := [][]byte{{0: 100, 130: 9, 4095: 0}, pt.Captured(t, "nvme-rdma", 36, 37, 38, 39), {0: 1, 4095: 0}}
	log := make([]byte, 7*1024)
	for log[8] < 6 {
		log[8]++
		copy(log[int(log[8])*1024+256:], []byte{'a' + log[8]})
	}
	return &script{port: 4420, target: "nqn.2026-01.org.example:test", answer: func(p *peer, m []byte, _ uint32) {
		rsp, data := []byte{12: m[2], m[3], 15: 0}, []byte(nil)
		switch op := m[0]; {
		case op == 0x7f && m[4] == 4:
			rsp[0] = 0x09 // as CAP, ten entries; as CSTS, ready and shut down
		case op == 0x06:
			data = identify[m[40]]
		case op == 0x02 && le.Uint16(p.conn.PrivateData()[2:]) == 1:
			data = disk
		case op == 0x02:
			if p.restless {
				log[0]++
			}
			data = log[le.Uint32(m[48:]):][:4*(le.Uint16(m[42:])+1)]
		case op == 0x18:
			p.pongs <- struct{}{}
		case op != 0x7f && op != 0x09:
			t.Errorf("the probe sends opcode %#x", op)
		}
		p.write(le.Uint64(m[24:]), le.Uint32(m[35:]), data)
		p.send(rsp)
	}}
}

// emptyPath is a device of the RNBD server's that has no blocks.
const emptyPath = "/dev/loop0"

func rtrsScript(t *testing.T) *script {
	answers := map[byte][]byte{0: pt.Captured(t, "rtrs", 21), 2: pt.Captured(t, "rtrs", 29), 4: disk}
	var buffer *rxe.MR
	var control *peer
	return &script{port: 1234, target: "/dev/ram0", accept: pt.Captured(t, "rtrs", 2), answer: func(p *peer, _ []byte, imm uint32) {
		if imm>>28 == 9 {
			p.pongs <- struct{}{}
			return
		}
		if imm == 0 {
			buffer, _ = p.conn.RegisterMR(make([]byte, 8192), rxe.AccessLocalWrite|rxe.AccessRemoteWrite)
			control = p
			p.send(le.AppendUint64(le.AppendUint64([]byte{1, 0, 1, 7: 0}, buffer.Addr()), uint64(buffer.Key())))
			return
		}
		all := make([]byte, 8192)
		buffer.ReadAt(all, 0)
		request := all[imm:]
		m := all[imm-uint32(le.Uint16(request[2:])):]
		if m[0] == 2 && m[4] != 0 || m[0] == 4 && le.Uint32(m[16:]) != 0 {
			t.Errorf("the probe wants to write: % x", m[:32])
		}
		response := uint32(1 << 28)
		data := answers[m[0]]
		if m[0] == 2 {
			switch ulp.Text(m[6:]) {
			case "/dev/ram0":
			case emptyPath:
				data = bytes.Clone(data)
				clear(data[8:16])
			default:
				response, data = response|2<<19, nil
			}
		}
		p.write(le.Uint64(request[8:]), le.Uint32(request[16:]), data)
		control.post(rxe.SendWR{Op: rxe.OpWriteImm, Imm: 8 << 28}, nil)
		p.sendAs(rxe.SendWR{Op: rxe.OpSendImm, Imm: response}, le.AppendUint32([]byte{4, 0, 0, 0}, buffer.Key()))
	}}
}

func rdsScript(t *testing.T) *script {
	halfOfMap := pt.Captured(t, "rds", 4, 5, 6, 7, 8)
	return &script{port: 18634, accept: pt.Captured(t, "rds", 2), answer: func(p *peer, m []byte, _ uint32) {
		if be.Uint16(m[20:]) == 0 {
			p.pongs <- struct{}{}
			return
		}
		p.send(halfOfMap)
		p.send(halfOfMap)
		p.send([]byte{7: m[7], 22: m[20], m[21], 2, 47: 0})
	}}
}
