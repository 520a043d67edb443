// Package decode explains RoCEv2 traffic.
//
// [Explain], or [Merge] for several captures, is the whole of "gorxe decode". The stages are these:
//
//	Reader            a capture file  → Frames
//	stream            Frames          → what is in their tunnels; pause frames; which are copies
//	dissect.Dissect   a Frame         → Packets, each with an ICRC verdict and a description
//	conntrack.Tracker Packets         → a connection for each pair of QPs, with its first fault
//	timeline.Ladder   Packets, notes  → a sequence diagram, as text or Mermaid
//
// Every stage streams, and none uses more memory for a longer capture.
package decode
