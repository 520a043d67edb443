package daemon

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/gorxe/gorxe/internal/outfile"
	"github.com/gorxe/gorxe/rxe/link"
)

const (
	// fileGrace is how long Close waits for the file to take the rest.
	fileGrace = 700 * time.Millisecond
	// readerGrace is how long the daemon waits for the reader of a named pipe.
	readerGrace = time.Second
)

// pcapFile records every packet of the daemon's life. It has a context of its
// own, so that it has the disconnections at the end too.
type pcapFile struct {
	d       *Daemon
	header  []byte
	ctx     context.Context
	stop    context.CancelFunc
	writing sync.WaitGroup

	mu sync.Mutex // held during a write, which may block
	// Until BeginPcap the packets wait in early, and prepared stands for file.
	early    *recorder
	prepared *outfile.File
	file     *os.File
	// size counts the header and the whole packets in file.
	size int64
	// err is why nothing is being recorded.
	err error
}

func (d *Daemon) preparePcap() (*pcapFile, error) {
	if info, err := os.Lstat(d.cfg.Pcap); d.cfg.KeepPcap && err == nil && info.Mode().IsRegular() {
		if err := os.Rename(d.cfg.Pcap, d.cfg.Pcap+".old"); err != nil {
			d.log.Warn("the earlier capture is overwritten", "error", err)
		}
	}
	var header bytes.Buffer
	_ = link.NewPcapWriter(&header).Flush() // A bytes.Buffer does not fail.
	prepared, err := d.preparePcapFile()
	if err != nil {
		return nil, err
	}
	p := &pcapFile{d: d, header: header.Bytes(), early: newRecorder(d.slots, fileBacklog), prepared: prepared}
	p.ctx, p.stop = context.WithCancel(context.Background())
	return p, nil
}

func (d *Daemon) preparePcapFile() (*outfile.File, error) {
	opening, cancel := context.WithTimeout(d.ctx, readerGrace)
	defer cancel()
	return outfile.PrepareCapture(opening, d.cfg.Pcap)
}

// BeginPcap replaces the capture file, if there is one, and writes the packets since the
// daemon's start to it. With [Config.DeferPcap] it is called once, ahead of any ReopenPcap.
func (d *Daemon) BeginPcap() error {
	p := d.pcap
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	prepared, early := p.prepared, p.early
	p.prepared, p.early = nil, nil
	if err := p.use(prepared); err != nil {
		return err
	}
	p.record(early)
	return nil
}

// create replaces the file, unless it fails.
func (p *pcapFile) create() error {
	next, err := p.d.preparePcapFile()
	if err != nil {
		return err
	}
	return p.use(next)
}

func (p *pcapFile) use(next *outfile.File) error {
	file, err := next.Open()
	if err == nil {
		_, err = file.Write(p.header)
	}
	if err != nil {
		next.Close()
		return fmt.Errorf("cannot write the capture: %w", err)
	}
	if err := p.closeFile(); err != nil {
		p.d.log.Warn("the earlier capture file may lack its last packets", "error", err)
	}
	p.file, p.size = file, int64(len(p.header))
	return nil
}

func (p *pcapFile) closeFile() error {
	if p.file == nil || errors.Is(p.err, syscall.EPIPE) {
		return nil
	}
	return p.file.Close()
}

// record writes packets to the file until that fails or the daemon ends.
func (p *pcapFile) record(r *recorder) {
	ctx, stop := context.WithCancel(p.ctx)
	skip, failed := len(p.header), false
	p.writing.Go(func() {
		defer stop()
		r.run(ctx, func(chunk CaptureChunk) {
			if failed {
				return
			}
			if chunk.Lost > 0 {
				p.d.log.Warn("the capture file is too slow, so packets are missing from it", "lost", chunk.Lost)
			}
			if err := p.write(chunk.Data[skip:]); err != nil {
				p.d.log.Error("the capture has ended until it is reopened, and the daemon goes on", "error", err)
				failed = true
				stop()
			}
			skip = 0
		})
	})
}

func (p *pcapFile) write(packets []byte) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, p.err = p.file.Write(packets); p.err == nil {
		p.size += int64(len(packets))
	} else if errors.Is(p.err, syscall.EPIPE) {
		p.file.Close() // An open pipe would keep what was not read for its next reader.
	}
	return p.err
}

// ReopenPcap lets the capture go on in the file that now has its name, with no packet lost
// between the two, and resumes one that has failed. A file that is still in place keeps its
// packets. After an error the capture goes on as before. It may wait for a slow file.
func (d *Daemon) ReopenPcap() error {
	p := d.pcap
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return errStopping
	}
	if err := p.reopen(); err != nil {
		return err
	}
	if p.err != nil {
		p.err = nil
		p.record(newRecorder(d.slots, fileBacklog))
	}
	return nil
}

func (p *pcapFile) reopen() error {
	named, err1 := os.Stat(p.d.cfg.Pcap)
	open, err2 := p.file.Stat()
	switch {
	case err1 != nil || err2 != nil || !os.SameFile(named, open):
		return p.create()
	case !open.Mode().IsRegular():
		return nil
	case !p.hasHeader():
		return p.create()
	case p.err != nil: // which may have left a part of a packet
		_, err := p.file.Seek(p.size, io.SeekStart)
		return errors.Join(err, p.file.Truncate(p.size))
	}
	return nil
}

// hasHeader is false for a file that was emptied in place, as by logrotate's copytruncate.
func (p *pcapFile) hasHeader() bool {
	file, err := os.Open(p.d.cfg.Pcap)
	if err != nil {
		return true // What cannot be read is not given up.
	}
	defer file.Close()
	start := make([]byte, len(p.header))
	_, _ = io.ReadFull(file, start) // A short file differs too.
	return bytes.Equal(start, p.header)
}

func (p *pcapFile) close() error {
	defer p.stop()
	var err error
	if !finishes(func() {
		p.mu.Lock() // ReopenPcap must not start a writer after this.
		p.stop()
		p.mu.Unlock()
		p.writing.Wait()
		err = errors.Join(p.err, p.closeFile(), p.prepared.Close())
	}, fileGrace) {
		return errors.New("the capture file did not take its last packets in time")
	}
	return err
}
