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
package cm
