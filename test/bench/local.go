//go:build linux

package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe"
	"github.com/gorxe/gorxe/rxe/link"
	"github.com/gorxe/gorxe/rxetest"
	"github.com/gorxe/gorxe/test/testbed"
)

// alone runs this program on one host, and takes the first number that it prints.
func alone(name string, args ...string) func(*bed) (sample, error) {
	return func(t *bed) (s sample, err error) {
		self, err := os.Executable()
		if err != nil {
			return s, err
		}
		p, err := testbed.Run(t.A, exec.Command(self, append([]string{helperArg, name, t.server(), t.time.String()}, args...)...))
		if err == nil {
			_, err = fmt.Fscan(strings.NewReader(p.Out.String()), &s.value)
		}
		return s, err
	}
}

// copy prints the rate of copying the number of bytes in the argument.
func (h *helper) copy() error {
	size, err := strconv.Atoi(h.args[0])
	if err != nil {
		return err
	}
	from, to, total, begun := []byte(strings.Repeat("x", size)), make([]byte, size), 0, time.Now()
	for time.Since(begun) < h.time {
		total += copy(to, from)
	}
	fmt.Println(gbitPerS(total, time.Since(begun)))
	return nil
}

// register prints the time to register and close an MR. The arguments are its size, and how many others there are.
func (h *helper) register() error {
	size, err1 := strconv.Atoi(h.args[0])
	others, err2 := strconv.Atoi(h.args[1])
	dev, err3 := rxe.Open(iface, rxe.Config{})
	if err := errors.Join(err1, err2, err3); err != nil {
		return err
	}
	buf := make([]byte, size)
	pd, err := dev.AllocPD()
	for ; others > 0 && err == nil; others-- {
		_, err = pd.RegisterMR(buf, 0)
	}
	if err != nil {
		return err
	}
	return h.printMedian(func() error {
		mr, err := pd.RegisterMR(buf, rxe.AccessLocalWrite)
		if err != nil {
			return err
		}
		return mr.Close()
	})
}

// explore prints the microseconds that a case takes, of a test that connects and WRITEs
// as many times as the first argument says. If the second is "plain", it only repeats the test.
func (h *helper) explore() error {
	messages, err := strconv.Atoi(h.args[0])
	if err != nil {
		return err
	}
	body := func(t rxetest.T, net *rxetest.Network) {
		client, server := net.Connect(net.AddHost("a"), net.AddHost("b"))
		write := rxe.SendWR{Op: rxe.OpWrite, SGL: []rxe.SGE{client.MR.SGE(0, 64)}, Remote: server.MR.Remote(0)}
		for range messages {
			if _, err := client.Do(t.Context(), write); err != nil {
				if !net.Disrupted() {
					t.Error(err)
				}
				return
			}
		}
	}
	test := func(t *testing.T) {
		begun, cases := time.Now(), 0
		for ; h.args[1] == "plain" && time.Since(begun) < h.time; cases++ {
			t.Run("", func(t *testing.T) { body(t, rxetest.NewNetwork(t)) })
		}
		if cases == 0 {
			cases = rxetest.Explore(t, body).Cases
		}
		fmt.Println(time.Since(begun).Seconds() * 1e6 / float64(cases))
	}
	os.Args = os.Args[:1]
	testing.Main(func(string, string) (bool, error) { return true, nil }, []testing.InternalTest{{Name: "Test", F: test}}, nil, nil)
	return nil
}

// timed returns the milliseconds that a program takes, whose output is discarded.
func timed(t *bed, cmd *exec.Cmd) (float64, error) {
	begun := time.Now()
	if err := t.A.Start(cmd); err != nil {
		return 0, err
	}
	if err := cmd.Wait(); err != nil {
		return 0, fmt.Errorf("%v: %w", cmd.Args, err)
	}
	return time.Since(begun).Seconds() * 1e3, nil
}

// starts measures a short run of gorxe.
func starts(args ...string) func(*bed) (sample, error) {
	return func(t *bed) (s sample, err error) {
		times := make([]float64, 5)
		for i := 0; i < len(times) && err == nil; i++ {
			times[i], err = timed(t, t.Gorxe(t.A, args...))
		}
		return sample{value: median(times)}, err
	}
}

// decodes measures a program, or else gorxe, that reads a capture from its standard input.
func decodes(program string, args ...string) func(*bed) (sample, error) {
	return func(t *bed) (s sample, err error) {
		file, err := os.CreateTemp("", "bench")
		if err != nil {
			return s, err
		}
		defer file.Close()
		err = errors.Join(os.Remove(file.Name()), writeCapture(file))
		if _, failed := file.Seek(0, 0); cmp.Or(err, failed) != nil {
			return s, cmp.Or(err, failed)
		}
		cmd := exec.Command(cmp.Or(program, t.gorxe), append(args, "-")...)
		cmd.Stdin = file
		s.value, err = timed(t, cmd)
		return s, err
	}
}

// writeCapture records WRITEs of 1 KiB on 100 connections, each with its ACK.
func writeCapture(file *os.File) error {
	const packets, connections = 200_000, 100
	w, payload := link.NewPcapWriter(file), make([]byte, 1024)
	ends := [2]netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")}
	var data []byte
	for i := range packets {
		side, message := i%2, i/2
		h := roce.Header{Src: ends[side], Dst: ends[1-side], HopLimit: 64}
		p := roce.Packet{PKey: roce.DefaultPKey, DestQP: uint32(100 + message%connections), PSN: roce.PSN(message / connections)}
		if p.Opcode, p.Syndrome = roce.Ack, roce.SyndromeAck; side == 0 {
			p.Opcode, p.AckReq, p.Length, p.Payload = roce.WriteOnly, true, uint32(len(payload)), payload
		}
		data = append(append(p.AppendHeaders(data[:0], len(p.Payload)), p.Payload...), make([]byte, roce.ICRCLen)...)
		roce.Seal(&h, data)
		w.Record(link.Record{Packet: link.Packet{Header: h, Data: data}})
	}
	return w.Flush()
}
