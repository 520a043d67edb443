package demo

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/fabric"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/fault"
	"github.com/gorxe/gorxe/rxe/trace"
)

const (
	port = 7471
	// size is that of each host's registered memory.
	size     = 16 << 20
	sizeText = "16 MiB"
	// ackTimeout is 134 ms, so that the tries run out in about a second.
	ackTimeout = 15
)

func connConfig() cm.ConnConfig {
	return cm.ConnConfig{ACKTimeout: ackTimeout, Setup: func(c *cm.Conn) error {
		_, err := c.RegisterMR(make([]byte, size), rxe.AccessLocalWrite|rxe.AccessRemote)
		return err
	}}
}

func (d *demo) build(context.Context) (err error) {
	tracer := new(trace.Tracer)
	tracer.Attach(trace.RecorderFunc(d.count))
	if err := errors.Join(d.a.start(tracer), d.b.start(tracer)); err != nil {
		return err
	}
	if d.lab == fabric.Veth {
		d.say("two private network namespaces, each with a veth to a bridge")
	} else {
		d.say("two hosts on an Ethernet in this process's memory")
	}
	d.say(fmt.Sprintf("A is %v and B is %v, each with an RDMA device on eth0", d.a.port.Addr, d.b.port.Addr))
	d.listener, err = d.b.CM.Listen(fmt.Sprint(":", port), cm.ListenConfig{Conn: connConfig()})
	return err
}

func (d *demo) connect(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	accepted := make(chan error, 1)
	go func() {
		var err error
		d.b.conn, err = d.listener.Accept(ctx)
		accepted <- err
	}()
	start := time.Now()
	var err error
	if d.a.conn, err = d.a.CM.Dial(ctx, netip.AddrPortFrom(d.b.port.Addr, port).String(), connConfig()); err != nil {
		cancel()
		<-accepted
		return err
	}
	if err := <-accepted; err != nil {
		return err
	}
	d.a.memory, d.b.memory = d.a.conn.MRs()[0], d.b.conn.MRs()[0]
	d.say(fmt.Sprintf("A dialled %v, and in %v its queue pair %d was connected to B's %d",
		d.a.conn.RemoteAddr(), since(start), d.a.conn.QP().Num(), d.b.conn.QP().Num()))
	return nil
}

func (d *demo) move(ctx context.Context) error {
	if err := d.send(ctx, "hello over RoCEv2"); err != nil {
		return err
	}
	took, err := d.transfer(ctx, rxe.OpWrite)
	if err != nil {
		return err
	}
	d.say(fmt.Sprintf("WRITE   A put %s into B's memory in %v; every byte matches", sizeText, took))
	if took, err = d.transfer(ctx, rxe.OpRead); err != nil {
		return err
	}
	d.say(fmt.Sprintf("READ    A took %s from B's memory in %v; every byte matches", sizeText, took))
	return d.add(ctx)
}

func (d *demo) send(ctx context.Context, message string) error {
	if err := d.b.conn.QP().PostRecv(rxe.RecvWR{SGL: []rxe.SGE{d.b.memory.SGE(0, size)}}); err != nil {
		return err
	}
	if err := d.a.do(ctx, rxe.SendWR{Op: rxe.OpSend, Inline: []byte(message)}); err != nil {
		return err
	}
	wc, err := d.b.completion(ctx)
	if err := errors.Join(err, wc.Err); err != nil {
		return err
	}
	if err := d.b.holds([]byte(message)); err != nil {
		return err
	}
	d.say(fmt.Sprintf("SEND    B received %q, %d bytes", message, wc.ByteLen))
	return nil
}

// transfer has A write or read all of B's memory, with fresh random data, and checks it.
func (d *demo) transfer(ctx context.Context, op rxe.Op) (time.Duration, error) {
	from, to := d.a, d.b
	if op == rxe.OpRead {
		from, to = to, from
	}
	data := make([]byte, size)
	_, _ = rand.Read(data) // It never fails.
	if _, err := from.memory.WriteAt(data, 0); err != nil {
		return 0, err
	}
	start := time.Now()
	if err := d.a.do(ctx, d.request(op, size)); err != nil {
		return 0, err
	}
	return since(start), to.holds(data)
}

