package rxetest

import "time"

// Patience sets the real time that one case may take.
func Patience(d time.Duration) Option {
	return exploreOption("Patience", func(s *settings) error {
		s.patience = d
		return nil
	})
}
