package srp

import (
	"fmt"
	"testing"

	pt "github.com/gorxe/gorxe/internal/tool/probe/probetest"
	"github.com/gorxe/gorxe/internal/tool/probe/scsi"
	"github.com/gorxe/gorxe/rxe"
)

func TestCapturedMessages(t *testing.T) {
	credits, _ := parseLoginResponse(pt.Captured(t, "srp", 2))
	pt.Equal(t, credits, 128)
	pt.Fails(t, loginRequest{}.refusal(pt.Captured(t, "srp-login-rej", 2)), "SRP login rejected: no access list entry for this initiator")
	iu, err := parseUnit(pt.Captured(t, "srp", 63))
	pt.Equal(t, fmt.Sprint(iu.credits, iu.status, len(iu.sense), err), "1 2 96 <nil>")
	inquiry := encodeCommand(8<<56, scsi.Command{CDB: [16]byte{0x12, 4: 36}, Length: 36}, rxe.Remote{Addr: 0xffff8ad40255c800, RKey: 0x1baab})
	pt.Equal(t, string(inquiry), string(pt.Captured(t, "srp", 6)))
}

func TestIDs(t *testing.T) {
	login := pt.Captured(t, "srp", 1)
	for _, text := range []string{"000000fffe000002", "0X000000FFFE000002", "0000:00ff:fe00:0002", "000000fffe000002000000fffe000002"} {
		id, _ := targetID(text)
		pt.Equal(t, id, portID(login[32:]))
	}
	for _, text := range []string{"00:00:00:ff:fe:00:00:01", DefaultInitiator(0xfffe000001)} {
		id, _ := initiatorID(text)
		pt.Equal(t, id, portID(login[16:]))
	}
	pt.Fails(t, Check("0x12", ""), "16 or 32 hex digits")
}

func FuzzReplies(f *testing.F) {
	for _, frame := range []int{2, 9, 63} {
		f.Add(pt.Captured(f, "srp", frame))
	}
	f.Fuzz(func(_ *testing.T, b []byte) {
		parseLoginResponse(b)
		loginRequest{}.refusal(b)
		parseUnit(b)
		Check(string(b), string(b))
	})
}
