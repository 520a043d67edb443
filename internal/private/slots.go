package private

// SendSlots follows the send queue of a strict device, where a request keeps its slot until
// it or a later one has a completion. The zero value is an empty queue.
type SendSlots struct {
	// Kept counts the slots of requests that are over.
	Kept       int
	pending    int
	unsignaled int // the requests since the last signalled one
}

// Post notes a new request.
func (s *SendSlots) Post(signaled bool) {
	s.pending++
	if s.unsignaled++; signaled {
		s.unsignaled = 0
	}
}

// Retire notes that the oldest request is over, with a completion or without.
func (s *SendSlots) Retire(completion bool) {
	s.pending--
	if s.Kept++; completion {
		s.Kept = 0
	}
}

// Full reports whether a queue of that depth has no free slot.
func (s *SendSlots) Full(depth int) bool { return s.pending+s.Kept >= depth }

// Stuck reports whether it is full of requests that will free none.
func (s *SendSlots) Stuck(depth int) bool { return depth > 0 && s.Full(depth) && s.unsignaled >= depth }
