package rxe

import (
	"testing"

	"github.com/gorxe/gorxe/rxe/internal/transport"
)

// The package converts between its constants and the protocol's without a table.
func TestNumbersAreThoseOfTheTransport(t *testing.T) {
	expectSameNumbers(t, map[State]transport.State{
		StateReset: transport.Reset,
		StateInit:  transport.Init,
		StateRTR:   transport.RTR,
		StateRTS:   transport.RTS,
		StateSQD:   transport.SQD,
		StateSQE:   transport.SQE,
		StateError: transport.Error,
	})
	expectSameNumbers(t, map[Op]transport.Op{
		OpWrite:           transport.OpWrite,
		OpWriteImm:        transport.OpWriteImm,
		OpSend:            transport.OpSend,
		OpSendImm:         transport.OpSendImm,
		OpRead:            transport.OpRead,
		OpCompareSwap:     transport.OpCompareSwap,
		OpFetchAdd:        transport.OpFetchAdd,
		OpLocalInvalidate: transport.OpLocalInvalidate,
		OpBindMW:          transport.OpBindMW,
		OpSendInvalidate:  transport.OpSendInvalidate,
		OpFlush:           transport.OpFlush,
		OpAtomicWrite:     transport.OpAtomicWrite,
		OpRegisterMR:      transport.OpRegisterMR,
	})
	expectSameNumbers(t, map[Status]transport.Status{
		StatusSuccess:          transport.Success,
		StatusLocalLength:      transport.LocalLength,
		StatusLocalQPOperation: transport.LocalQPOperation,
		StatusLocalProtection:  transport.LocalProtection,
		StatusFlushed:          transport.Flushed,
		StatusBindFailed:       transport.BindFailed,
		StatusBadResponse:      transport.BadResponse,
		StatusLocalAccess:      transport.LocalAccess,
		StatusRemoteInvalid:    transport.RemoteInvalid,
		StatusRemoteAccess:     transport.RemoteAccess,
		StatusRemoteOperation:  transport.RemoteOperation,
		StatusRetryExceeded:    transport.RetryExceeded,
		StatusRNRRetryExceeded: transport.RNRRetryExceeded,
	})
	expectSameNumbers(t, map[Access]transport.Access{
		AccessLocalWrite:      transport.LocalWrite,
		AccessRemoteWrite:     transport.RemoteWrite,
		AccessRemoteRead:      transport.RemoteRead,
		AccessRemoteAtomic:    transport.RemoteAtomic,
		AccessFlushGlobal:     transport.FlushGlobal,
		AccessFlushPersistent: transport.FlushPersistent,
	})
	if MaxMessage != transport.MaxMessage {
		t.Errorf("MaxMessage is %d, and the transport's %d", MaxMessage, int64(transport.MaxMessage))
	}
}

func expectSameNumbers[Public, Inner ~uint8 | ~uint32](t *testing.T, pairs map[Public]Inner) {
	t.Helper()
	for public, inner := range pairs {
		if uint32(public) != uint32(inner) {
			t.Errorf("%v is %d, and the transport's %d", public, public, inner)
		}
	}
}
