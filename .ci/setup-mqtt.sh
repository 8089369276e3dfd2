# Mosquitto is the broker of the replay tests, and jq checks the documented recipes.
export PATH="$PATH:/usr/sbin"
if ! command -v mosquitto >/dev/null || ! command -v jq >/dev/null || ! command -v openssl >/dev/null; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update --quiet
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends \
        mosquitto jq openssl time
fi
