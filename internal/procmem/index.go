package procmem

import "math/rand/v2"

// index finds the regions that overlap a span, in a time that grows with the logarithm
// of their number. It is an interval tree, balanced as a treap.
type index struct {
	root  *node
	added uint64
}

type node struct {
	span
	region      *Region
	serial      uint64 // orders nodes with the same start
	priority    uint64 // no child's is higher
	maxEnd      uint64 // of the node and all below it
	left, right *node
}

func (n *node) before(o *node) bool {
	return n.start < o.start || n.start == o.start && n.serial < o.serial
}

func (n *node) update() *node {
	n.maxEnd = n.end
	for _, child := range [...]*node{n.left, n.right} {
		if child != nil {
			n.maxEnd = max(n.maxEnd, child.maxEnd)
		}
	}
	return n
}

func (x *index) add(where span, r *Region) *node {
	x.added++
	n := &node{span: where, region: r, serial: x.added, priority: rand.Uint64(), maxEnd: where.end}
	low, high := split(x.root, n)
	x.root = join(join(low, n), high)
	return n
}

func (x *index) remove(n *node) { x.root = join(split(x.root, n)) }

// split returns the nodes of a tree that come before at, and those that come after it.
func split(tree, at *node) (low, high *node) {
	switch {
	case tree == nil:
		return nil, nil
	case tree == at:
		return tree.left, tree.right
	case tree.before(at):
		tree.right, high = split(tree.right, at)
		return tree.update(), high
	}
	low, tree.left = split(tree.left, at)
	return low, tree.update()
}

// join makes one tree of two. All of low comes before all of high.
func join(low, high *node) *node {
	switch {
	case low == nil:
		return high
	case high == nil:
		return low
	case low.priority > high.priority:
		low.right = join(low.right, high)
		return low.update()
	}
	high.left = join(low, high.left)
	return high.update()
}

// each calls visit for the regions below n that overlap where, and reports whether all those calls returned true.
func (n *node) each(where span, visit func(*Region) bool) bool {
	if n == nil || n.maxEnd <= where.start {
		return true
	}
	return n.left.each(where, visit) &&
		(n.start >= where.end || (!n.overlaps(where) || visit(n.region)) && n.right.each(where, visit))
}
