# Shared by the scripts that fill ${XDG_CACHE_HOME:-~/.cache}/gorxe. They install nothing.
# shellcheck shell=bash

cache=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}/gorxe")
apt=(-o "APT::Sandbox::User=$(id -un)")

die() { echo "${0##*/}: $*" >&2; exit 125; }

# use_suite SUITE DIR [deb-src] points $apt at SUITE on this machine's Debian mirror. The package
# lists go to DIR, so the machine's own apt never sees the suite.
use_suite() {
	local mirror
	# shellcheck disable=SC2016 # apt expands it
	mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
	[[ $mirror ]] || die "apt knows no Debian mirror; run apt-get update"
	mkdir -p "$2"/{lists/partial,empty}
	echo "${3-deb} [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >"$2/sources.list"
	apt+=(-o "Dir::Etc::SourceList=$2/sources.list" -o "Dir::Etc::SourceParts=$2/empty"
		-o "Dir::State::Lists=$2/lists" -o "Dir::Cache=$2" -o Acquire::Languages=none)
	apt-get -qq "${apt[@]}" update >&2 || die "cannot read the package list of $1 from $mirror"
}

# unpack PACKAGE... unpacks Debian packages into the current directory.
unpack() {
	local deb
	apt-get -qq "${apt[@]}" download "$@" >&2 ||
		die "cannot download $*; run apt-get update, then try again outside any network namespace"
	for deb in *.deb; do dpkg-deb -x "$deb" .; done
	rm -- *.deb
}

# unpack_with_dependencies PACKAGE... unpacks all that they need too. With an empty status
# file, apt lists every dependency.
unpack_with_dependencies() {
	local packages
	packages=$(apt-get -s "${apt[@]}" -o Dir::State::status=/dev/null install --no-install-recommends "$@" |
		awk '$1 == "Inst" { print $2 }')
	# shellcheck disable=SC2086 # one word each
	unpack $packages
}

# fill DIR COMMAND runs COMMAND in an empty directory that then becomes DIR, unless DIR exists.
fill() {
	mkdir -p "${1%/*}"
	{
		flock 9
		if [[ ! -d $1 ]]; then
			echo "${0##*/}: preparing $1" >&2
			rm -rf "$1.new"
			mkdir "$1.new"
			(cd "$1.new"; "$2" >&2)
			mv "$1.new" "$1"
		fi
	} 9>"$1.lock"
}
