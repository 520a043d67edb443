package trace

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// String returns the kind and the serial number, such as "QP#7", or "" for the zero Object.
func (o Object) String() string {
	if o == (Object{}) {
		return ""
	}
	return fmt.Sprintf("%s#%d", o.Kind, o.Serial)
}

// IsCM reports whether the name is one of the kernel's CM tracepoints, that is,
// an event of RDMA CM or of the InfiniBand CM.
func (n Name) IsCM() bool {
	return strings.HasPrefix(string(n), "cm_") || strings.HasPrefix(string(n), "icm_")
}

// String returns the event on one line, without its time. A CM event reads as
// the kernel's tracepoint does. Any other is its name and then its fields as
// key=value. Text is escaped, so that a peer cannot write to a terminal through it.
func (e Event) String() string {
	var l line
	if e.PID != 0 {
		l.wordf("%s[%d]", e.Process, e.PID)
	}
	l.word(escape(string(e.Name)) + ":")
	switch {
	case !e.Name.IsCM():
		l.fields(e)
	case e.Name[0] == 'i':
		l.ibCM(e)
	default:
		l.rdmaCM(e)
	}
	return l.String()
}

// line is words with spaces between them.
type line struct{ strings.Builder }

func (l *line) word(s string) {
	if l.Len() > 0 {
		l.WriteByte(' ')
	}
	l.WriteString(s)
}

func (l *line) wordf(format string, args ...any) { l.word(escape(fmt.Sprintf(format, args...))) }

func (l *line) rdmaCM(e Event) {
	if e.Name == CMAddOne || e.Name == CMRemoveOne {
		l.wordf("device name=%s", e.Device)
		return
	}
	l.wordf("cm.id=%d src=%s dst=%s", e.Object.Serial, socketAddress(e.Src), socketAddress(e.Dst))
	if e.Name == CMIDAttach {
		l.wordf("device=%s", e.Device)
		return
	}
	l.wordf("tos=%d", e.TOS)
	switch e.Name {
	case CMSendREQ, CMSendREP, CMQPCreate, CMQPDestroy:
		l.wordf("qp_num=%d", e.QPN)
	case CMEventHandler:
		l.wordf("%s %s", e.Status, e.Detail)
	case CMEventDone:
		l.wordf("%s consumer returns 0", e.Status)
	case CMReqHandler:
		l.wordf("%s (%d)", e.Status, requestNumber(e.Status))
	}
}

// requestNumber is the kernel's number for the InfiniBand CM's event of that name.
func requestNumber(name string) int {
	if name == "SIDR_REQ_RECEIVED" {
		return 17
	}
	return 1
}

func socketAddress(a netip.AddrPort) string {
	if !a.IsValid() {
		a = netip.AddrPortFrom(netip.IPv4Unspecified(), a.Port())
	}
	return a.String()
}

func (l *line) ibCM(e Event) {
	switch e.Name {
	case ICMMADSendErr:
		l.wordf("state=%s completion status=%s", e.State, e.Status)
	case ICMRemoteNoPrivErr, ICMInsertFailedErr:
		l.wordf("remote_id=%d", e.RemoteID)
	case ICMSendREPErr:
		l.wordf("local_id=%d state=%s", e.LocalID, e.State)
	case ICMIssueREJ, ICMIssueDREP, ICMStaleConnErr, ICMNoPrivErr:
		l.wordf("local_id=%d remote_id=%d", e.LocalID, e.RemoteID)
	case ICMREPUnknownErr:
		l.wordf("local_id=%d remote_id=%d state=%s", e.LocalID, e.RemoteID, e.State)
	case ICMSendREJ:
		l.wordf("local_id=%d remote_id=%d state=%s reason=%s", e.LocalID, e.RemoteID, e.State, e.Status)
	default: // there are no alternate paths, so lap_state has one value
		l.wordf("local_id=%d remote_id=%d state=%s lap_state=LAP_UNINIT", e.LocalID, e.RemoteID, e.State)
	}
}

// fields adds the fields that are set, and those whose zero means something.
func (l *line) fields(e Event) {
	l.text("device", e.Device)
	l.text("object", e.Object.String())
	l.text("other", e.Other.String())
	if e.Name == GIDAdd || e.Name == GIDDelete {
		l.wordf("index=%d gid=%s", e.Code, netip.AddrFrom16(e.Src.Addr().As16()))
		l.text("netdev", e.Detail)
		l.text("state", e.State)
		return
	}
	l.address("src", e.Src)
	l.address("dst", e.Dst)
	l.number("qpn", int64(e.QPN))
	l.number("remote_qpn", int64(e.RemoteQPN))
	l.number("local_id", int64(e.LocalID))
	l.number("remote_id", int64(e.RemoteID))
	l.text("previous", e.Previous)
	l.text("state", e.State)
	l.text("status", e.Status)
	l.number("code", int64(e.Code))
	if e.WRID != 0 || e.Name == WCError || e.Name == WCAfterDestroy {
		l.wordf("wr_id=%d", e.WRID)
	}
	if e.Key != 0 || e.Name == LocalKeyError {
		l.wordf("key=%#x", e.Key)
	}
	l.number("sends", int64(e.Sends))
	l.number("recvs", int64(e.Recvs))
	l.text("site", e.Site)
	l.text("detail", e.Detail)
}

func (l *line) text(key, value string) {
	if value == "" {
		return
	}
	if strings.ContainsAny(value, ` "=`) || escape(value) != value {
		value = strconv.Quote(value)
	}
	l.word(key + "=" + value)
}

func (l *line) number(key string, value int64) {
	if value != 0 {
		l.wordf("%s=%d", key, value)
	}
}

func (l *line) address(key string, a netip.AddrPort) {
	switch {
	case !a.IsValid():
	case a.Port() == 0:
		l.text(key, a.Addr().String())
	default:
		l.text(key, a.String())
	}
}

// escape returns s as it would stand between the quotes of a Go string.
func escape(s string) string {
	quoted := strconv.Quote(s)
	return quoted[1 : len(quoted)-1]
}
