//go:build !race

package link

func beforeSend()   {}
func afterReceive() {}
