package cm

import (
	"slices"

	"github.com/gorxe/gorxe/cm/internal/gsi"
	"github.com/gorxe/gorxe/internal/private"
	"github.com/gorxe/gorxe/rxe"
)

// Counters count what a manager has done since it was made.
type Counters struct {
	// Sent and Received count messages. Repeated counts those of Sent that were
	// sent again for lack of an answer.
	Sent     uint64 `json:"sent"`
	Received uint64 `json:"received"`
	Repeated uint64 `json:"repeated"`
	// Malformed counts datagrams for QP1 that were no CM message, or whose sender
	// could not be answered.
	Malformed uint64 `json:"malformed"`
	// Shed counts requests that were dropped because they came faster than the
	// manager could read them, and BacklogFull those dropped from or at a listener's
	// backlog. Their senders try again.
	Shed        uint64 `json:"shed"`
	BacklogFull uint64 `json:"backlog_full"`
	// Evicted counts handshakes that ended with [ErrEvicted].
	Evicted uint64 `json:"evicted"`
}

// Counters returns the counts so far, over all devices.
func (m *Manager) Counters() Counters {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.counters
	for _, d := range slices.Concat(m.devices, m.leaving) {
		c.add(d.agent.Counters())
	}
	return c
}

func (c *Counters) add(g gsi.Counters) {
	c.Sent += g.Sent
	c.Received += g.Received
	c.Repeated += g.Repeated
	c.Malformed += g.Malformed
	c.Shed += g.Shed
}

type (
	privateManager Manager
	managerMethods = private.Methods[*privateManager]
)

// Messages counts a device's messages by type, from REQ to APR.
func (m *privateManager) Messages(dev *rxe.Device) (sent, repeated, received, duplicates gsi.PerType) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := (*Manager)(m).find(dev); d != nil {
		return d.agent.Sent, d.agent.Repeated, d.agent.Received, d.engine.Duplicates
	}
	return sent, repeated, received, duplicates
}

// State names the state of an ID as the RDMA CM sees it, without that of its connection.
func (m *privateManager) State(id *ID) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return id.state.String()
}
