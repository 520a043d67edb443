#!/bin/sh
# Builds the echo service, and pulls the cable of the path that its client uses.
# Further arguments are for gorxe lab, such as --report run.html.
set -eu
ECHO=$(mktemp -d)/echo
export ECHO
trap 'rm -r "${ECHO%/*}"' EXIT
cc -Wall -Werror -g -pthread -o "$ECHO" "$(dirname "$0")/echo.c" -lrdmacm -libverbs

# shellcheck disable=SC2016 # the lab's shell expands them
gorxe lab --hosts server:2,client --strict --timeout 1m "$@" -- sh -ec '
	gorxe exec --host server -- "$ECHO" server &
	gorxe wait --host server listening 7472
	gorxe fault add --host server -i eth0 carrier-loss op=rc_send_only nth=20
	gorxe exec --host client -- "$ECHO" client 50 "$GORXE_ADDR_SERVER" "$GORXE_ADDR_SERVER_ETH1"'
