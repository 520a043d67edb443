package rsocket

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"math/big"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/gorxe/gorxe/rxetest"
)

// selfSigned returns both ends' settings for the name "server".
func selfSigned(t *testing.T) (client, server *tls.Config) {
	public, key, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), DNSNames: []string{"server"}, NotAfter: time.Now().AddDate(1, 0, 0)}
	der, err := x509.CreateCertificate(nil, template, template, public, key)
	if err != nil {
		t.Fatal(err)
	}
	cert, _ := x509.ParseCertificate(der)
	roots := x509.NewCertPool()
	roots.AddCert(cert)
	return &tls.Config{RootCAs: roots, CurvePreferences: []tls.CurveID{tls.X25519}},
		&tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}
}

// Neither end has a timeout of its own, so only the connection can end a wait for a peer that is gone.
func TestHTTPSPassesExplore(t *testing.T) {
	clientTLS, serverTLS := selfSigned(t)
	cfg, body := Config{Buffer: 4096}, noise(3000) // so that offers are among the packets
	report := rxetest.Explore(t, func(t rxetest.T, n *rxetest.Network) {
		w := newWorld(t, n)
		server := &http.Server{ErrorLog: log.New(io.Discard, "", 0), Handler: http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
			got, _ := io.ReadAll(r.Body)
			out.Write(got)
		})}
		l := tls.NewListener(w.listen(cfg), serverTLS)
		w.server.Go(func(context.Context) { server.Serve(l) })

		transport := &http.Transport{TLSClientConfig: clientTLS, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return cfg.Dial(ctx, w.client.CM(), w.address())
		}}
		var got []byte
		response, err := (&http.Client{Transport: transport}).Post("https://server"+port, "", bytes.NewReader(body))
		if err == nil {
			got, err = io.ReadAll(response.Body)
			response.Body.Close()
		}
		if err != nil && !n.Disrupted() || err == nil && !bytes.Equal(got, body) {
			t.Errorf("got %d bytes and %v", len(got), err)
		}
		transport.CloseIdleConnections()
		w.must(server.Shutdown(t.Context()))
	})
	if report.Cases < 100 {
		t.Errorf("only %v", report)
	}
}
