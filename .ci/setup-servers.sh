# MinIO and Azurite for the object store tests, Chromium for the test of the UI, and systemd to check the unit.
tools="${XDG_CACHE_HOME:-$HOME/.cache}/buslake"
if ! command -v chromium >/dev/null || ! command -v systemd-analyze >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium systemd >/dev/null
fi
[ -x "$tools/minio/bin/minio" ] || micromamba create -y -q -p "$tools/minio" -c conda-forge minio-server
[ -x "$tools/azurite/node_modules/.bin/azurite-blob" ] || npm install --silent --prefix "$tools/azurite" azurite
