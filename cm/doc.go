// Package cm is the RDMA connection manager: it finds peers by IP address and
// port, and connects queue pairs. It talks to Linux's rdma_cm and librdmacm.
//
// There are two ways in. [Manager.Dial] and [Manager.Listen] give a [Conn], a
// connected QP that tears itself down safely. Under them, an [ID] has every call
// of librdmacm: each returns at once, and its outcome arrives later as an
// [Event] on the ID's [Queue].
//
// Everything here may be called concurrently. A manager runs one goroutine and
// one timer for each device, and none for a connection.
//
// Private data is copied in both directions. A call keeps no slice that it is
// given, so the caller may reuse it once the call returns; and a slice that comes
// in an event, in an error or from a PrivateData method is never touched again.
//
// # Timers
//
// A message is sent 16 times, at these intervals:
//
//	Message                           Interval  Gives up after
//	REQ; DREQ from the active side    4.608 s   73.7 s
//	REP; DREQ from the passive side   4.096 s   65.5 s
//	SIDR_REQ                          4.096 s   65.5 s
//	REQ or REP after an MRA           66.0 s    the tries that are left
//
// It then ends in [EventUnreachable], or a DREQ in [EventDisconnected], with status -110. One
// that cannot leave, as on an interface that is set down, fails at once. The passive side takes
// its interval and tries from the REQ; these are the values that Linux and gorxe send. An MRA
// goes out when a REQ or REP is repeated before the program has answered.
//
// Timewait lasts 512 ms, and a QP's ACK timeout is 537 ms. [ID.SetACKTimeout] moves both.
//
// # Stale connections
//
// A peer that still has a connection to a QP number rejects a request from that number as
// stale, with reason 10, and ends the old connection. After a crash that happens with
// [rxe.Config.LowestQPN], or by rare chance. [Manager.Dial] then asks again, while an ID gets
// [EventRejected] at once. If the crash came in the middle of a handshake, the peer holds the
// number for up to 66 s. Dial then returns the [*RejectError], and the next Dial has another
// number unless LowestQPN is set.
//
// # Bursts
//
// Dial and the closing of many connections are paced, so that they do not overrun a peer.
// Calls on IDs are not: past the peer's backlog, an [ID.Connect] waits for its retry.
package cm
