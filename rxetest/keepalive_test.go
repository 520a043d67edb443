package rxetest_test

import (
	"errors"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gorxe/gorxe/cm"
	"github.com/gorxe/gorxe/rxetest"
)

func connected(t rxetest.T, net *rxetest.Network, cfg cm.ConnConfig) (*cm.Conn, *rxetest.Host) {
	client, server := net.AddHost("client"), net.AddHost("server")
	serve(t, server)
	conn := must(client.CM().Dial(t.Context(), "server:7174", cfg))
	t.Cleanup(func() { conn.Close() })
	return conn, server
}

func TestAnIdleConnectionNoticesACrash(t *testing.T) {
	everywhere(t, func(t rxetest.T, net *rxetest.Network) {
		conn, server := connected(t, net, cm.ConnConfig{KeepAlive: 10 * time.Millisecond})
		server.Restart()
		if <-conn.Done(); !errors.Is(conn.Err(), syscall.ETIMEDOUT) {
			t.Errorf("it ended with %v", conn.Err())
		}
	})
}

func TestKeepAlivesAreNoCases(t *testing.T) {
	packets := func(idle time.Duration) int {
		return rxetest.Survey(t, func(t rxetest.T, net *rxetest.Network) {
			connected(t, net, cm.ConnConfig{})
			time.Sleep(idle)
		}, rxetest.Faults(rxetest.Duplicate)).Packets
	}
	if short, long := packets(time.Second), packets(5*time.Minute+time.Second); short != long {
		t.Errorf("%d packets, and %d after a pause", short, long)
	}
}

func TestKeepAlivesStayOffTheLadder(t *testing.T) {
	if isChild() {
		virtual(t, func(t rxetest.T, net *rxetest.Network) {
			connected(t, net, cm.ConnConfig{})
			time.Sleep(time.Hour + time.Second) // between two, or one might meet the closed QP
			t.Error("on purpose")
		})
		return
	}
	t.Parallel()
	if out, _ := child(t, "-test.run=^"+t.Name()+"$"); !strings.Contains(out, "CM REQ") || strings.Contains(out, "WRITE") {
		t.Error(out)
	}
}

func TestKeepAlivesHideNoDeadlock(t *testing.T) {
	if isChild() {
		virtual(t, func(t rxetest.T, net *rxetest.Network) {
			conn, _ := connected(t, net, cm.ConnConfig{})
			<-conn.Done()
		})
		return
	}
	t.Parallel()
	if out, _ := child(t, "-test.run=^"+t.Name()+"$"); !strings.Contains(out, "deadlock: all goroutines in bubble are blocked") {
		t.Error(out)
	}
}
