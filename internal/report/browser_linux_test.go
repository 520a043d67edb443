package report

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/gorxe/gorxe/internal/netns/netnstest"
)

// browser is a tab of headless Chromium, driven by the DevTools protocol over two pipes.
type browser struct {
	t        *testing.T
	commands *os.File
	answers  *bufio.Reader
	session  string
	id       int
}

func startBrowser(t *testing.T) *browser {
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update",
		"--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe", "--user-data-dir=" + t.TempDir(),
	}
	if os.Geteuid() == 0 { // it refuses to start otherwise
		args = append(args, "--no-sandbox")
	}
	cmd := exec.Command(netnstest.Tool(t, "chromium"), args...)
	in, commands, err := os.Pipe()
	netnstest.Must(t, err)
	defer in.Close()
	answers, out, err := os.Pipe()
	netnstest.Must(t, err)
	defer out.Close()
	var log bytes.Buffer
	cmd.ExtraFiles, cmd.Stderr, cmd.SysProcAttr = []*os.File{in, out}, &log, &syscall.SysProcAttr{Setpgid: true}
	cmd.WaitDelay = 10 * time.Second
	netnstest.Must(t, cmd.Start())
	b := &browser{t: t, commands: commands, answers: bufio.NewReader(answers)}
	t.Cleanup(func() {
		syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		cmd.Wait()
		commands.Close()
		answers.Close()
		if t.Failed() && b.session == "" { // it never started
			t.Log(&log)
		}
	})
	answers.SetReadDeadline(time.Now().Add(5 * time.Minute))
	target := b.call("Target.createTarget", `{"url": "about:blank"}`).TargetID
	b.session = b.call("Target.attachToTarget", fmt.Sprintf(`{"targetId": %q, "flatten": true}`, target)).SessionID
	b.call("Page.enable", "{}")
	return b
}

type message struct {
	ID     int
	Method string
	Error  json.RawMessage
	Result result
}

type result struct {
	TargetID, SessionID string
	Result              struct{ Value string }
	ExceptionDetails    json.RawMessage
}

func (b *browser) send(method, params string) {
	session := ""
	if b.id++; b.session != "" {
		session = fmt.Sprintf(`"sessionId": %q, `, b.session)
	}
	fmt.Fprintf(b.commands, "{%s\"id\": %d, \"method\": %q, \"params\": %s}\x00", session, b.id, method, params)
}

func (b *browser) await(match func(message) bool) result {
	for {
		var m message
		text, err := b.answers.ReadBytes(0)
		if err == nil {
			err = json.Unmarshal(text[:len(text)-1], &m)
		}
		if err != nil || m.Error != nil || m.Result.ExceptionDetails != nil {
			b.t.Fatalf("Chromium said %s: %v", text, err)
		}
		if match(m) {
			return m.Result
		}
	}
}

func (b *browser) call(method, params string) result {
	b.send(method, params)
	return b.await(func(m message) bool { return m.ID == b.id })
}

func (b *browser) eval(script string) string {
	quoted := jsString("String((0, eval)(" + jsString(script) + "))")
	return b.call("Runtime.evaluate", fmt.Sprintf(`{"expression": %s, "allowUnsafeEvalBlockedByCSP": true}`, quoted)).Result.Value
}

func jsString(s string) string {
	quoted, _ := json.Marshal(s)
	return string(quoted)
}

func (b *browser) open(page []byte) {
	path := filepath.Join(b.t.TempDir(), "page.html")
	netnstest.Must(b.t, os.WriteFile(path, page, 0o600))
	b.send("Page.navigate", fmt.Sprintf(`{"url": %q}`, "file://"+path))
	for loaded := false; !loaded; loaded = b.eval(`location.pathname`) == path {
		b.await(func(m message) bool { return m.Method == "Page.loadEventFired" })
	}
	b.eval(`
		var one = s => document.querySelector(s);
		var shown = s => [...document.querySelectorAll(s)].filter(e => e.checkVisibility());
		var choose = i => { one("select").selectedIndex = i; one("select").dispatchEvent(new Event("change", {bubbles: true})); };
		var middle = e => { const r = e.getBoundingClientRect(); return r.left + r.width / 2; };`)
}

