# shellcheck shell=bash
# What the steps of .ci/run call to get their tools. Only Debian's packages go outside the checkout.

# need_debian PACKAGE...
need_debian() {
    local package missing=()
    for package in "$@"; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0
    (
        # Debian starts a server as it installs it, on every interface, unless a policy says otherwise.
        policy=/usr/sbin/policy-rc.d
        if [[ ! -e $policy ]]; then
            trap 'rm "$policy"' EXIT
            printf '#!/bin/sh\nexit 101\n' >"$policy"
            chmod +x "$policy"
        fi
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
    )
}

# need_conda PACKAGE...: puts their programs on the PATH. One environment each, so that their libraries can't clash.
need_conda() {
    local package prefix
    for package in "$@"; do
        prefix=$PWD/target/conda/$package
        [[ -d $prefix/bin ]] || micromamba create -y -q -p "$prefix" --override-channels -c conda-forge "$package"
        PATH=$PATH:$prefix/bin
    done
}

# Puts pytest, ruff, mypy and a python that has the SDKs on the PATH.
need_python() {
    [[ -x target/venv/bin/pip ]] || python3 -m venv target/venv
    PATH=$PWD/target/venv/bin:$PATH
    pip install --quiet -r .ci/requirements.txt -r tests/e2e/requirements.txt
}

# need_npm FOLDER: installs the folder's lock file.
need_npm() {
    [[ $1/node_modules/.package-lock.json -nt $1/package-lock.json ]] ||
        npm --prefix "$1" ci --ignore-scripts --no-audit --no-fund --loglevel error
}

# project_files [PATTERN...]: the files that git doesn't ignore, each ended by a NUL.
project_files() {
    git ls-files -z --cached --others --exclude-standard -- "$@"
}
