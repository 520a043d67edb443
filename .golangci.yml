version: "2"

run:
  build-tags: [interop]

linters:
  default: standard
  enable:
    - asciicheck
    - bidichk
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - gochecknoinits
    - gocritic
    - godox
    - intrange
    - makezero
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign

  exclusions:
    presets: [std-error-handling]
    rules:
      # A test's set-up and clean-up calls are checked by what follows them.
      - path: _test\.go
        linters: [errcheck]
      # The linter does not follow the generic interface of internal/private.
      - text: '[mM]ethods(\[T\]\)\.private)? is unused'
        linters: [unused]
      # A comma may follow the name that starts a doc comment.
      - text: should be of the form
        source: '^// \w+, '
        linters: [revive]

  settings:
    gocritic:
      disabled-checks: [ifElseChain]
    revive:
      rules:
        - name: context-as-argument
          arguments: [{ allowTypesBefore: "*testing.T,testing.TB" }]
        - name: error-return
        - name: error-strings
        - name: exported
          arguments: [disableStutteringCheck]
        - name: file-length-limit
          arguments: [{ max: 600 }]
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: superfluous-else
        - name: unreachable-code
        - name: var-declaration
    depguard:
      rules:
        public:
          files:
            - "${base-path}/roce/**"
            - "${base-path}/gidtable/**"
            - "${base-path}/rxe/**"
            - "${base-path}/cm/**"
            - "${base-path}/rsocket/**"
            - "${base-path}/rxetest/**"
            - "${base-path}/internal/**"
            - "!${base-path}/internal/{daemon,tool}/**"
            - "!$test"
          deny:
            - { pkg: github.com/spf13, desc: &light "programs that import gorxe must not inherit the command's dependencies" }
            - { pkg: github.com/prometheus, desc: *light }
            - { pkg: github.com/schollz/progressbar, desc: *light }
            - { pkg: go.uber.org/goleak, desc: *light }
        # The layers, from the bottom. Each names those above it; a name is a prefix unless it ends in $.
        roce:
          files: ["${base-path}/roce/*.go", "!$test"]
          deny:
            - { pkg: github.com/gorxe/gorxe/roce/layers, desc: &order "a package imports only the layers below it; see docs/architecture.md" }
            - { pkg: github.com/gorxe/gorxe/roce/mad, desc: *order }
            - { pkg: github.com/gorxe/gorxe/gidtable, desc: *order }
            - { pkg: github.com/gorxe/gorxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cm, desc: *order }
        roce-mad:
          files: ["${base-path}/roce/mad/**", "!$test"]
          deny:
            - { pkg: github.com/gorxe/gorxe/roce/layers, desc: *order }
            - { pkg: github.com/gorxe/gorxe/gidtable, desc: *order }
            - { pkg: github.com/gorxe/gorxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cm, desc: *order }
        roce-layers:
          files: ["${base-path}/roce/layers/**", "!$test"]
          deny:
            - { pkg: github.com/gorxe/gorxe/gidtable, desc: *order }
            - { pkg: github.com/gorxe/gorxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cm, desc: *order }
        gidtable:
          files: ["${base-path}/gidtable/**", "!$test"]
          list-mode: lax
          allow: [github.com/gorxe/gorxe/internal/chans, github.com/gorxe/gorxe/internal/netdev, github.com/gorxe/gorxe/internal/private]
          deny:
            - { pkg: github.com/gorxe/gorxe/roce/layers, desc: &tools "gopacket layers are for tools and stay off the data path" }
            - { pkg: github.com/gorxe/gorxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cm, desc: *order }
        rxe-trace:
          files: ["${base-path}/rxe/trace/**", "!$test"]
          list-mode: lax
          allow: [github.com/gorxe/gorxe/internal/chans]
          deny:
            - { pkg: github.com/gorxe/gorxe/roce/layers, desc: *tools }
            - { pkg: github.com/gorxe/gorxe/rxe/link, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe/fault, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe$, desc: *order }
            - { pkg: github.com/gorxe/gorxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxetest, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cm, desc: *order }
        rxe-link:
          files: ["${base-path}/rxe/link/**", "!$test"]
          list-mode: lax
          allow: [github.com/gorxe/gorxe/internal/diagnose, github.com/gorxe/gorxe/internal/drop, github.com/gorxe/gorxe/internal/inject, github.com/gorxe/gorxe/internal/chans, github.com/gorxe/gorxe/internal/checksum, github.com/gorxe/gorxe/internal/netdev, github.com/gorxe/gorxe/internal/backlog, github.com/gorxe/gorxe/internal/rundir, github.com/gorxe/gorxe/internal/shaping, github.com/gorxe/gorxe/internal/spin, github.com/gorxe/gorxe/internal/private, github.com/gorxe/gorxe/internal/ifstate, github.com/gorxe/gorxe/internal/loopback]
          deny:
            - { pkg: github.com/gorxe/gorxe/roce/layers, desc: *tools }
            - { pkg: github.com/gorxe/gorxe/rxe/fault, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe$, desc: *order }
            - { pkg: github.com/gorxe/gorxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxetest, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cm, desc: *order }
        rxe-fault:
          files: ["${base-path}/rxe/fault/**", "!$test"]
          list-mode: lax
          allow: [github.com/gorxe/gorxe/internal/inject, github.com/gorxe/gorxe/internal/loopback, github.com/gorxe/gorxe/internal/chans, github.com/gorxe/gorxe/internal/private]
          deny:
            - { pkg: github.com/gorxe/gorxe/roce/layers, desc: *tools }
            - { pkg: github.com/gorxe/gorxe/rxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe$, desc: *order }
            - { pkg: github.com/gorxe/gorxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxetest, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cm, desc: *order }
        rxe-internal:
          files: ["${base-path}/rxe/internal/**"]
          list-mode: strict
          allow: [$gostd, github.com/gorxe/gorxe/roce$, github.com/gorxe/gorxe/internal/drop, github.com/gorxe/gorxe/rxe/internal/]
        rxe:
          files: ["${base-path}/rxe/*.go", "!$test"]
          list-mode: lax
          allow: [github.com/gorxe/gorxe/internal/diagnose, github.com/gorxe/gorxe/internal/drop, github.com/gorxe/gorxe/internal/memlock, github.com/gorxe/gorxe/internal/inject, github.com/gorxe/gorxe/internal/chans, github.com/gorxe/gorxe/internal/attach, github.com/gorxe/gorxe/internal/runsize, github.com/gorxe/gorxe/internal/ctlsock, github.com/gorxe/gorxe/internal/private, github.com/gorxe/gorxe/internal/spin, github.com/gorxe/gorxe/internal/ifstate, github.com/gorxe/gorxe/internal/loopback]
          deny:
            - { pkg: github.com/gorxe/gorxe/roce/layers, desc: *tools }
            - { pkg: github.com/gorxe/gorxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxetest, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cm, desc: *order }
        cm-internal:
          files: ["${base-path}/cm/internal/**", "!$test"]
          list-mode: lax
          allow: [github.com/gorxe/gorxe/internal/chans]
          deny:
            - { pkg: github.com/gorxe/gorxe/roce/layers, desc: *tools }
            - { pkg: github.com/gorxe/gorxe/cm$, desc: *order }
            - { pkg: github.com/gorxe/gorxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxetest, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cmd, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
        cm:
          files: ["${base-path}/cm/*.go", "!$test"]
          list-mode: lax
          allow: [github.com/gorxe/gorxe/internal/hostnames, github.com/gorxe/gorxe/internal/chans, github.com/gorxe/gorxe/internal/attach, github.com/gorxe/gorxe/internal/cmports, github.com/gorxe/gorxe/internal/private, github.com/gorxe/gorxe/internal/ifstate, github.com/gorxe/gorxe/internal/loopback]
          deny:
            - { pkg: github.com/gorxe/gorxe/roce/layers, desc: *tools }
            - { pkg: github.com/gorxe/gorxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxetest, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cmd, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
        rsocket:
          files: ["${base-path}/rsocket/**", "!$test"]
          list-mode: lax
          allow: [github.com/gorxe/gorxe/rxe$, github.com/gorxe/gorxe/cm$, github.com/gorxe/gorxe/internal/chans, github.com/gorxe/gorxe/internal/private]
          deny: [{ pkg: github.com/gorxe/gorxe, desc: *order }]
        internal:
          files: ["${base-path}/internal/**", "!$test"]
          deny:
            - { pkg: github.com/gorxe/gorxe/rxetest, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cmd, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
        # The floors inside internal, from the bottom. Each may import its own packages and
        # those below. The tools are on top, and a package that no rule names is on the first.
        internal-1:
          files:
            - "${base-path}/internal/**"
            - "!${base-path}/internal/{attach,callstack,check,conntrack,daemon,dissect,explore,fabric,host,ifstate,lab,netns,report,runsize,supervisor,timeline,tool,uverbs,verdict,vswitch}/**"
            - "!$test"
          list-mode: lax
          allow: [github.com/gorxe/gorxe/internal/checksum, github.com/gorxe/gorxe/internal/drop, github.com/gorxe/gorxe/roce$, github.com/gorxe/gorxe/roce/mad, github.com/gorxe/gorxe/internal/rundir, github.com/gorxe/gorxe/internal/chans, github.com/gorxe/gorxe/internal/private, github.com/gorxe/gorxe/internal/loopback]
          deny: [{ pkg: github.com/gorxe/gorxe, desc: *order }]
        internal-2:
          files: ["${base-path}/internal/attach/**", "${base-path}/internal/callstack/**", "${base-path}/internal/ifstate/**", "${base-path}/internal/netns/**", "${base-path}/internal/runsize/**", "!$test"]
          list-mode: lax
          allow:
            [
              &backlog github.com/gorxe/gorxe/internal/backlog,
              &chans github.com/gorxe/gorxe/internal/chans,
              &checksum github.com/gorxe/gorxe/internal/checksum,
              &cmports github.com/gorxe/gorxe/internal/cmports,
              &ctlsock github.com/gorxe/gorxe/internal/ctlsock,
              &diagnose github.com/gorxe/gorxe/internal/diagnose,
              &drop github.com/gorxe/gorxe/internal/drop,
              &dscp github.com/gorxe/gorxe/internal/dscp,
              &escape github.com/gorxe/gorxe/internal/escape,
              &inject github.com/gorxe/gorxe/internal/inject,
              &memlock github.com/gorxe/gorxe/internal/memlock,
              &netdev github.com/gorxe/gorxe/internal/netdev,
              &osmem github.com/gorxe/gorxe/internal/osmem,
              &plural github.com/gorxe/gorxe/internal/plural,
              &private github.com/gorxe/gorxe/internal/private,
              &procmem github.com/gorxe/gorxe/internal/procmem,
              &recent github.com/gorxe/gorxe/internal/recent,
              &shaping github.com/gorxe/gorxe/internal/shaping,
              &spin github.com/gorxe/gorxe/internal/spin,
              &attach github.com/gorxe/gorxe/internal/attach,
              &callstack github.com/gorxe/gorxe/internal/callstack,
              &ifstate github.com/gorxe/gorxe/internal/ifstate,
              &netns github.com/gorxe/gorxe/internal/netns,
              &runsize github.com/gorxe/gorxe/internal/runsize,
            ]
          deny:
            - { pkg: github.com/gorxe/gorxe/internal, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe$, desc: *order }
            - { pkg: github.com/gorxe/gorxe/rxe/fault, desc: *order }
            - { pkg: github.com/gorxe/gorxe/cm, desc: *order }
        internal-3:
          files: ["${base-path}/internal/check/**", "${base-path}/internal/conntrack/**", "${base-path}/internal/dissect/**", "${base-path}/internal/fabric/**", "${base-path}/internal/vswitch/**", "!$test"]
          list-mode: lax
          allow:
            [
              *backlog, *chans, *checksum, *cmports, *ctlsock, *diagnose, *drop, *dscp, *escape, *inject, *memlock, *netdev, *osmem, *plural, *private, *procmem, *recent, *shaping, *spin, *attach, *callstack, *ifstate, *netns, *runsize,
              github.com/gorxe/gorxe/internal/loopback,
              &check github.com/gorxe/gorxe/internal/check,
              &conntrack github.com/gorxe/gorxe/internal/conntrack,
              &dissect github.com/gorxe/gorxe/internal/dissect,
              &fabric github.com/gorxe/gorxe/internal/fabric,
              &vswitch github.com/gorxe/gorxe/internal/vswitch,
            ]
          deny: [{ pkg: github.com/gorxe/gorxe/internal, desc: *order }]
        internal-4:
          files: ["${base-path}/internal/explore/**", "${base-path}/internal/host/**", "${base-path}/internal/report/**", "${base-path}/internal/timeline/**", "${base-path}/internal/verdict/**", "!$test"]
          list-mode: lax
          allow:
            [
              *backlog, *chans, *checksum, *cmports, *ctlsock, *diagnose, *drop, *dscp, *escape, *inject, *memlock, *netdev, *osmem, *plural, *private, *procmem, *recent, *shaping, *spin, *attach, *callstack, *ifstate, *netns, *runsize, *check, *conntrack, *dissect, *fabric, *vswitch,
              &explore github.com/gorxe/gorxe/internal/explore,
              &host github.com/gorxe/gorxe/internal/host,
              &report github.com/gorxe/gorxe/internal/report,
              &timeline github.com/gorxe/gorxe/internal/timeline,
              &verdict github.com/gorxe/gorxe/internal/verdict,
            ]
          deny: [{ pkg: github.com/gorxe/gorxe/internal, desc: *order }]
        internal-5:
          files: ["${base-path}/internal/supervisor/*.go", "${base-path}/internal/supervisor/{maphook,patch,redirect}/**", "${base-path}/internal/uverbs/**", "!$test"]
          list-mode: lax
          allow:
            [
              *backlog, *chans, *checksum, *cmports, *ctlsock, *diagnose, *drop, *dscp, *escape, *inject, *memlock, *netdev, *osmem, *plural, *private, *procmem, *recent, *shaping, *spin, *attach, *callstack, *ifstate, *netns, *runsize, *check, *conntrack, *dissect, *fabric, *vswitch, *explore, *host, *report, *timeline, *verdict,
              github.com/gorxe/gorxe/internal/supervisor/maphook,
              github.com/gorxe/gorxe/internal/supervisor/patch,
              github.com/gorxe/gorxe/internal/supervisor/redirect,
              &supervisor github.com/gorxe/gorxe/internal/supervisor$,
              &uverbs github.com/gorxe/gorxe/internal/uverbs,
            ]
          deny: [{ pkg: github.com/gorxe/gorxe/internal, desc: *order }]
        internal-6:
          files: ["${base-path}/internal/daemon/**", "${base-path}/internal/supervisor/devices/**", "!$test"]
          list-mode: lax
          allow:
            [
              *backlog, *chans, *checksum, *cmports, *ctlsock, *diagnose, *drop, *dscp, *escape, *inject, *memlock, *netdev, *osmem, *plural, *private, *procmem, *recent, *shaping, *spin, *attach, *callstack, *ifstate, *netns, *runsize, *check, *conntrack, *dissect, *fabric, *vswitch, *explore, *host, *report, *timeline, *verdict, *supervisor, *uverbs,
              github.com/gorxe/gorxe/internal/outfile,
              github.com/gorxe/gorxe/internal/rundir,
              &daemon github.com/gorxe/gorxe/internal/daemon,
              &devices github.com/gorxe/gorxe/internal/supervisor/devices,
            ]
          deny: [{ pkg: github.com/gorxe/gorxe/internal, desc: *order }]
        rxetest:
          files: ["${base-path}/rxetest/**", "!$test"]
          deny:
            - { pkg: github.com/gorxe/gorxe/internal/daemon, desc: *light }
            - { pkg: github.com/gorxe/gorxe/internal/lab, desc: *light }
            - { pkg: github.com/gorxe/gorxe/internal/supervisor/devices, desc: *light }
            - { pkg: github.com/gorxe/gorxe/internal/tool, desc: *light }
            - { pkg: github.com/gorxe/gorxe/cmd, desc: *order }
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }
        cmd:
          files: ["${base-path}/cmd/**", "!$test"]
          deny:
            - { pkg: github.com/gorxe/gorxe/test, desc: *order }

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
