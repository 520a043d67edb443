//go:build !amd64 || purego

package roce

// foldBlocks leaves all the work to hash/crc32.
func foldBlocks([]uint64, []byte, int, []byte) (done int) { return 0 }

func foldFills(int) bool { return false }
