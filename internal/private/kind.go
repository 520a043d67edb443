package private

// ErrorKind returns an error for [errors.Is] that has its own words, and is also std:
// the error by which the standard library reports the same thing.
func ErrorKind(text string, std error) error { return &errorKind{text, std} }

type errorKind struct {
	text string
	std  error
}

func (e *errorKind) Error() string { return e.text }
func (e *errorKind) Unwrap() error { return e.std }
