package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/gorxe/gorxe/internal/report"
)

// reportFiles are the files of --report and --junit. A command calls create before its
// run, so that a wrong name costs no run, and write after it.
type reportFiles struct{ page, junit reportFile }

type reportFile struct {
	path string
	file *os.File
}

func (r *reportFiles) pageFlag(cmd *cobra.Command) {
	cmd.Flags().StringVar(&r.page.path, "report", "", "write the verdict and a ladder to this HTML `file`")
}

func (r *reportFiles) flags(cmd *cobra.Command) {
	r.pageFlag(cmd)
	cmd.Flags().StringVar(&r.junit.path, "junit", "", "write the verdict to this JUnit XML `file`")
}

func (r *reportFiles) wanted() bool { return r.page.path != "" || r.junit.path != "" }

// create empties the files, so that no earlier run's verdict can pass for this one's.
func (r *reportFiles) create() error {
	err := r.page.create("--report")
	if err == nil {
		err = r.junit.create("--junit")
	}
	if page, junit := r.page.regular(), r.junit.regular(); page != nil && junit != nil && os.SameFile(page, junit) {
		err = usageError("--report and --junit name the same file")
	}
	if err != nil {
		r.discard()
	}
	return err
}

// createBeside is create for a command that has --pcap too.
func (r *reportFiles) createBeside(pcap string) error {
	if err := r.create(); err != nil {
		return err
	}
	capture, _ := os.Stat(pcap) // SameFile is false for nil
	if os.SameFile(capture, r.page.regular()) || os.SameFile(capture, r.junit.regular()) {
		return usageError("--pcap and a report name the same file")
	}
	return nil
}

func (f *reportFile) create(flag string) (err error) {
	switch {
	case f.path == "":
		return nil
	case f.path[0] == '-':
		return usageError(fmt.Sprintf("%s needs the name of a file, not %q", flag, f.path))
	case holdsOtherData(f.path): // the name was forgotten, and this is a capture or the program
		return usageError(fmt.Sprintf("%s would overwrite %s, which is no report; give %[1]s a file name of its own", flag, f.path))
	}
	if f.file, err = os.OpenFile(f.path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o666); err != nil {
		return fmt.Errorf("%s: %w", flag, err)
	}
	return nil
}

func holdsOtherData(path string) bool {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	var first [1]byte
	n, _ := file.Read(first[:])
	return n == 1 && first[0] != '<'
}

// regular describes the open file, unless its name is that of a link, a pipe or a device.
func (f *reportFile) regular() os.FileInfo {
	if info, err := os.Lstat(f.path); f.file != nil && err == nil && info.Mode().IsRegular() {
		return info
	}
	return nil
}

// discard removes the files, if they have not been written.
func (r *reportFiles) discard() {
	for _, f := range []*reportFile{&r.page, &r.junit} {
		remove := f.regular() != nil
		if _ = f.write(func(io.Writer) error { return nil }); remove {
			_ = os.Remove(f.path)
		}
	}
}

func (r *reportFiles) write(result *report.Report) error {
	return errors.Join(r.page.write(result.WriteHTML), r.junit.write(result.WriteJUnit))
}

func (f *reportFile) write(content func(io.Writer) error) error {
	file := f.file
	if f.file = nil; file == nil {
		return nil
	}
	return errors.Join(content(file), file.Close())
}

// newReport returns the report of this command line.
func (a *app) newReport(title string, cases ...report.Case) *report.Report {
	command := report.Command(append([]string{"gorxe"}, a.args...)...)
	return &report.Report{Title: title, Command: command, Version: buildVersion().Version, Cases: cases}
}

// writeVerdict writes the files, and the JSON for --json. That goes to standard error, since
// standard output is the command's.
func (a *app) writeVerdict(files *reportFiles, c report.Case) error {
	result := a.newReport(c.Name, c)
	if err := files.write(result); err != nil || !a.json {
		return err
	}
	return cmp.Or(printJSON(a.stderr, c.JSON()), printJSON(a.stderr, result.Summary()))
}
