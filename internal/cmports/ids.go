package cmports

import "github.com/gorxe/gorxe/roce/mad"

// CommIDs returns the IDs that a message's sender and receiver chose, which for SIDR is the
// request's. One that the message does not have is 0.
func CommIDs(m mad.Message) (sender, receiver uint32) {
	switch m := m.(type) {
	case *mad.REQ:
		return m.LocalID, 0
	case *mad.MRA:
		return m.LocalID, m.RemoteID
	case *mad.REJ:
		return m.LocalID, m.RemoteID
	case *mad.REP:
		return m.LocalID, m.RemoteID
	case *mad.RTU:
		return m.LocalID, m.RemoteID
	case *mad.DREQ:
		return m.LocalID, m.RemoteID
	case *mad.DREP:
		return m.LocalID, m.RemoteID
	case *mad.LAP:
		return m.LocalID, m.RemoteID
	case *mad.APR:
		return m.LocalID, m.RemoteID
	case *mad.SIDRREQ:
		return m.RequestID, 0
	case *mad.SIDRREP:
		return 0, m.RequestID
	}
	return 0, 0
}
