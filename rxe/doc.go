// Package rxe is a software RDMA device: the InfiniBand verbs over RoCEv2.
//
// [Open] puts a device on a network interface, and [New] on any [link.Link],
// such as the in-memory one. The names are those of verbs in Go spelling, and
// the numeric values of operations, states, statuses and flags are those of
// libibverbs, so its manual pages apply. Package cm connects queue pairs by
// address and port; [QP.Connect] does it by hand.
//
// Every request that is accepted completes exactly once, in the order of its
// queue, unless it is an unsignalled send that succeeds, or its QP is reset or
// closed first. A failed completion carries its cause in [WC.Err].
//
// # Objects
//
// A [Device] and its objects ([PD], [MR], [MW], [CQ], [SRQ], [AH], [QP] and
// [EventQueue]) come from the functions that make them. Their zero values are not
// usable, and a method of one, or of a nil pointer, may panic. As an argument, such
// a value or an object of another device is refused with [ErrInvalid].
//
// All their methods may be called concurrently. Close may be called twice, returns
// in bounded time, and makes later calls fail with [ErrClosed], except those that
// only describe the object or the port.
//
// The other structs are plain values. A call copies those that it is given, and
// those that it returns are the caller's. A field that is zero in a Config takes
// its default.
//
// # Buffers
//
// The buffers that a request names belong to the device until it completes or, if
// it is unsignalled, until a later one does. The request itself, its SGL, its inline
// data and its [Binding] or [Registration] are copied when it is posted.
package rxe
