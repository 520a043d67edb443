//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strconv"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rsocket"
	"github.com/gorxe/gorxe/rxe"
)

// attachedArg makes this binary a Go program on the device of the daemon at GORXE_SOCKET:
//
//	attached echo ADDR               sends back what each stream brings
//	attached stream ADDR SIZE SEED   sends that many bytes, and checks what comes back
const attachedArg = "attached"

func attached(args []string) error {
	dev, err := rxe.Attach("", rxe.Config{})
	if err != nil {
		return err
	}
	defer dev.Close()
	m, err := cm.New(cm.Config{}, dev)
	if err != nil {
		return err
	}
	defer m.Close()
	if args[0] == "echo" {
		return echo(m, args[1])
	}
	size, sizeErr := strconv.ParseInt(args[2], 10, 64)
	seed, seedErr := strconv.ParseUint(args[3], 10, 64)
	if err := errors.Join(sizeErr, seedErr); err != nil {
		return err
	}
	return stream(m, args[1], size, seed)
}

func echo(m *cm.Manager, addr string) error {
	l, err := rsocket.Listen(m, addr)
	if err != nil {
		return err
	}
	for {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			_, _ = io.Copy(conn, conn) // clients get killed, and the others report what they miss
		}()
	}
}

func stream(m *cm.Manager, addr string, size int64, seed uint64) error {
	rng := rand.New(rand.NewPCG(seed, 0))
	ctx, cancel := context.WithTimeout(context.Background(), connectTimeout)
	defer cancel()
	conn, err := rsocket.Config{Buffer: 1 << (12 + rng.IntN(11))}.Dial(ctx, m, addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	sent := make(chan error, 1)
	go func() { sent <- send(conn, pattern(seed, size), rng) }()
	if err := compare(conn, pattern(seed, size)); err != nil {
		return err
	}
	return errors.Join(<-sent, conn.Close())
}

func pattern(seed uint64, size int64) io.Reader {
	var key [32]byte
	copy(key[:], strconv.FormatUint(seed, 16))
	return io.LimitReader(rand.NewChaCha8(key), size)
}

// send writes data in pieces of all sizes, and ends the stream.
func send(conn net.Conn, data io.Reader, rng *rand.Rand) error {
	for buf := make([]byte, 1<<18); ; {
		n, _ := data.Read(buf[:1+rng.IntN(len(buf)>>rng.IntN(18))]) // it fails only at its end
		if n == 0 {
			return conn.(*rsocket.Conn).CloseWrite()
		}
		if _, err := conn.Write(buf[:n]); err != nil {
			return err
		}
	}
}

// compare reads conn to its end, which must be that of data.
func compare(conn, data io.Reader) error {
	got, want := make([]byte, 64<<10), make([]byte, 64<<10)
	for offset := 0; ; {
		n, err := conn.Read(got)
		if errors.Is(err, io.EOF) {
			if more, _ := data.Read(want); more > 0 {
				return fmt.Errorf("verification failed: the stream ended early, after %d bytes", offset)
			}
			return nil
		} else if err != nil {
			return err
		}
		if due, _ := io.ReadFull(data, want[:n]); !bytes.Equal(got[:n], want[:due]) {
			return fmt.Errorf("verification failed in the %d bytes from %d", n, offset)
		}
		offset += n
	}
}
