package rxe

import (
	"net/netip"

	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// peerKey names a host. The same address on another VLAN may be another one.
type peerKey struct {
	addr  netip.Addr
	iface int
}

// peer is what the RC QPs to one address have in common.
type peer struct {
	transport.Peer
	key   peerKey
	users int // guarded by Device.mu
}

// joinPeerLocked has an RC QP share a window with the others that take its path.
func (qp *QP) joinPeerLocked() {
	d, key := qp.dev, peerKey{qp.proto.Path.Header.Dst, qp.proto.Path.Interface}
	d.mu.Lock()
	if qp.peer = d.peers[key]; qp.peer == nil {
		qp.peer = &peer{key: key}
		qp.peer.Ingress = &d.ingress
		d.peers[key] = qp.peer
	}
	qp.peer.users++
	d.mu.Unlock()
	qp.proto.SetPeer(&qp.peer.Peer)
}

func (qp *QP) leavePeerLocked() {
	d, p := qp.dev, qp.peer
	if p == nil {
		return
	}
	qp.proto.SetPeer(nil)
	qp.peer = nil
	d.mu.Lock()
	defer d.mu.Unlock()
	if p.users--; p.users == 0 {
		delete(d.peers, p.key)
	}
}

// Wake runs under the lock of the peer, not of the QP.
func (h *qpHost) Wake() { h.dev.schedule.soon((*QP)(h)) }
