// Package nldev answers RDMA netlink requests about devices, ports, resources and
// counters, as libibverbs, librdmacm and iproute2's rdma send them. It does no I/O.
package nldev
