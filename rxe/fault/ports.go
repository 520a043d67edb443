package fault

import (
	"net/netip"
	"slices"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
)

// maxPortNames bounds the memory that peers can make a link spend. Beyond it, the
// table starts again from the connections that the engines have.
const maxPortNames = 1 << 19

// portPair is the CM ports of a connection's two ends, or zero.
type portPair = [2]uint16

// portName is a QP number or a communication ID of one host. This host has the zero address.
type portName struct {
	host   netip.Addr
	isQP   bool
	number uint32
}

// portTable has the connections whose port a rule names. Only a request shows the
// ports, so it follows the names by which later packets refer to its connection.
type portTable struct {
	wanted []uint16
	names  map[portName]portPair
}

func (t *portTable) set(name portName, ports portPair) {
	if slices.Contains(t.wanted, ports[0]) || slices.Contains(t.wanted, ports[1]) {
		t.names[name] = ports
	} else {
		delete(t.names, name) // it may have belonged to an earlier connection
	}
}

// watchPortsLocked makes the table follow the rules.
func (l *Link) watchPortsLocked() {
	var wanted []uint16
	for _, r := range l.rules {
		if r.Port != 0 && r.Action != Fail && !slices.Contains(wanted, r.Port) {
			wanted = append(wanted, r.Port)
		}
	}
	switch {
	case wanted == nil:
		l.ports = nil
	case l.ports == nil:
		l.ports = &portTable{names: map[portName]portPair{}}
		fallthrough
	case !slices.Equal(wanted, l.ports.wanted):
		l.ports.wanted = wanted
		l.loadPortsLocked()
	}
}

// loadPortsLocked enters the connections that already exist.
func (l *Link) loadPortsLocked() {
	l.askEnginesLocked(func(e engines) {
		conns := e.Conns(e.ctx)
		l.mu.Lock()
		defer l.mu.Unlock()
		for _, c := range conns {
			if ports := (portPair{c.Local.Port(), c.Remote.Port()}); l.ports != nil {
				l.ports.set(portName{netip.Addr{}, true, c.QPN}, ports)
				l.ports.set(portName{l.hostLocked(plain(c.Remote.Addr())), true, c.RemoteQPN}, ports)
			}
		}
	})
}

func (l *Link) hostLocked(addr netip.Addr) netip.Addr {
	if l.isLocalLocked(addr) {
		return netip.Addr{}
	}
	return addr
}

// portsLocked returns the ports of the connection that a packet belongs to.
func (l *Link) portsLocked(h *roce.Header, p *roce.Packet, k kind) (ports portPair) {
	t, to := l.ports, l.hostLocked(h.Dst)
	if k < kindCM {
		return t.names[portName{to, true, p.DestQP}]
	}
	if len(t.names) >= maxPortNames {
		clear(t.names)
		l.loadPortsLocked()
	}
	from := l.hostLocked(h.Src)
	known := func(localID, remoteID uint32) portPair {
		if ports, ok := t.names[portName{to, false, remoteID}]; ok {
			return ports
		}
		return t.names[portName{from, false, localID}]
	}
	m, _ := mad.Parse(p.Payload)
	switch m := m.Message.(type) {
	case *mad.REQ:
		ports = requestPorts(m.ServiceID, m.PrivateData[:])
		t.set(portName{from, false, m.LocalID}, ports)
		t.set(portName{from, true, m.QPN}, ports)
	case *mad.REP:
		ports = known(m.LocalID, m.RemoteID)
		t.set(portName{from, false, m.LocalID}, ports)
		t.set(portName{from, true, m.QPN}, ports)
	case *mad.SIDRREQ:
		ports = requestPorts(m.ServiceID, m.PrivateData[:])
		t.set(portName{from, false, m.RequestID}, ports)
	case *mad.SIDRREP:
		ports = t.names[portName{to, false, m.RequestID}]
		t.set(portName{from, true, m.QPN}, ports)
	case *mad.DREQ: // the IDs of a connection that is older than the rule are not known yet
		ports = t.names[portName{to, true, m.RemoteQPN}]
		t.set(portName{from, false, m.LocalID}, ports)
	case *mad.RTU:
		ports = known(m.LocalID, m.RemoteID)
	case *mad.MRA:
		ports = known(m.LocalID, m.RemoteID)
	case *mad.REJ:
		ports = known(m.LocalID, m.RemoteID)
	case *mad.DREP:
		ports = known(m.LocalID, m.RemoteID)
	}
	return ports
}

func requestPorts(service mad.ServiceID, privateData []byte) portPair {
	_, port, ok := service.Split()
	if !ok {
		return portPair{}
	}
	header, _, _ := mad.ParseIPHeader(privateData)
	return portPair{header.Src.Port(), port}
}
