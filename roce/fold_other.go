//go:build !amd64 || purego

package roce

// foldBlocks leaves all the work to hash/crc32.
func foldBlocks([]uint64, []byte, int) (done int) { return 0 }
