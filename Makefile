GOLANGCI_LINT_VERSION := 2.12.2

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gorxe

# How long `make fuzz` runs each target, and of which packages.
FUZZTIME ?= 10s
FUZZPKGS ?= ./...
# A regular expression that picks the interop tests to run.
RUN ?= .
# The interop tests that `make interop-quick` leaves out. Most boot a guest of their own.
SLOW := ^Test(DecodeKernelMirrors|DoctorOnASoundPath|DoctorNames.*|ExecAgainstKernel|ExploreKernel|GIDParity|IPsecIsNotBypassed|LinkDownIncident|OnNICs|PackageByGoInstall|PingAgainstKernelRping|Probe|ProgramsOutliveTheirDaemon|READMEGo|UDPLinkOnEachKernel|RsocketLoss.*|RsocketOnKernel|Tutorial|Uppers|VerbsLinux61)$$
# It also leaves out those that need micromamba, which Debian does not package.
CONDA := ^Test(ExecCondaForge|LabOpenMPI)$$|^TestVerbsLinux73$$/^registration_under_exec$$
# How many times in a row `make race` runs the tests.
RUNS ?= 1
# How long `make soak` runs.
SOAKTIME ?= 20m
# More flags for go test, such as -v.
TESTFLAGS ?=
# The commit that `make bench` compares with: the latest release.
RELEASE ?= 81add39
# Where `make dist` writes, and for which architectures.
DIST ?= dist
ARCHES ?= amd64 arm64

.PHONY: build test test-arm64 race cover lint interop interop-quick interop-rtrs interop-explore interop-targets interop-service pyverbs-lists exec-overhead fuzz bench soak docs dist apicheck vuln

build:
	CGO_ENABLED=0 go build -trimpath -o gorxe ./cmd/gorxe

test:
	go test $(TESTFLAGS) ./...

# In an emulated guest, which needs qemu-system-arm. The first run downloads Debian 13 for it.
test-arm64:
	test/rig/arm64-tests

# The race detector needs a C compiler.
race:
	@set -e; for run in $$(seq $(RUNS)); do \
		echo "run $$run of $(RUNS)"; \
		go test -race -count=1 $(TESTFLAGS) ./...; \
	done

cover:
	@tools/cover

# conda-forge has golangci-lint ready built. Compiling the same version takes minutes.
ifeq ($(shell command -v micromamba),)
GOLANGCI_LINT := go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)
else
LINT_PREFIX := $(CACHE)/golangci-lint-$(GOLANGCI_LINT_VERSION)
GOLANGCI_LINT := $(LINT_PREFIX)/bin/golangci-lint
lint: $(GOLANGCI_LINT)
$(GOLANGCI_LINT):
	micromamba create -q -y -p $(LINT_PREFIX) -c conda-forge golangci-lint=$(GOLANGCI_LINT_VERSION)
endif

lint:
	go vet -tags interop,rtrs,long ./...
	$(GOLANGCI_LINT) run --allow-parallel-runners ./...

# Needs the Debian packages in .ci/run. The first run downloads three kernels, Debian 13's
# rdma-core and, with micromamba, programs from conda-forge.
interop:
	go test -tags interop -count=1 -timeout 40m -run '$(RUN)' $(TESTFLAGS) ./test/interop/...

# The part that CI runs.
interop-quick:
	go test -tags interop -count=1 -timeout 20m -run '$(RUN)' -skip '$(SLOW)|$(CONDA)' $(TESTFLAGS) ./test/interop/...

# Debian ships no RTRS modules. The first run downloads its kernel source and builds them.
interop-rtrs:
	test/rig/storage-peers rtrs-6.12
	go test -tags interop,rtrs -count=1 -timeout 20m -run TestProbeRTRS $(TESTFLAGS) ./test/interop

# Searches the echo service with each of its bugs, and ten times for equal outcomes, and repeats
# the bugs of real programs.
interop-explore:
	go test -tags interop,long -count=1 -timeout 30m -run '^TestExplore' $(TESTFLAGS) ./test/interop

# Searches the five targets of Linux 7.3, with one guest on each processor. RUN picks protocols.
interop-targets:
	test/rig/storage-peers rtrs-7.3
	go test -tags interop,long -count=1 -timeout 4h -run '^TestKernelTargetsSurviveFaults$$/($(RUN))' $(TESTFLAGS) ./test/interop

# Installs, crashes, upgrades and purges the package under systemd in a guest.
interop-service: $(CACHE)/dist-$(RELEASE)
	go test -tags interop,long -count=1 -timeout 30m -run '^TestServiceUnderSystemd$$' $(TESTFLAGS) ./test/interop -release-packages '$<'

$(CACHE)/dist-$(RELEASE):
	@set -e; tree=$$(mktemp -d); trap 'rm -rf "$$tree"' EXIT; \
	git clone -q --shared --no-checkout . "$$tree"; git -C "$$tree" checkout -q '$(RELEASE)'; \
	"$$tree/packaging/dist" '$@.new' amd64; mv '$@.new' '$@'

# Writes down which pyverbs tests Linux 7.3 passes, for the test that holds gorxe to that.
pyverbs-lists:
	go test -tags interop -count=1 -timeout 20m -run '^TestExecPyverbs$$' $(TESTFLAGS) ./test/interop -update-pyverbs

# A C build and a Python test suite under gorxe exec, against the same without it. Needs a quiet machine.
exec-overhead:
	test/rig/workloads c
	test/rig/workloads python
	go test -tags interop -run '^$$' -bench ExecOverhead -benchtime 7x -timeout 20m ./test/interop

fuzz:
	@tools/fuzz '$(FUZZTIME)' $(FUZZPKGS)

# Needs iperf3, the interop packages and a quiet machine.
bench: build $(CACHE)/gorxe-$(RELEASE)
	go run ./test/bench -release '$(CACHE)/gorxe-$(RELEASE)'
	go test -tags interop -run '^$$' -bench BetweenGuests -benchtime 1x -timeout 20m ./test/interop
	$(MAKE) exec-overhead

$(CACHE)/gorxe-$(RELEASE):
	@set -e; tree=$$(mktemp -d); trap 'rm -r "$$tree"' EXIT; \
	git archive -o "$$tree/source.tar" '$(RELEASE)'; tar -C "$$tree" -xf "$$tree/source.tar"; \
	CGO_ENABLED=0 go build -C "$$tree" -trimpath -o '$@' ./cmd/gorxe

soak: build
	go run ./test/soak -time $(SOAKTIME)

# Writes docs/commands.md from the commands' help.
docs:
	go test -count=1 -run '^TestReference$$' ./cmd/gorxe -update-reference

dist:
	packaging/dist '$(DIST)' $(ARCHES)

# Fails if a public package has changed incompatibly since the commit BASE, unless
# CHANGELOG.md names the change.
apicheck:
	@tools/apicheck '$(BASE)'

# Needs the Go vulnerability database, which is online.
vuln:
	"$$(go tool -modfile=tools/tools.mod -n govulncheck)" ./...
