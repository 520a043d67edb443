package main

import (
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/gorxe/gorxe/internal/daemon"
	"github.com/gorxe/gorxe/internal/tool/perf"
	"github.com/gorxe/gorxe/internal/tool/ping"
)

// jsonKeys returns the keys of T's fields, as a cell of a table.
func jsonKeys[T any]() string {
	var keys []string
	for _, field := range reflect.VisibleFields(reflect.TypeFor[T]()) {
		if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); key != "" {
			keys = append(keys, "`"+key+"`")
		}
	}
	return "| " + strings.Join(keys, ", ") + " |"
}

// Scripts depend on the keys, so none may change unnoticed.
func TestJSONKeysAreAsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/json.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, keys := range []string{
		jsonKeys[daemon.Status](), jsonKeys[daemon.DeviceStatus](), jsonKeys[daemon.GID](), jsonKeys[daemon.QP](), jsonKeys[daemon.Conn](),
		jsonKeys[daemon.Stats](), jsonKeys[captureSummary](),
		jsonKeys[ping.Event](), jsonKeys[ping.Summary](), jsonKeys[ping.ServerEvent](), jsonKeys[ping.ServerSummary](),
		jsonKeys[perf.Result](), jsonKeys[perf.ServerEvent](), jsonKeys[perf.ServerSummary](),
	} {
		if !strings.Contains(string(page), keys) {
			t.Errorf("docs/json.md has no row with %s", keys)
		}
	}
}
