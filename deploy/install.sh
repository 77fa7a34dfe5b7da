#!/bin/bash
# Installs Skytally as a service on Raspberry Pi OS, JetPack 6 or 7, Debian or Ubuntu. Run it again to upgrade.
#
# - The board's own OpenCV, numpy, picamera2 and GPU runtime stay in use. The packages of those names on
#   PyPI would shadow them, and lack support for the camera and the GPU.
# - The configuration, the key and the flights are never replaced.
# - An upgrade is built and tested beside the active installation, so a failed upgrade changes nothing.
set -euo pipefail
umask 022

CHECKOUT=$(dirname "$(dirname "$(readlink -f "$0")")")
PREFIX=/opt/skytally
CONFIG=/etc/skytally/skytally.toml
KEY=/var/lib/skytally/drone.key
PYTHON=/usr/bin/python3

print_usage() {
    cat <<END
Usage: sudo $0 [--station] [--optimize] [--s3] [--runtime PACKAGE]

  --station          Install the ground station, not the aircraft's agent.
  --optimize         Add what "skytally optimize" needs, to tune a model on this board.
  --s3               Add what uploading to S3 needs.
  --runtime PACKAGE  The ONNX Runtime to use: a wheel's path or URL, or "onnxruntime" for the CPU.

With no options, an upgrade reuses those of the active installation.
END
}

exit_with_error() { echo "Error: $*" >&2; exit 2; }
print_step() { echo "==> $*"; }
has_system_module() { "$PYTHON" -I -c "import $1" 2>/dev/null; }
is_jetson() { [[ -e /etc/nv_tegra_release ]]; }
is_pi() { [[ -e /etc/rpi-issue ]]; }

parse_arguments() {
    extras=() runtime="" units=(skytally-agent.service skytally-upload.timer) role=aircraft
    while (($#)); do
        case $1 in
            --station) extras+=(ground) units=(skytally-station.service) role=station ;;
            --optimize) extras+=(ground) ;;
            --s3) extras+=(s3) ;;
            --runtime) [[ ${2:-} ]] || exit_with_error "--runtime needs a package"; runtime=$2; shift ;;
            -h | --help) print_usage; exit ;;
            *) print_usage >&2; exit_with_error "no such option: $1" ;;
        esac
        shift
    done
}

check_prerequisites() {
    ((EUID == 0)) || exit_with_error "this installs a service: run it with sudo"
    command -v apt-get >/dev/null ||
        exit_with_error "this needs a system with apt; elsewhere, install with pip"
    [[ $(getconf LONG_BIT) == 64 ]] ||
        exit_with_error "ONNX Runtime needs a 64-bit system, and this one is 32-bit"
    if is_jetson && [[ $role == aircraft && -z $runtime ]] && ! has_system_module onnxruntime; then
        exit_with_error "this Jetson has no ONNX Runtime that a service can import. Give NVIDIA's" \
            "onnxruntime-gpu wheel as --runtime FILE, or --runtime onnxruntime to leave the GPU unused"
    fi
}

