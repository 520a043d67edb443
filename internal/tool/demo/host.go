package demo

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/internal/host"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxe/trace"
)

// node is one of the two hosts.
type node struct {
	*host.Host
	dev    *host.Device
	port   *fabric.Port
	conn   *cm.Conn
	memory *rxe.MR // of conn
}

func (h *node) start(tracer *trace.Tracer) error {
	l, err := h.port.Open(link.Config{})
	if err == nil {
		h.Host, h.dev, err = host.Start(l, host.Config{Device: rxe.Config{Tracer: tracer}})
	}
	return err
}

// hangUp closes the host's connection, if it has one.
func (h *node) hangUp() error {
	if h.conn == nil {
		return nil
	}
	return h.conn.Close()
}

func (h *node) do(ctx context.Context, wr rxe.SendWR) error {
	if err := h.conn.QP().PostSend(wr); err != nil {
		return err
	}
	wc, err := h.completion(ctx)
	return errors.Join(err, wc.Err)
}

func (h *node) completion(ctx context.Context) (rxe.WC, error) {
	var wcs [1]rxe.WC
	_, err := h.conn.CQ().Wait(ctx, wcs[:])
	return wcs[0], err
}

// holds fails unless the host's memory starts with want.
func (h *node) holds(want []byte) error {
	got := make([]byte, len(want))
	if _, err := h.memory.ReadAt(got, 0); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return fmt.Errorf("the memory of %v does not hold the data that it should", h.port.Addr)
	}
	return nil
}
