package rxe_test

import (
	"go/ast"
	"go/doc"
	"go/doc/comment"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// On a terminal, go doc shows comments and no Example functions. So the main types have
// a few lines in their comments, and those must be lines of an example that is compiled and run.
func TestCodeInCommentsComesFromExamples(t *testing.T) {
	for _, dir := range []string{".", "link", "fault", "../cm", "../rxetest", "../gidtable", "../roce"} {
		var files []*ast.File
		fset, examples, checked := token.NewFileSet(), "", 0
		for _, name := range must(filepath.Glob(dir + "/*.go")) {
			if filepath.Base(name) == "example_test.go" {
				examples = string(must(os.ReadFile(name)))
			} else if !strings.HasSuffix(name, "_test.go") {
				files = append(files, must(parser.ParseFile(fset, name, nil, parser.ParseComments)))
			}
		}
		pkg := must(doc.NewFromFiles(fset, files, dir))
		for _, typ := range pkg.Types {
			for _, block := range pkg.Parser().Parse(typ.Doc).Content {
				code, isCode := block.(*comment.Code)
				if !isCode || !strings.Contains(code.Text, ":=") {
					continue
				}
				checked++
				for line := range strings.Lines(code.Text) {
					if line = strings.TrimSpace(line); line != "..." && !strings.Contains(examples, "\t"+line+"\n") {
						t.Errorf("no example has this line of %s.%s's comment: %s", pkg.Name, typ.Name, line)
					}
				}
			}
		}
		if checked == 0 {
			t.Errorf("no type of %s shows code", pkg.Name)
		}
	}
}
