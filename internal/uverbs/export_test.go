package uverbs

// LimitMappings lowers the number of mappings that rings may have.
func (s *Server) LimitMappings(n int64) { s.mappings.Store(n) }
