#!/usr/bin/env bash
# A login node for tests: a real sshd on loopback, in front of the Slurm test bed. Needs root.
#   login.sh up DIR     start both; then DIR/bin/ssh reaches the host `login`
#   login.sh down DIR   end them
# They run in a mount namespace of their own. Only they see what is in DIR/home, and only others what is in DIR/laptop.
# LOGIN_PYTHON names the folder of the login node's python3.
set -euo pipefail
self=$(realpath "${BASH_SOURCE[0]}")
slurm=${self%/*}/slurm.sh

die() { echo "login.sh: $*" >&2; exit 1; }

up() {
    local port
    ((EUID == 0)) || die "needs root"
    [[ -x /usr/sbin/sshd ]] || die "needs openssh-server"
    mkdir -p "$dir"/{home,laptop,bin,sockets} /run/sshd
    cd "$dir"
    ssh-keygen -q -t ed25519 -N '' -f host_key
    ssh-keygen -q -t ed25519 -N '' -f user_key
    # Slurm starts before sshd, and meanwhile any connection could take a port of the kernel's own range.
    until port=$((20000 + RANDOM % 9000)) && [[ -z $(ss -Htan "sport = :$port") ]]; do :; done
    echo "[127.0.0.1]:$port $(<host_key.pub)" >known_hosts
    cat >sshd_config <<CONF
ListenAddress 127.0.0.1:$port
HostKey $dir/host_key
PidFile $dir/sshd.pid
AuthorizedKeysFile $dir/user_key.pub
AuthenticationMethods publickey
StrictModes no
UsePAM no
SetEnv HOME=$dir/home
CONF
    cat >ssh_config <<CONF
Host login
    IdentityFile $dir/user_key
Host *
    HostName 127.0.0.1
    Port $port
    IdentitiesOnly yes
    IdentityFile $dir/no_key
    UserKnownHostsFile $dir/known_hosts
    BatchMode yes
CONF
    # ssh finds its config by the password file, and not by $HOME.
    printf '#!/bin/sh\nexec %s -F %s "$@"\n' "$(command -v ssh)" "$dir/ssh_config" >bin/ssh
    chmod +x bin/ssh
    unshare --mount --propagation private "$self" inside "$dir"
}

inside() {
    mount -t tmpfs -o mode=755 home "$dir/home"
    mount -t tmpfs laptop "$dir/laptop"
    "$slurm" up "$dir/slurm" 2
    mkdir "$dir/home/bin"
    cat >"$dir/home/.bash_profile" <<PROFILE
printf 'Welcome. A profile may print anything'
. $dir/slurm/env
export PATH=$dir/home/bin:${LOGIN_PYTHON:-/usr/bin}:\$PATH
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 OMP_NUM_THREADS=1
PROFILE
    /usr/sbin/sshd -f "$dir/sshd_config" -E "$dir/sshd.log"
    until [[ -s $dir/sshd.pid ]]; do
        ! grep -s "Cannot bind" "$dir/sshd.log" >&2 || die "sshd does not start"
        sleep 0.05
    done
}

down() {
    local pid
    if pid=$(cat "$dir/sshd.pid" 2>/dev/null); then
        pgrep -P "$pid" | xargs -r kill 2>/dev/null || true
        kill "$pid"
    fi
    "$slurm" down "$dir/slurm"
}

[[ ${1:-} =~ ^(up|inside|down)$ && -n ${2:-} ]] || die "usage: login.sh up DIR | down DIR"
dir=$(realpath -m -- "$2")
"$1"
