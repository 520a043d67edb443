//go:build interop && linux

package interop

// knownDifferences are all that [TestExecDifferential] allows. Each must occur.
var knownDifferences = []knownDifference{
	{"Size of the GID table", `query_port: Linux gids=1024, gorxe gids=\d+`, false},
	{"Queue of no entries", `(create|query)_qp.*: Linux (send|recv)_wr=0, gorxe \w+=1`, false},
	{"`srq_limit` in `ibv_create_srq`", `query_srq: Linux limit=\d+, gorxe limit=0`, true},
	{"SRQ limit and size in one call", `modify_srq mask=3 .*: Linux (ok, gorxe EINVAL|EINVAL, gorxe ok)`, true},
	{"Modify without `IBV_QP_STATE`", `modify_qp .* flipped=0x1( .*)?: Linux ok, gorxe EINVAL`, true},
	{"Path that cannot work", `(modify_qp|create_ah) .*(path_mtu=0|path=(other_family|zero_gid|group_gid)): Linux ok, gorxe EINVAL`, true},
	{"`cur_qp_state` in a modify", `modify_qp .* cur_qp_state=\d: Linux ok, gorxe EINVAL`, true},

	{"GRH flag", `received (RC|UC) .*: Linux grh=1, gorxe grh=0`, false},
	{"Completion flag of a SEND with invalidate", `received RC SEND_INV .*: Linux flags=0x4, gorxe flags=0x8`, false},
	{"Status of a request that cannot be sent", `sent .*: Linux WR_FLUSH_ERR, gorxe LOC_(PROT|QP_OP)_ERR`, false},
	{"Send error on UC, UD or QP1", `after U[CD] .*: Linux sender=ERR, gorxe sender=SQE`, false},
	{"Request with a bad local buffer", `\w+ .* fault=(bad_lkey|foreign_lkey|local_range|read_only_local) .*: ` +
		`Linux (\w+_memory=\w+, gorxe \w+_memory=\w+|srq_limit=1, gorxe srq_limit=0|REM_INV_REQ_ERR, gorxe LOC_PROT_ERR)`, true},
	{"SEND larger than the receive", `sent RC .* fault=short_receive .*: Linux REM_OP_ERR, gorxe REM_INV_REQ_ERR`, false},
	{"SEND larger than the receive", `received .* fault=short_receive .*: Linux LOC_QP_OP_ERR, gorxe LOC_LEN_ERR`, false},
	{"Datagram too long for an SRQ's receive", `received UD .* fault=short_receive .* srq=1: Linux REM_INV_REQ_ERR, gorxe nothing`, true},
	{"Receive with a bad key", `received .* fault=bad_receive_key .*: Linux LOC_QP_OP_ERR, gorxe LOC_PROT_ERR`, false},
	{"SEND that invalidates a bad key", `sent RC SEND_INV .*: Linux SUCCESS, gorxe REM_ACCESS_ERR`, false},
	{"SEND that invalidates a bad key", `received RC SEND_INV .*: Linux REM_INV_REQ_ERR, gorxe LOC_ACCESS_ERR`, false},
	{"SEND that invalidates a bad key", `after RC SEND_INV .*: Linux sender=RTS, gorxe sender=ERR`, false},
	{"Receive of a refused WRITE with immediate data", `received RC WRITE_IMM .*: Linux REM_ACCESS_ERR, gorxe LOC_ACCESS_ERR`, false},
	{"Failed completions", `after .*: Linux notified=0, gorxe notified=1`, false},
	{"COMM_EST, QP_FATAL, QP_REQ_ERR, QP_ACCESS_ERR", `after RC .*: Linux qp_errors=0, gorxe qp_errors=1`, false},

	{"Scope of a link-local address", `.*: Linux (src|dst)=(unscoped6|wrong_scope6):\w+, gorxe \w+=link6:\w+`, false},
	{"Loopback or wildcard address as the peer", `event (ADDR|ROUTE)_RESOLVED: Linux (dst=any[46]:\d+|[sd]gid=(any|loop)[46]:0|src=other:\w+|hop_limit=0), gorxe .*`, true},
	{"Loopback or wildcard address as the peer", `resolve_route .*: Linux ENODEV, gorxe ok`, true},
	{"Loopback address as the source", `resolve_addr .*( from=loop[46]:\d+|bound from=\S+) to=(own[46]|link6|unscoped6|wrong_scope6): Linux ok, gorxe EINVAL`, true},
	{"ACK timeout above 31", `set_option .* name=3 size=1 value=32: Linux ok, gorxe EINVAL`, true},
	{"Multicast", `join_multicast .* group6: Linux ENOTSUPP, gorxe (ok|EINVAL)`, true},
	{"Joining a group twice, or one of the other IP version", `join_multicast .* \w*group4: Linux ok, gorxe (EADDRINUSE|EINVAL)`, true},
}
