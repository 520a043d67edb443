//go:build interop && linux

package interop

import "testing"

func TestExecReports(t *testing.T) {
	h := newExecHost(t, "rping")
	const files, show = "--report run.html --junit run.xml ", "; status=$?; cat run.html run.xml; exit $status"
	t.Run("a column for each process", func(t *testing.T) {
		h.run(t, underExec(files+"--json --fault 'drop op=read_request count=1'", execRping)+`
			test $(grep -o '<span><b>rping\[[0-9]*\]</b>localhost</span>' run.html | wc -l) = 2
			! grep -c 'class="packet [a-z]* self' run.html || exit 1`+show,
			"<b>READ_REQUEST</b>", "lost on the way", "drop op=read_request count=1", `failures="0"`, `"lost":1,`, `{"type":"summary","outcome":"passed"`)
	})
	t.Run("the checker's error", func(t *testing.T) {
		h.expect(t, 1, "set +e; gorxe exec --check "+files+"-- exec_user stale-flush"+show,
			"the checker found 1 error", "<b>completion-after-destroy</b>", `failures="1"`, ">gorxe exec --check "+files+"-- exec_user stale-flush</pre>")
	})
	t.Run("a program that does not start", func(t *testing.T) {
		h.expect(t, 127, "set +e; gorxe exec "+files+"-- no-such-program"+show, "<title>failed: no-such-program", `failures="1"`)
	})
}
