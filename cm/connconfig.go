package cm

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/gorxe/gorxe/roce"
	"github.com/gorxe/gorxe/roce/mad"
	"github.com/gorxe/gorxe/rxe"
)

const (
	defaultQueueDepth               = 256
	defaultRNRTimer   roce.RNRTimer = 12 // 0.64 ms
	defaultKeepAlive                = 15 * time.Second
)

// ConnConfig configures one side of a [Conn]. The zero value is good.
type ConnConfig struct {
	// LocalAddr is the source address and port for Dial. Either may be zero.
	LocalAddr netip.AddrPort
	// PrivateData goes to the peer: at most [MaxConnectData] bytes with a
	// request, and [MaxAcceptData] with an acceptance. It is not kept once Dial,
	// Listen or [Request.Accept] has returned.
	PrivateData []byte

	// PD stays the caller's, and ties the connection to its device. If it is nil
	// the connection makes its own.
	PD *rxe.PD
	// QP describes the queue pair, by default RC with queues of 256. For a CQ
	// that is nil, the connection makes one that is large enough, which serves
	// both queues if both are nil. The CQs and SRQ given here stay the caller's.
	QP rxe.QPConfig

	// Setup is called once for each connection, when the QP exists and before the
	// peer can send: the place to register memory and post receives. It runs on the
	// goroutine of Dial or Accept. An error ends the attempt.
	Setup func(*Conn) error

	// ResponderResources and InitiatorDepth are how many reads and atomics the
	// peer and this side may have outstanding. Zero means 16 when dialling, and
	// what the peer asked for when accepting. A negative number means none.
	ResponderResources, InitiatorDepth int
	// RetryCount and RNRRetryCount are as in [ConnParam], but zero means 7 and a
	// negative number means none.
	RetryCount, RNRRetryCount int
	// ACKTimeout is as for [ID.SetACKTimeout], if it is not zero.
	ACKTimeout roce.Timeout
	// MinRNRTimer is as for [ID.SetMinRNRTimer], but zero means 0.64 ms.
	MinRNRTimer roce.RNRTimer
	// KeepAlive is how long the peer may be silent before it is asked whether it is still
	// there. As in [net.Dialer], a negative time means never, and zero means 15 s, or eight
	// times ACKTimeout if that is longer. If no answer comes in as long again, and in at least
	// a second, the QP fails with [syscall.ETIMEDOUT]. Any RC peer answers, and neither side's
	// queues see anything of it. UC has no keep-alive.
	KeepAlive time.Duration
	// TOS is the traffic class for Dial, which counts for both directions.
	TOS uint8
	// ECE is the vendor options that Dial offers, or that an acceptance answers with
	// if the request names the same vendor. See [Conn.RemoteECE].
	ECE mad.ECE
}

// check fails on what is wrong whoever the peer is.
func (cfg *ConnConfig) check(maxData int) error {
	switch t := cfg.qpType(); {
	case t != rxe.RC && t != rxe.UC:
		return invalid("a connection's QP.Type is RC or UC, not %v", t)
	case len(cfg.PrivateData) > maxData:
		return invalid("PrivateData takes at most %d bytes here, not %d", maxData, len(cfg.PrivateData))
	case max(cfg.ResponderResources, cfg.InitiatorDepth) > rxe.MaxRdAtomic:
		return invalid("ResponderResources and InitiatorDepth are at most %d", rxe.MaxRdAtomic)
	case max(cfg.RetryCount, cfg.RNRRetryCount) > maxRetryCount:
		return invalid("RetryCount and RNRRetryCount are at most %d", maxRetryCount)
	case cfg.ACKTimeout > 31 || cfg.MinRNRTimer > 31:
		return invalid("ACKTimeout and MinRNRTimer are codes from 0 to 31")
	}
	return cmp.Or(checkKeepAlive(cfg.qpType(), cfg.KeepAlive), checkECE(cfg.ECE))
}

func (cfg *ConnConfig) qpType() rxe.QPType { return cmp.Or(cfg.QP.Type, rxe.RC) }

func (cfg *ConnConfig) apply(o *options) {
	o.ackTimeout, o.hasACKTimeout = cfg.ACKTimeout, cfg.ACKTimeout != 0
	o.minRNRTimer = cmp.Or(cfg.MinRNRTimer, defaultRNRTimer)
}

// param fills in the defaults, of which the two depths are the caller's.
func (cfg *ConnConfig) param(responderResources, initiatorDepth uint8) *ConnParam {
	or := func(n int, otherwise uint8) uint8 { return uint8(max(cmp.Or(n, int(otherwise)), 0)) }
	return &ConnParam{
		PrivateData: cfg.PrivateData, FlowControl: true, ECE: cfg.ECE,
		ResponderResources: or(cfg.ResponderResources, min(responderResources, rxe.MaxRdAtomic)),
		InitiatorDepth:     or(cfg.InitiatorDepth, min(initiatorDepth, rxe.MaxRdAtomic)),
		RetryCount:         or(cfg.RetryCount, maxRetryCount),
		RNRRetryCount:      or(cfg.RNRRetryCount, maxRetryCount),
	}
}
