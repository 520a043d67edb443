// Package decode explains RoCEv2 traffic.
//
// [Explain] is the whole of "gorxe decode". Its stages are these, and the exported
// ones also work alone, on frames from memory:
//
//	Reader     a capture file  → Frames
//	Dissect    a Frame         → Packets, each with an ICRC verdict and a description
//	tracker    Packets         → a connection for each pair of QPs, with its first fault
//	Ladder     Packets, notes  → a sequence diagram, as text or Mermaid
//
// Every stage streams, and none uses more memory for a longer capture.
package decode
