package demo

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/lab/cable"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/trace"
)

// host is one end of the cable.
type host struct {
	addr    netip.Addr
	faults  *fault.Link
	dev     *rxe.Device
	manager *cm.Manager
	conn    *cm.Conn
	memory  *rxe.MR // of conn
}

func newHost(end cable.End, tracer *trace.Tracer) (*host, error) {
	l, err := end.Open()
	if err != nil {
		return nil, err
	}
	h := &host{addr: end.Addr, faults: fault.Wrap(l)}
	if h.dev, err = rxe.New(h.faults, rxe.Config{Tracer: tracer}); err != nil {
		return nil, err
	}
	if h.manager, err = cm.New(cm.Config{}, h.dev); err != nil {
		return nil, errors.Join(err, h.dev.Close())
	}
	return h, nil
}

// hangUp closes the host's connection, if it has one.
func (h *host) hangUp() error {
	if h.conn == nil {
		return nil
	}
	return h.conn.Close()
}

// close may be called twice, and on nil.
func (h *host) close() error {
	if h == nil {
		return nil
	}
	return errors.Join(h.hangUp(), h.manager.Close(), h.dev.Close())
}

func (h *host) do(ctx context.Context, wr rxe.SendWR) error {
	if err := h.conn.QP().PostSend(wr); err != nil {
		return err
	}
	wc, err := h.completion(ctx)
	return errors.Join(err, wc.Err)
}

func (h *host) completion(ctx context.Context) (rxe.WC, error) {
	var wcs [1]rxe.WC
	_, err := h.conn.CQ().Wait(ctx, wcs[:])
	return wcs[0], err
}

// holds fails unless the host's memory starts with want.
func (h *host) holds(want []byte) error {
	got := make([]byte, len(want))
	if _, err := h.memory.ReadAt(got, 0); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return fmt.Errorf("the memory of %v does not hold the data that it should", h.addr)
	}
	return nil
}
