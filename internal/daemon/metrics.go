package daemon

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/gorxe/gorxe/internal/attach"
)

const (
	maxScrapers   = 32
	maxStates     = 64
	scrapeTimeout = 10 * time.Second
)

func (d *Daemon) serveMetrics() error {
	listener, err := net.Listen("tcp", d.cfg.Metrics)
	if err != nil {
		return fmt.Errorf("cannot serve metrics: %w; give a free address such as 127.0.0.1:9791", err)
	}
	d.metrics = listener.Addr().String()
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{d}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	server := &http.Server{
		Handler: mux, ReadTimeout: scrapeTimeout, WriteTimeout: scrapeTimeout, MaxHeaderBytes: 16 << 10,
		ErrorLog: slog.NewLogLogger(d.log.Handler(), slog.LevelDebug),
	}
	d.workers.Go(func() { _ = server.Serve(netutil.LimitListener(listener, maxScrapers)) }) // It ends only by Close.
	d.workers.Go(func() {
		<-d.ctx.Done()
		server.Close()
	})
	d.log.Info("serving metrics", "url", "http://"+d.metrics+"/metrics")
	return nil
}

// collector reads the daemon's counters when it is scraped, so metrics cost the
// data path nothing.
type collector struct{ *Daemon }

// Describe sends nothing, which makes the collector an unchecked one.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(ch chan<- prometheus.Metric) {
	out := samples{ch: ch}
	stats := c.stats(c.ctx, c.slots)
	for i, s := range c.slots {
		device := samples{ch, prometheus.Labels{"device": s.name}}
		device.port(s.fullStatus(c.ctx))
		device.counters(stats.Devices[i])
	}
	states := map[string]uint64{attach.StateEstablished: 0, attach.StateListen: 0}
	for _, conn := range conns(c.ctx, c.slots) {
		// A client chooses its words, and must not add labels without end.
		if _, known := states[conn.State]; conn.State != StateSilent && (known || len(states) < maxStates) {
			states[conn.State]++
		}
	}
	out.each("connections", "Connection manager IDs.", "state", states)
	out.each("cm_messages_total", "Connection manager messages.", "direction",
		map[string]uint64{"sent": stats.CM.Sent, "received": stats.CM.Received})
	out.one("cm_repeated_total", "Connection manager messages sent again for lack of an answer.", stats.CM.Repeated)
	out.each("cm_drops_total", "Connection manager messages and handshakes that were discarded.", "reason", map[string]uint64{
		"malformed": stats.CM.Malformed, "shed": stats.CM.Shed, "backlog_full": stats.CM.BacklogFull, "evicted": stats.CM.Evicted,
	})
}

// samples sends metrics with some labels in common. A name that ends in _total
// is a counter, and any other a gauge.
type samples struct {
	ch     chan<- prometheus.Metric
	labels prometheus.Labels
}

func (s samples) send(name, help string, value uint64, labels, values []string) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	// It fails for an interface whose name is not UTF-8, which is then left out.
	if m, err := prometheus.NewConstMetric(prometheus.NewDesc("gorxe_"+name, help, labels, s.labels), kind, float64(value), values...); err == nil {
		s.ch <- m
	}
}

func (s samples) one(name, help string, value uint64) { s.send(name, help, value, nil, nil) }

func (s samples) each(name, help, label string, values map[string]uint64) {
	for key, value := range values {
		s.send(name, help, value, []string{label}, []string{key})
	}
}

func (s samples) port(status DeviceStatus) {
	var up uint64
	if status.State == stateActive {
		up = 1
	}
	s.each("port_up", "Whether the port is active.", "netdev", map[string]uint64{status.Netdev: up})
	s.one("port_mtu_bytes", "The largest payload of a packet.", uint64(status.MTU))
	s.one("qps", "Open queue pairs.", uint64(status.QPs))
	programs := map[string]uint64{"answering": 0, "silent": 0}
	for _, p := range status.Programs {
		if p.Silent {
			programs["silent"]++
		} else {
			programs["answering"]++
		}
	}
	s.each("programs", "Programs that share the device.", "state", programs)
	s.one("fault_rules", "Fault rules in place.", uint64(status.Faults))
}

func (s samples) counters(c DeviceStats) {
	both := func(name, help string, sent, received uint64) {
		s.each(name, help, "direction", map[string]uint64{"sent": sent, "received": received})
	}
	both("packets_total", "RoCEv2 packets.", c.PacketsSent, c.PacketsReceived)
	both("bytes_total", "Bytes from the BTH to the ICRC.", c.BytesSent, c.BytesReceived)
	both("seq_naks_total", "NAKs for a missing packet.", c.SeqNaksSent, c.SeqNaksReceived)
	both("rnr_naks_total", "NAKs for a missing receive.", c.RNRNaksSent, c.RNRNaksReceived)
	both("cnps_total", "Congestion notifications.", c.CNPsSent, c.CNPsReceived)
	s.one("retransmits_total", "Packets sent again after a NAK or a timeout.", c.Retransmits)
	s.one("probes_total", "Packets sent again ahead of the timeout.", c.Probes)
	s.one("timeouts_total", "Acknowledgements that did not come in time.", c.Timeouts)
	s.one("retries_exceeded_total", "Requests that failed for lack of an answer.", c.RetriesExceeded)
	s.one("rnr_retries_exceeded_total", "Requests that failed for lack of a receive.", c.RNRRetriesExceeded)
	drops := map[string]uint64{}
	for _, drop := range c.Drops {
		drops[drop.Reason] = drop.Count
	}
	s.each("drops_total", "Packets that were discarded.", "reason", drops)
}