install_system_packages() {
    local missing=()
    has_system_module ensurepip || missing+=(python3-venv)
    has_system_module numpy || missing+=(python3-numpy)
    if ! has_system_module cv2; then
        if is_jetson; then missing+=(nvidia-opencv); else missing+=(python3-opencv); fi
    fi
    if is_pi && [[ $role == aircraft ]] && ! has_system_module picamera2; then missing+=(python3-picamera2); fi
    if ((${#missing[@]})); then
        print_step "Installing ${missing[*]}"
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
    fi
    "$PYTHON" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 15))' ||
        exit_with_error "Skytally needs Python 3.10 to 3.14, and this system has $("$PYTHON" -V)"
}

# Prints Skytally's requirements, except those that the environment can already import from elsewhere.
print_requirements() {
    "$venv/bin/python" -I - "${extras[@]}" <<'END'
import sys
from importlib.metadata import requires
from importlib.util import find_spec

from pip._vendor.packaging.requirements import Requirement

system_modules = {"opencv-python-headless": "cv2", "onnxruntime": "onnxruntime"}
for requirement in map(Requirement, requires("skytally")):
    marker = requirement.marker
    applies = not marker or any(marker.evaluate({"extra": extra}) for extra in ["", *sys.argv[1:]])
    if applies and not (requirement.name in system_modules and find_spec(system_modules[requirement.name])):
        print(f"{requirement.name}{requirement.specifier}")
END
}

build_environment() {
    print_step "Building the Python environment"
    mkdir -p "$PREFIX"
    venv=$(mktemp -d "$PREFIX/venv-XXXXXX")
    trap 'rm -rf "$venv"' EXIT
    chmod 755 "$venv"
    "$PYTHON" -m venv --system-site-packages "$venv"
    # The system's OpenCV and picamera2 are compiled against this exact numpy version.
    "$PYTHON" -I -c 'import numpy; print(f"numpy=={numpy.__version__}")' >"$venv/constraints.txt"
    local pip=("$venv/bin/python" -I -m pip install --quiet --prefer-binary --no-warn-conflicts)
    "${pip[@]}" --no-deps --ignore-installed "$CHECKOUT"
    if [[ $runtime ]]; then "${pip[@]}" --constraint "$venv/constraints.txt" "$runtime"; fi
    print_requirements >"$venv/requirements.txt"
    "${pip[@]}" --constraint "$venv/constraints.txt" --requirement "$venv/requirements.txt"
    "$venv/bin/python" -I - <<'END'
import skytally.onboard.runner  # first, because it turns ONNX Runtime's telemetry off

import av, cv2, numpy, onnxruntime

for module in (av, cv2, numpy, onnxruntime):
    print(f"    {module.__name__} {module.__version__} from {module.__file__}")
print("    providers:", ", ".join(onnxruntime.get_available_providers()))
END
}

switch_environment() {
    for option in "${options[@]}"; do echo "$option"; done >"$venv/options"
    # The active environment is kept until the next upgrade: a running service still imports from it.
    find "$PREFIX" -maxdepth 1 -name 'venv-*' ! -path "$venv" ! -path "$(readlink -f "$PREFIX/venv")" -exec rm -rf {} +
    sync # after a power loss, the link must not point to files that were never flushed
    ln -sfn "$venv" "$PREFIX/venv.new"
    mv -T "$PREFIX/venv.new" "$PREFIX/venv"
    trap - EXIT
    ln -sfn "$PREFIX/venv/bin/skytally" /usr/local/bin/skytally
}

create_user() {
    id skytally &>/dev/null ||
        useradd --system --user-group --home-dir /var/lib/skytally --shell /usr/sbin/nologin skytally
    for group in video render dialout; do # cameras and the GPU; serial ports
        if getent group "$group" >/dev/null; then usermod --append --groups "$group" skytally; fi
    done
    install -d -o skytally -g skytally -m 750 /var/lib/skytally /var/lib/skytally/flights
}

install_configuration() {
    install -d -m 755 "$(dirname "$CONFIG")"
    # Not world-readable, because it will contain passwords.
    [[ -e $CONFIG ]] || install -g skytally -m 640 "$CHECKOUT/deploy/skytally.toml" "$CONFIG"
    if [[ $role == aircraft ]]; then
        runuser -u skytally -- "$venv/bin/python" -I - "$KEY" <<'END'
import sys
from pathlib import Path

from skytally.flightlog.keys import load_or_create_key, get_public_key_hex

print("    This drone's public key, for auditors:", get_public_key_hex(load_or_create_key(Path(sys.argv[1]))))
END
    fi
}

install_units() {
    print_step "Enabling ${units[*]}"
    install -D -m 644 -t /etc/systemd/system "$CHECKOUT"/systemd/skytally-*
    command -v systemctl >/dev/null ||
        exit_with_error "Skytally is installed, but without systemd nothing will start it"
    systemctl --quiet enable "${units[@]}"
    if [[ -d /run/systemd/system ]]; then # not while an image is being built
        systemctl daemon-reload
        systemctl try-restart --no-block skytally-agent.service skytally-station.service
    fi
}

options=("$@")
if (($# == 0)) && [[ -e $PREFIX/venv/options ]]; then mapfile -t options <"$PREFIX/venv/options"; fi
parse_arguments "${options[@]}"
check_prerequisites
install_system_packages
build_environment
create_user
install_configuration
switch_environment
install_units

print_step "Installed. It starts at every boot. Next:"
echo "    sudoedit $CONFIG"
[[ $role == station ]] || grep -q '^pairing' "$CONFIG" ||
    echo "    sudo $CHECKOUT/deploy/pair.sh DRONE.json    # from pairing/ in the station's directory"
[[ $role == station ]] || echo "    sudo -u skytally skytally preflight --config $CONFIG"
echo "    sudo systemctl restart ${units[*]}"
echo "    sudo journalctl --follow --unit ${units[0]}"