func (b *browser) resize(width int) {
	b.call("Emulation.setDeviceMetricsOverride", fmt.Sprintf(`{"width": %d, "height": 800, "deviceScaleFactor": 1, "mobile": false}`, width))
}

func (b *browser) expect(script, want string) {
	b.t.Helper()
	if got := b.eval(script); got != want {
		b.t.Errorf("%s\ngives %q, want %q", script, got, want)
	}
}

func TestThePageInABrowser(t *testing.T) {
	b := startBrowser(t)
	b.open(html(t, twoConnections()))
	const fits = `document.documentElement.scrollWidth <= document.documentElement.clientWidth`

	// The verdict and the failure come first, and the command last.
	b.expect(`one("h1").innerText`, "FAILED a run")
	b.expect(`one(".card").innerText.replace(/\s+/g, " ")`, "FIRST FAILURE 192.0.2.2 answered PSN 0x1 with NAK remote access error: "+
		"the key, the address range or the access rights are wrong 1.000102 s · b Before it, at 0.000099 s · b: drop count=1")
	b.expect(`one("main").innerText.includes("a: waits in rdma_get_cm_event")`, "true")
	b.expect(`document.body.innerText.trim().split("\n").pop()`, "gorxe again")

	// Arrows join the lifelines, and nothing is wider than the window.
	for _, width := range []int{360, 1300} {
		b.resize(width)
		b.expect(fits, "true")
		b.expect(`{ const r = one(".failure i").getBoundingClientRect(), [a, c] = shown(".head .lanes span").map(middle);
			Math.abs(r.left - a) < 2 && Math.abs(r.right - c) < 2 && r.width > 100 }`, "true")
	}
	b.expect(`shown(".failure.back .lanes, .lost:not(.back) .lanes, .pause").map(e => e.innerText)`, "SEND,1 s later,NAK")

	// Healthy traffic and minor events are folded until they are asked for.
	b.expect(`shown(".fold > summary i").map(e => e.innerText).join("; ")`, "86 packets, 344 B in 85 µs; 88 packets, 352 B in 87 µs")
	b.expect(`shown(".packet").length`, "29")
	b.expect(`one(".fold > summary").click(); shown(".packet").length`, "115")
	b.expect(`[shown(".detail").length, (one("input").click(), shown(".detail").length)]`, "0,1")

	// The filter keeps one connection, and what concerns all. A link undoes it.
	b.expect(`choose(2); shown(".packet, .fold, .milestone").map(e => e.querySelector("b").innerText)`, "fault,SEND,SEND,NAK,waiting")
	b.expect(`choose(1); shown(".failure").length`, "0")
	b.expect(`one(".card a").click(); shown(":target.failure").length`, "1")

	b.expect(`shown("dl").length`, "0")
	b.expect(`one(".failure summary").click(); shown("dl").pop().innerText.replace(/\s+/g, " ")`, "AETH Syndrome NAK remote access error (0x62) MSN 0")

	for scheme, want := range map[string]string{"light": "true", "dark": "false"} {
		b.call("Emulation.setEmulatedMedia", fmt.Sprintf(`{"features": [{"name": "prefers-color-scheme", "value": %q}]}`, scheme))
		b.expect(`{ const s = getComputedStyle(document.body), red = c => +c.match(/\d+/); red(s.backgroundColor) > red(s.color) }`, want)
	}

	// Text stays text.
	var page bytes.Buffer
	netnstest.Must(t, hostileReport().WriteHTML(&page))
	b.open(page.Bytes())
	b.expect(`[document.scripts.length, document.querySelectorAll("img, [onerror], [a], [src]").length]`, "1,0")
	b.expect(`/[\x00\x1b\u202e]/.test(document.documentElement.outerHTML)`, "false")
	b.expect(`one("footer pre").innerText`, hostile[:len(hostile)-9]+`\x00\x1b[2J\u202e`+"\ufffd")
	b.resize(360)
	b.expect(fits, "true")

	long := html(t, aMillionPackets())
	b.open(long)
	b.expect(`shown(".facts b")[2].innerText`, "1,000,000")
	b.expect(`shown("*").length < 25000`, "true")
	if t.Logf("a million packets make a page of %d bytes", len(long)); len(long) > 5e6 {
		t.Error("that is over 5 MB")
	}
}
