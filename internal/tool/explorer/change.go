package explorer

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// change is the difference between two answers of the health command.
type change struct {
	// lines has those that went, after "- ", and those that came, after "+ ".
	lines string
	// kind is equal for two leaks of the same things, although the second starts from higher counts.
	kind string
}

// shrunk reports whether lines have only gone and numbers only fallen.
func (c change) shrunk() bool { return !grown.MatchString(c.kind) }

var (
	number = regexp.MustCompile(`\b\d+\b`)
	grown  = regexp.MustCompile(`\+[ 1-9]`)
)

func compare(before, after health) change {
	const mostLines = 200
	var lines, kinds []string
	went := map[string][]string{} // by shape
	for _, line := range linesOnlyIn(before, after) {
		lines = append(lines, "- "+line+"\n")
		key := shape(line)
		went[key] = append(went[key], line)
	}
	for _, line := range linesOnlyIn(after, before) {
		lines = append(lines, "+ "+line+"\n")
		key := shape(line)
		if alike := went[key]; len(alike) > 0 {
			kinds, went[key] = append(kinds, growth(alike[0], line)), alike[1:]
		} else {
			kinds = append(kinds, "+ "+key)
		}
	}
	for key, unmatched := range went {
		if len(unmatched) > 0 {
			kinds = append(kinds, "- "+key)
		}
	}
	if len(lines) > mostLines {
		lines = append(lines[:mostLines], fmt.Sprintf("and %d more\n", len(lines)-mostLines))
	}
	return change{strings.Join(lines, ""), joinSet(kinds)}
}

// linesOnlyIn returns the lines of a that b lacks, or has less often.
func linesOnlyIn(a, b health) (only []string) {
	others := map[string]int{}
	for line := range strings.Lines(b.String()) {
		others[strings.TrimSpace(line)]++
	}
	for line := range strings.Lines(a.String()) {
		line = strings.TrimSpace(line)
		if others[line]--; others[line] < 0 {
			only = append(only, line)
		}
	}
	return only
}

// shape returns a line without its numbers.
func shape(line string) string { return number.ReplaceAllString(line, "N") }

// growth returns a line with each number's difference from the old line, which has the same shape.
func growth(old, line string) string {
	olds := number.FindAllString(old, -1)
	return number.ReplaceAllStringFunc(line, func(text string) string {
		if len(olds) == 0 { // the old line had an N in this place
			return text
		}
		was, _ := strconv.Atoi(olds[0]) // a number that is too long counts as the largest
		is, _ := strconv.Atoi(text)
		olds = olds[1:]
		return fmt.Sprintf("%+d", is-was)
	})
}
