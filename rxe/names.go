package rxe

import "fmt"

// nameOf returns the name of a constant.
func nameOf[T ~uint8](names map[T]string, value T) string {
	if name, ok := names[value]; ok {
		return name
	}
	return fmt.Sprintf("UNKNOWN(%d)", uint8(value))
}

// flagNames returns names[i] for each bit i that is set.
func flagNames(set uint32, names []string) []string {
	var list []string
	for i := range 32 {
		switch {
		case set&(1<<i) == 0:
		case i < len(names) && names[i] != "":
			list = append(list, names[i])
		default:
			list = append(list, fmt.Sprintf("%#x", uint32(1)<<i))
		}
	}
	return list
}
