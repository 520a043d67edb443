//go:build !linux

package main

func foregroundGroup() int { return 0 }
