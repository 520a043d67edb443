name: gorxe
description: Installs gorxe and the rxe provider, so that RDMA programs run on a runner without RDMA.

inputs:
  namespaces:
    description: >-
      Whether to allow user namespaces without root, where the runner restricts them and lets that
      be changed. With them, scripts find /sys/class/infiniband and labs are on veth.
    default: "true"

runs:
  using: composite
  steps:
    - name: Install the provider
      shell: bash
      run: |
        if [[ $(dpkg-query -Wf '${db:Status-Status}' ibverbs-providers 2>/dev/null) != installed ]]; then
          command -v apt-get >/dev/null || { echo "::error::gorxe's action needs Debian or Ubuntu"; exit 1; }
          ((EUID == 0)) || root=(sudo)
          "${root[@]}" apt-get -qq update
          "${root[@]}" apt-get -qq install -y --no-install-recommends ibverbs-providers
        fi

    - name: Build gorxe
      shell: bash
      env:
        CGO_ENABLED: "0"
        GOFLAGS: -buildvcs=false
        GOTOOLCHAIN: auto
        GOWORK: "off"
      run: |
        command -v go >/dev/null || { echo "::error::gorxe's action needs Go; run actions/setup-go first"; exit 1; }
        go build -C "$GITHUB_ACTION_PATH" -trimpath -o "$RUNNER_TEMP/gorxe/gorxe" ./cmd/gorxe
        echo "$RUNNER_TEMP/gorxe" >>"$GITHUB_PATH"

    - name: Allow user namespaces
      if: inputs.namespaces == 'true'
      shell: bash
      run: |
        setting=/proc/sys/kernel/apparmor_restrict_unprivileged_userns
        if [[ -e $setting && $(<"$setting") != 0 ]]; then
          echo 0 | sudo -n tee "$setting" >/dev/null ||
            echo "::notice::The runner restricts user namespaces, so gorxe exec uses redirect mode"
        fi

    - name: Try the device
      shell: bash
      run: gorxe exec -v -- true
