package daemon

import "regexp"

// hexNumber also matches the four bytes of an ICRC.
var hexNumber = regexp.MustCompile(`0x[0-9a-f]+|\b(?:[0-9a-f]{2} ){3}[0-9a-f]{2}([,:])`)

// hideKeys blanks the keys, addresses and sequence numbers in the cause of a failure. They are all
// that guards one user's memory from another's packets.
func hideKeys(cause string) string { return hexNumber.ReplaceAllString(cause, "(hidden)$1") }

// redact returns the cause of a failure, as far as the client may see it.
func (env Env) redact(cause string) string {
	if env.Client.IsOwner() {
		return cause
	}
	return hideKeys(cause)
}
