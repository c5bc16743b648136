# Sourced from the checkout's root. `provide_srt` puts srt 0.0.84, and the Node 22 that it needs, on PATH.

provide_srt() {
    PATH=$PWD/build/node/bin:$PWD/build/srt/node_modules/.bin:$PATH
    if ! node -e 'process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)' 2>/dev/null; then
        command -v micromamba >/dev/null || fail "srt needs Node 22.12 or later. Install that, or micromamba."
        micromamba create --quiet --yes --prefix "$PWD/build/node" --channel conda-forge nodejs=22 >/dev/null
        hash -r
    fi
    [ -x build/srt/node_modules/.bin/srt ] ||
        npm install --silent --no-audit --no-fund --prefix build/srt @anthropic-ai/sandbox-runtime@0.0.84
}
