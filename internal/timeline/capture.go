package timeline

import "time"

// EndCapture says until when the capture ran whose packets have been added, so that
// a silence at its end shows.
func (t *Timeline) EndCapture(at time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.folder.tracker.Advance(at)
}
