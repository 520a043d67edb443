package daemon

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/gorxe/gorxe/internal/ctlsock"
)

// The [Call.Input] of a call follows the daemon's acceptance, as its length in four bytes and then itself.
const maxInput = 64 << 20

func writeInput(conn *net.UnixConn, input []byte) error {
	_ = conn.SetWriteDeadline(time.Now().Add(ctlsock.AnswerTimeout)) // If it fails, so does the write.
	_, err := (&net.Buffers{binary.BigEndian.AppendUint32(nil, uint32(len(input))), input}).WriteTo(conn)
	return err
}

func readInput(ctx context.Context, conn *net.UnixConn) ([]byte, error) {
	defer context.AfterFunc(ctx, func() { _ = conn.CloseRead() })()
	_ = conn.SetReadDeadline(time.Now().Add(requestTimeout)) // If it fails, so does the read.
	defer conn.SetReadDeadline(time.Time{})                  //nolint:errcheck // likewise
	var size uint32
	if err := binary.Read(conn, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	if size > maxInput {
		return nil, fmt.Errorf("it has %d bytes, and the limit is %d", size, maxInput)
	}
	input := make([]byte, size)
	_, err := io.ReadFull(conn, input)
	return input, err
}
