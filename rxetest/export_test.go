package rxetest

import "time"

// Patience sets the real time that one case may take without sending a packet.
func Patience(d time.Duration) Option {
	return exploreOption("Patience", func(s *settings) error {
		s.patience = d
		return nil
	})
}

// StormSize sets the number of packets at which a case has hung.
func StormSize(n int) Option {
	return exploreOption("StormSize", func(s *settings) error {
		s.stormSize = n
		return nil
	})
}
