#!/bin/sh -e
# For gorxe explore --hosts server,client: tgt serves a disk over iSER, and gorxe probe reads it.
dir=$(mktemp -d) iqn=iqn.2026-01.org.example:test
trap 'rm -r "$dir"' EXIT
export TGT_IPC_SOCKET="$dir/socket"
truncate -s 1M "$dir/disk"
gorxe exec --host server -- tgtd -f --iser pool_sz_mb=16 &
gorxe wait --host server listening rdma:3260
adm="tgtadm --lld iser --tid 1"
until $adm --op new --mode target -T $iqn; do sleep 0.1; done
$adm --op new --mode logicalunit --lun 1 -b "$dir/disk"
$adm --op bind --mode target -I ALL
$adm --op bind --mode target -Q $iqn.host
gorxe probe iser --host client --timeout 30s --target $iqn --initiator $iqn.host "$GORXE_ADDR_SERVER"
