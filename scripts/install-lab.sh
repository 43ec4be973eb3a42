#!/bin/sh
# Installs what the test lab needs, as root on Debian. Anywhere else it says so and changes nothing:
# the tests then skip what they cannot run, unless CI=true. With --peers, also the benchmarks' peers.
set -eu
cd "$(dirname "$0")/.."

listed() { sed 's/#.*//' "$@"; }

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "Not root on Debian, so the lab's packages are not installed: see tests/lab/packages/."
    exit 0
fi

packages=$(listed tests/lab/packages/*.apt)
[ "${1:-}" != --peers ] || packages="$packages $(listed benchmarks/*.apt)"
missing=
for package in $packages; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q ' installed' ||
        missing="$missing $package"
done

if [ -n "$missing" ]; then
    echo "Installing for the lab:$missing"
    # The lab starts its own servers in its own namespaces. None may start on this machine.
    units() { ls /etc/systemd/system/*.wants/* 2>/dev/null || true; }
    before=$(units)
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
    fi
    apt-get update -qq
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
    for unit in $(units); do
        echo "$before" | grep -qxF "$unit" || rm -f "$unit"
    done
fi

# Each NAME.pip lists the PyPI packages of one more venv, .lab/NAME, which also sees the main one's.
lists=$(ls tests/lab/packages/*.pip 2>/dev/null || true)
[ "${1:-}" != --peers ] || lists="$lists $(ls benchmarks/*.pip 2>/dev/null || true)"
site() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
for list in $lists; do
    folder="$PWD/.lab/$(basename "$list" .pip)"
    if ! cmp -s "$list" "$folder/.installed"; then
        rm -rf "$folder"
        .venv/bin/python -m venv --without-pip "$folder"
        site "$PWD/.venv" >"$(site "$folder")/main.pth"
        DS_BUILD_OPS=0 "$folder/bin/python" -m pip install --quiet -r "$list"
        cp "$list" "$folder/.installed"
    fi
done

# Each NAME.conda lists the packages of one conda-forge environment, which goes to .lab/NAME.
conda=$(command -v micromamba || command -v mamba || command -v conda || true)
for list in tests/lab/packages/*.conda; do
    folder="$PWD/.lab/$(basename "$list" .conda)"
    if [ -z "$conda" ]; then
        echo "There is no micromamba or conda, so the tests that need $list are skipped."
    elif ! cmp -s "$list" "$folder/.installed"; then
        rm -rf "$folder"
        # shellcheck disable=SC2046
        "$conda" create -q -y -p "$folder" --override-channels -c conda-forge $(listed "$list") >/dev/null
        cp "$list" "$folder/.installed"
    fi
done
