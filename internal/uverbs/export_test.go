package uverbs

// LimitRings lowers the number of rings that the server maps.
func (s *Server) LimitRings(n int64) { s.maxRings = n }
