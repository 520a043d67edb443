package inject

// LinkMethods are what a fault link offers gorxe's own packages. Packet is link.Packet,
// whose package lies above this one.
type LinkMethods[Packet any] struct {
	// SendShowing is Send, but first passes to show the packets that it does not refuse,
	// in order and in any number of parts.
	SendShowing func(packets []Packet, show func([]Packet)) (int, error)
	// Serve lets the link take rules for calls and QPs, and returns those of the first kind.
	// A host calls it once, before it adds a rule.
	Serve func(Engines) Calls
}
