#!/bin/bash
# Pairs an installed aircraft with a ground station: sudo deploy/pair.sh DRONE.json [CONFIG]
#
# It installs the pairing file beside the configuration, and comments out the settings that would override it.
# An upload_to that names a directory or S3 is kept.
set -euo pipefail

exit_with_error() { echo "Error: $*" >&2; exit 2; }

(($# == 1 || $# == 2)) || exit_with_error "usage: sudo $0 DRONE.json [CONFIG]"
source_file=$1 config=$(readlink -m "${2:-/etc/skytally/skytally.toml}")
pairing_file=$(dirname "$config")/pairing.json
grep -qs '"broker_password"' "$source_file" ||
    exit_with_error "$source_file is not a pairing file: copy pairing/DRONE.json from the station's directory"
[[ -w $config ]] || exit_with_error "cannot write $config: run install.sh first, and this with sudo"

# Not world-readable, because it contains the drone's password.
install -m 640 -g "$(stat -c %g "$config")" "$source_file" "$pairing_file"
sed -i -E -e "1i pairing = '$pairing_file'" -e '/^pairing\s*=/d' \
    -e 's/^\s*(drone|token|allow.plaintext|broker(.(user|password|ca))?)\s*=/# &/I' \
    -e 's/^\s*upload.to\s*=\s*.http/# &/I' "$config"
sync "$pairing_file" "$config"
echo "Paired. To apply it: sudo systemctl restart skytally-agent"
