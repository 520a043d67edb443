package cm

import "maps"

// Linger calls finish and then closes c, both in a goroutine that [Manager.Close] waits for.
// finish must return in bounded time, and at once when c has ended.
func (p *privateManager) Linger(c *Conn, finish func()) {
	m, closed := (*Manager)(p), make(chan struct{})
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.lingering == nil {
		m.lingering = map[*Conn]chan struct{}{}
	}
	m.lingering[c] = closed
	go func() {
		defer close(closed)
		finish()
		_ = c.Close() // nobody is left to tell
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.lingering, c)
	}()
}

// StopLingering closes those connections without waiting for their peers.
func (p *privateManager) StopLingering() {
	for c := range (*Manager)(p).lingeringNow() {
		_ = c.Close() // as in Linger
	}
}

func (m *Manager) lingeringNow() map[*Conn]chan struct{} {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.lingering)
}

func (m *Manager) awaitLingering() {
	for _, closed := range m.lingeringNow() {
		<-closed
	}
}
