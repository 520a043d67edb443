package main

import (
	"log/slog"
	"sync"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/rxe/link"
)

// linkFlag adds --link to a command that opens an interface.
func (a *app) linkFlag(cmd *cobra.Command) {
	a.link = link.KindAuto.String()
	choiceFlag(cmd, &a.link, "link", "the sockets to use: packet needs CAP_NET_RAW, udp no privilege, and auto takes the first that it can",
		link.KindAuto.String(), link.KindPacket.String(), link.KindUDP.String())
}

// linkConfig is what --link asks for. The link's warnings go to standard error, each once
// however often it is opened.
func (a *app) linkConfig() link.Config {
	cfg := link.Config{Logger: slog.New(lineLog{w: a.stderr, prefix: "gorxe", said: new(sync.Map)})}
	_ = cfg.Kind.UnmarshalText([]byte(a.link)) // The flag takes no other word.
	return cfg
}
