package cm

// Entries counts what the manager's tables and timers hold.
func (m *Manager) Entries() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	n := m.ids.Len() + len(m.ports.bound) + m.halfOpen.Len() + len(m.dials)
	for _, d := range m.devices {
		if n += d.engine.Len(); !d.timers.Next().IsZero() {
			n++
		}
	}
	return n
}
