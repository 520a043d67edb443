package tools

import (
	"cmp"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	codeBlock = regexp.MustCompile("(?s)```.*?```")
	heading   = regexp.MustCompile(`(?m)^#+ (.*)`)
	// What GitHub leaves out of a heading's anchor.
	punctuation  = regexp.MustCompile(`[^\w -]`)
	markdownLink = regexp.MustCompile(`\]\(([^:)#\s]*)#?([^:)\s]*)\)`)
	pageInCode   = regexp.MustCompile(`(docs/[\w-]+\.md)#?([\w-]*)`)
)

func hasAnchor(page []byte, anchor string) bool {
	return slices.ContainsFunc(heading.FindAllSubmatch(codeBlock.ReplaceAll(page, nil), -1), func(h [][]byte) bool {
		return strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(string(h[1])), ""), " ", "-") == anchor
	})
}

func TestLinksLeadSomewhere(t *testing.T) {
	root, links := os.DirFS(".."), 0
	check := func(from, to, anchor string) {
		links++
		page, _ := fs.ReadFile(root, to) // it may be a directory
		if _, err := fs.Stat(root, to); err != nil {
			t.Errorf("%s: %v", from, err)
		} else if anchor != "" && !hasAnchor(page, anchor) {
			t.Errorf("%s: %s has no heading %s", from, to, anchor)
		}
	}
	err := fs.WalkDir(root, ".", func(name string, _ fs.DirEntry, err error) error {
		var text []byte
		switch path.Ext(name) {
		case ".md":
			text, err = fs.ReadFile(root, name)
			for _, link := range markdownLink.FindAllStringSubmatch(codeBlock.ReplaceAllString(string(text), ""), -1) {
				check(name, path.Join(path.Dir(name), cmp.Or(link[1], path.Base(name))), link[2])
			}
		case ".go":
			text, err = fs.ReadFile(root, name)
			for _, link := range pageInCode.FindAllStringSubmatch(string(text), -1) {
				check(name, link[1], link[2])
			}
		}
		return err
	})
	if err != nil || links == 0 {
		t.Fatalf("found %d links: %v", links, err)
	}
}
