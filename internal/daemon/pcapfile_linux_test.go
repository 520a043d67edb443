package daemon

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/google/gopacket/pcapgo"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/rxe/link"
)

// capturing is a daemon whose capture gets packets that end in their number.
type capturing struct {
	*Daemon
	t    *testing.T
	path string
	sent []byte
}

func startCapturing(t *testing.T, path string) *capturing {
	d, err := Start(Config{Links: []link.Link{link.NewNetwork().AddHost("eth0")}, Pcap: path, KeepPcap: true})
	must(t, err)
	t.Cleanup(func() { d.Close() })
	return &capturing{Daemon: d, t: t, path: path}
}

func (c *capturing) send() {
	c.sent = append(c.sent, byte(len(c.sent)+1))
	addr, s := netip.MustParseAddr("192.0.2.1"), c.slots[0]
	s.mu.Lock()
	defer s.mu.Unlock()
	for tap := range s.taps {
		(*tap)(link.Record{Packet: link.Packet{Header: roce.Header{Src: addr, Dst: addr}, Data: bytes.Repeat([]byte{byte(len(c.sent))}, 32)}})
	}
}

// await waits until done, which sees the state of the capture, reports true.
func (c *capturing) await(done func(*pcapFile) bool) {
	c.t.Helper()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		c.pcap.mu.Lock()
		ok := done(c.pcap)
		if c.pcap.mu.Unlock(); ok {
			return
		}
	}
	c.t.Fatal("the capture does not move")
}

func (c *capturing) sendAndAwait() {
	var before int64
	c.await(func(p *pcapFile) bool { before = p.size; return true })
	c.send()
	c.await(func(p *pcapFile) bool { return p.size > before || p.err != nil })
}

func numbersIn(t *testing.T, r io.Reader) (numbers []byte) {
	t.Helper()
	packets, err := pcapgo.NewReader(r)
	for must(t, err); ; {
		frame, _, err := packets.ReadPacketData()
		if errors.Is(err, io.EOF) {
			return numbers
		}
		must(t, err)
		numbers = append(numbers, frame[len(frame)-1])
	}
}

func numbersInFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return numbersIn(t, bytes.NewReader(data))
}

func wantNumbers(t *testing.T, got []byte, want ...byte) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("the packets are %v, want %v", got, want)
	}
}

func TestReopenedCapture(t *testing.T) {
	for name, c := range map[string]struct {
		meanwhile func(path string) error
		want      []byte
	}{
		"left alone": {func(string) error { return nil }, []byte{1, 2, 3}},
		"renamed":    {func(path string) error { return os.Rename(path, path+".1") }, []byte{3}},
		"deleted":    {os.Remove, []byte{3}},
		"emptied":    {func(path string) error { return os.Truncate(path, 0) }, []byte{3}},
		"replaced": {func(path string) error {
			return errors.Join(os.Rename(path, path+".1"), os.WriteFile(path, nil, 0o600))
		}, []byte{3}},
	} {
		t.Run(name, func(t *testing.T) {
			d := startCapturing(t, filepath.Join(t.TempDir(), "all.pcap"))
			d.sendAndAwait()
			must(t, c.meanwhile(d.path))
			d.sendAndAwait()
			must(t, d.ReopenPcap())
			d.sendAndAwait()
			wantNumbers(t, numbersInFile(t, d.path), c.want...)
		})
	}
}

func TestRotationLosesNoPacket(t *testing.T) {
	d := startCapturing(t, filepath.Join(t.TempDir(), "all.pcap"))
	var got []byte
	for range 20 {
		must(t, os.Rename(d.path, d.path+".1"))
		for range 10 {
			d.send()
		}
		must(t, d.ReopenPcap())
		got = append(got, numbersInFile(t, d.path+".1")...)
	}
	d.pcap.stop()
	d.pcap.writing.Wait()
	wantNumbers(t, append(got, numbersInFile(t, d.path)...), d.sent...)
	wantError(t, d.ReopenPcap(), "stopping")
}

func TestCaptureGoesOnIfItCannotBeReopened(t *testing.T) {
	base := t.TempDir()
	must(t, os.Mkdir(base+"/dir", 0o700))
	d := startCapturing(t, base+"/dir/all.pcap")
	must(t, os.Rename(base+"/dir", base+"/moved"))
	wantError(t, d.ReopenPcap(), "cannot write the capture")
	d.sendAndAwait()
	wantNumbers(t, numbersInFile(t, base+"/moved/all.pcap"), 1)
}

func TestCaptureResumesAfterAFailedWrite(t *testing.T) {
	d := startCapturing(t, filepath.Join(t.TempDir(), "all.pcap"))
	d.sendAndAwait()
	// The disk fills up in the middle of a packet.
	d.pcap.file.Write(make([]byte, 200))
	_, err := d.pcap.file.Seek(1<<63-1, io.SeekStart)
	if err != nil { // This file system has a lower limit, so find it.
		for step, at := int64(1<<62), int64(0); step > 0; step /= 2 {
			if _, err := d.pcap.file.Seek(at+step, io.SeekStart); err == nil {
				at += step
			}
		}
	}
	d.sendAndAwait()
	d.pcap.writing.Wait()
	must(t, d.ReopenPcap())
	d.sendAndAwait()
	wantNumbers(t, numbersInFile(t, d.path), 1, 3)
}

func TestCaptureResumesForAPipesNextReader(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	must(t, syscall.Mkfifo(path, 0o600))
	open := func() *os.File {
		reader, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
		must(t, err)
		t.Cleanup(func() { reader.Close() })
		return reader
	}
	first := open()
	d := startCapturing(t, path)
	first.Close()
	d.sendAndAwait()
	d.pcap.writing.Wait()
	second := open()
	must(t, d.ReopenPcap())
	d.sendAndAwait()
	d.Close()
	wantNumbers(t, numbersIn(t, second), 2)
}

func TestRestartKeepsTheEarlierCapture(t *testing.T) {
	d := startCapturing(t, filepath.Join(t.TempDir(), "all.pcap"))
	d.sendAndAwait()
	d.Close()
	startCapturing(t, d.path)
	wantNumbers(t, numbersInFile(t, d.path+".old"), 1)
	wantNumbers(t, numbersInFile(t, d.path))
}
