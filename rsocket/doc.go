// Package rsocket is a [net.Conn] and a [net.Listener] over RDMA, so that net/http,
// crypto/tls and the like run on it unchanged.
//
//	dev, err := rxe.Attach("eth0", rxe.Config{})
//	m, err := cm.New(cm.Config{}, dev)
//
//	l, err := rsocket.Listen(m, ":7471")
//	c, err := rsocket.Dial(ctx, m, "192.0.2.2:7471")
//
// It speaks the stream protocol of librdmacm's rsockets, so the other end may be a C
// program on an adapter. Ports are those of the RDMA connection manager, and addresses
// have the type [*net.TCPAddr].
//
// A connection behaves as one of TCP does, but no kernel finishes its work once the
// program has ended. So [Conn.Close] waits until the peer's device has all that was written.
//
// # Errors
//
// Every error but [io.EOF] is a [*net.OpError]. Use [errors.Is] to tell them apart:
//
//   - [io.EOF]: the peer called Close or CloseWrite, and all its data has been read.
//   - [net.ErrClosed]: this side closed the connection, the listener or the manager.
//   - [os.ErrDeadlineExceeded]: a deadline passed. The connection stays usable.
//   - [syscall.ECONNREFUSED]: nobody listens, or the listener refused.
//   - [syscall.EPIPE]: a Write after CloseWrite, or after the peer's Close.
//   - [syscall.ECONNRESET]: the peer went without closing, so data may be missing.
//   - [syscall.ETIMEDOUT]: the peer stopped answering data or keep-alives.
//   - [syscall.ECONNABORTED]: the QP or the device failed, for the cause that is wrapped.
//   - [syscall.EPROTO]: the peer broke the protocol.
//
// An open connection has no goroutine, and a listener one for itself and one for each
// handshake. Both work in a [testing/synctest] bubble.
package rsocket

// The way of the bytes:
//
//	write.go    copies them to a buffer, and WRITEs that to one which the peer has offered
//	post.go     numbers the requests, and signals enough of them to free slots and buffers
//	inbound.go  is called by the device, counts what has arrived and wakes the caller
//	read.go     copies them out, and offers the buffer again
//	close.go    ends the stream, and has the device finish that in the background
//	wait.go     blocks a caller until the device, a deadline or Close wakes it
