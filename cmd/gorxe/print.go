package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/gorxe/gorxe/internal/escape"
)

// printJSON writes v as one line, with JSON's escapes for whatever could steer a terminal.
func printJSON[T any](w io.Writer, v T) error {
	var text strings.Builder
	enc := json.NewEncoder(&text)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(v); err != nil {
		return err
	}
	// The encoder escapes the controls below the space, but not DEL, C1 or those of
	// text direction. They occur only in strings.
	line := make([]byte, 0, text.Len())
	for _, r := range text.String() {
		if r < 0x7f || strconv.IsPrint(r) {
			line = utf8.AppendRune(line, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			line = fmt.Appendf(line, `\u%04x`, unit)
		}
	}
	_, err := w.Write(line)
	return err
}

// printTable writes a line for each row, in columns under a heading. heading
// and the result of cells have one string for each column.
func printTable[T any](w io.Writer, heading []string, rows []T, cells func(T) []string) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, strings.Join(heading, "\t"))
	for _, row := range rows {
		line := cells(row)
		for i, cell := range line {
			if line[i] = printable(cell); cell == "" {
				line[i] = "-"
			}
		}
		fmt.Fprintln(table, strings.Join(line, "\t"))
	}
	return table.Flush()
}

// printable escapes whatever in s could steer a terminal.
func printable(s string) string { return escape.Line(s) }