func (d *demo) add(ctx context.Context) error {
	const before, more = 40, 2
	number := func(n uint64) []byte { return binary.NativeEndian.AppendUint64(nil, n) }
	if _, err := d.b.memory.WriteAt(number(before), 0); err != nil {
		return err
	}
	wr := d.request(rxe.OpFetchAdd, 8)
	wr.Add = more
	if err := d.a.do(ctx, wr); err != nil {
		return err
	}
	if err := errors.Join(d.a.holds(number(before)), d.b.holds(number(before+more))); err != nil {
		return err
	}
	d.say(fmt.Sprintf("ATOMIC  A added %d to a counter at B, which went from %d to %d", more, before, before+more))
	return nil
}

func (d *demo) lose(ctx context.Context) error {
	rule, err := fault.Parse("drop rate=1% seed=7")
	if err != nil {
		return err
	}
	if _, err := d.a.dev.Faults.Add(rule); err != nil {
		return err
	}
	defer d.a.dev.Faults.Clear()
	d.say(fmt.Sprintf("A gets the fault rule %q", rule))
	took, err := d.transfer(ctx, rxe.OpWrite)
	if err != nil {
		return err
	}
	d.say(fmt.Sprintf("WRITE   %s in %v, with %d packets lost; every byte still matches", sizeText, took, d.a.dev.Faults.List()[0].Hits))
	return nil
}

func (d *demo) pull(ctx context.Context) error {
	const requests = 3
	if err := d.a.port.SetCarrier(false); err != nil {
		return err
	}
	d.say(fmt.Sprintf("A posts %d WRITEs into the silence; each completes, and says why it failed:", requests))
	for i := range requests {
		wr := d.request(rxe.OpWrite, 4096)
		wr.ID = uint64(i + 1)
		if err := d.a.conn.QP().PostSend(wr); err != nil {
			return err
		}
	}
	for i := range requests {
		wc, err := d.a.completion(ctx)
		switch {
		case err != nil:
			return err
		case wc.Err == nil || wc.ID != uint64(i+1):
			return fmt.Errorf("expected request %d to fail, but request %d ended with %v", i+1, wc.ID, wc.Status)
		case wc.Status == rxe.StatusFlushed:
			d.say(fmt.Sprintf("#%d  flushed, since the queue pair has stopped", wc.ID))
		default:
			d.say(fmt.Sprintf("#%d  %v", wc.ID, wc.Err))
		}
	}
	return nil
}

func (d *demo) reconnect(ctx context.Context) error {
	if err := errors.Join(d.a.port.SetCarrier(true), d.a.dev.Sync(ctx), d.b.dev.Sync(ctx)); err != nil {
		return err
	}
	if err := d.disconnect(ctx); err != nil {
		return err
	}
	d.say("the cable is back, and both hosts have closed the broken connection")
	if err := d.connect(ctx); err != nil {
		return err
	}
	took, err := d.transfer(ctx, rxe.OpWrite)
	if err == nil {
		d.say(fmt.Sprintf("WRITE   %s in %v; every byte matches", sizeText, took))
	}
	return err
}

func (d *demo) disconnect(ctx context.Context) error {
	return errors.Join(d.a.conn.Disconnect(ctx), d.a.hangUp(), d.b.hangUp())
}

func (d *demo) tearDown(ctx context.Context) error {
	packets := d.a.dev.Counters().PacketsSent + d.b.dev.Counters().PacketsSent
	if err := errors.Join(d.disconnect(ctx), d.listener.Close(), d.a.Close(), d.b.Close()); err != nil {
		return err
	}
	made, freed, leaked := d.made.Load(), d.freed.Load(), d.leaked.Load()
	if freed != made || leaked > 0 {
		return fmt.Errorf("%d objects were made, %d freed and %d left open", made, freed, leaked)
	}
	d.say(fmt.Sprintf("disconnected after %d packets; all %d RDMA objects were freed", packets, made))
	return nil
}

// request returns A's request for the first bytes of both hosts' memory. A real
// peer would have sent its address and key in a message.
func (d *demo) request(op rxe.Op, length int) rxe.SendWR {
	return rxe.SendWR{Op: op, SGL: []rxe.SGE{d.a.memory.SGE(0, length)}, Remote: d.b.memory.Remote(0)}
}
