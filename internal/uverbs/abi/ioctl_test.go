package abi

import (
	"errors"
	"io"
	"reflect"
	"testing"
)

// ioctl returns the memory of a program that has a call at address 0.
func ioctl(object, method uint16, attrs ...Attr) []byte {
	header := IoctlHeader{Length: uint16(ioctlHeaderSize + attrSize*len(attrs)), Object: object, Method: method, Attrs: uint16(len(attrs))}
	return Append(Encode(header), attrs)
}

func reader(memory []byte) func(uint64, []byte) error {
	return func(addr uint64, b []byte) error {
		if addr > uint64(len(memory)) || copy(b, memory[addr:]) < len(b) {
			return io.ErrUnexpectedEOF
		}
		return nil
	}
}

func whole(op Op, attrs ...Attr) []byte {
	return ioctl(0, 0, append(attrs, Attr{ID: 2, Length: 8, Data: uint64(op)})...)
}

func TestRefusedIoctls(t *testing.T) {
	for name, c := range map[string]struct {
		memory []byte
		want   error
	}{
		"the library's probe":     {whole(QueryDevice), ErrShort},
		"unknown method":          {ioctl(3, 0), ErrNoMethod},
		"mandatory attribute":     {whole(DeallocPD, Attr{ID: 9, Flags: attrMandatory}), ErrNoMethod},
		"unknown command":         {whole(36), ErrNoCommand},
		"no extended form":        {whole(extendedBit | AllocPD), ErrNoCommand},
		"short request":           {whole(DeallocPD, Attr{Length: 2}), ErrShort},
		"unreadable request":      {whole(ModifyQP, Attr{Length: 112, Data: 1 << 20}), io.ErrUnexpectedEOF},
		"length against the list": {Encode(IoctlHeader{Length: ioctlHeaderSize, Attrs: 1}), ErrMalformed},
	} {
		if _, err := ReadIoctl(0, reader(c.memory)); !errors.Is(err, c.want) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestResizedSRQAnswersAtTheProvidersAddress(t *testing.T) {
	const bodyAt = ioctlHeaderSize + 3*attrSize
	memory := whole(ModifySRQ, Attr{Length: 16, Data: bodyAt}, Attr{ID: providerIn, Length: 8, Data: 0x2000})
	c, err := ReadIoctl(0, reader(Append(memory, []uint32{5, SRQMaxWR, 7, 0})))
	if err != nil {
		t.Fatal(err)
	}
	mapping := Encode(Mapping{Offset: 1, Size: 2})
	if c.Args != (ModifySRQRequest{5, SRQMaxWR, 7, 0, 0x2000}) || !reflect.DeepEqual(c.Answer(mapping), []Piece{{0x2000, mapping}}) {
		t.Errorf("%+v is answered by %v", c.Args, c.Answer(mapping))
	}
}

func TestReplyIsSplitAndPadded(t *testing.T) {
	c, err := ReadIoctl(0, reader(whole(AllocPD, Attr{ID: 1, Length: 4, Data: 0x100}, Attr{ID: providerOut, Length: 3, Data: 0x200})))
	if err != nil {
		t.Fatal(err)
	}
	want := []Piece{{0x100, []byte{1, 2, 3, 4}}, {28, []byte{attrFilled, 0}}, {0x200, []byte{5, 0, 0}}, {44, []byte{attrFilled, 0}}}
	if got := c.Answer([]byte{1, 2, 3, 4, 5}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
}
