// Package listen has what the servers of ping and perf share.
package listen

import (
	"errors"
	"fmt"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/internal/dscp"
)

// Config says where and how a server listens.
type Config struct {
	// Port is listened on at every address.
	Port uint16 `json:"port"`
	// DSCP, if it is not 0, marks the server's packets in place of each client's.
	DSCP dscp.Value `json:"dscp,omitzero"`
	// Device, if set, names the only device to listen on.
	Device string `json:"-"`
	// Fallback lets any other listener take the port over.
	Fallback bool `json:"-"`
}

// Listen returns a listener whose connections get conn.
func (c Config) Listen(m *cm.Manager, conn cm.ConnConfig) (*cm.Listener, error) {
	l, err := m.Listen(fmt.Sprint(":", c.Port), cm.ListenConfig{Conn: conn, Fallback: c.Fallback, Device: c.Device, TOS: c.DSCP.TrafficClass()})
	if errors.Is(err, cm.ErrAddrInUse) {
		err = fmt.Errorf("%w with -p, or see this one's listener in `gorxe conns --all`", err)
	}
	return l, err
}
