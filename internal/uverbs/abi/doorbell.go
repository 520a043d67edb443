package abi

// DoorbellSize is the length of a doorbell, which the provider writes to the verbs
// descriptor after each post. It is the only command that does not use the ioctl.
const DoorbellSize = 32

// doorbellHeader is the command's number, and its length and its reply's in words.
const doorbellHeader = 28 | DoorbellSize/4<<32 | 1<<48

// Doorbell returns the doorbell of a QP.
func Doorbell(qp uint32) []byte { return Encode([]uint64{doorbellHeader, 0, uint64(qp), 0}) }

// ReadDoorbell returns the handle of the QP whose doorbell b starts with.
func ReadDoorbell(b []byte) (qp uint32, ok bool) {
	if len(b) < DoorbellSize || le.Uint64(b) != doorbellHeader {
		return 0, false
	}
	return le.Uint32(b[16:]), true
}
