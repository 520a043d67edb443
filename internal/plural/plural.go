// Package plural counts things in English.
package plural

import "fmt"

// Count returns a number and its noun, such as "1 packet" or "2 packets".
func Count[N int | uint64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}
