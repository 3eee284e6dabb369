#!/bin/bash
# Run a command on node1, the first of two hosts that are namespaces of this machine:
#
#     cluster/two_hosts.sh mpiexec -n 2 hostname
#
# The hosts reach each other and nothing else. Each has its own name, shared memory, and disk for caches.
# The command has a PID namespace, so however it ends, the kernel ends the hosts and all that runs on them.
# The disks start empty, unless SKYSCAT_DISKS names a folder to keep them in.
set -euo pipefail

if (($$ != 1)); then
    if ((EUID != 0)) || ! command -v ip >/dev/null; then
        echo "$0: this needs root, and Debian's package iproute2" >&2
        exit 2
    fi
    exec unshare --pid --kill-child --mount-proc --net --uts --ipc "$0" "$@"
fi

mount -t tmpfs tmpfs /run
printf '127.0.0.1 localhost\n192.0.2.1 node1\n192.0.2.2 node2\n' >/run/hosts
mount --bind /run/hosts /etc/hosts
disks=${SKYSCAT_DISKS:-/run/disks}
mkdir -p /run/disk /run/bin "$disks/node1" "$disks/node2"

# What a launcher has in place of ssh.
cat >/run/bin/rsh <<'END'
#!/bin/sh
host=$1
shift
exec nsenter --target "$(cat "/run/$host.pid")" --net --uts --ipc --mount sh -c "$*"
END
chmod +x /run/bin/rsh

echo $$ >/run/node1.pid
mkfifo /run/node2.started
unshare --net --uts --ipc --mount sh -c 'echo $$ >/run/node2.started; exec sleep infinity' &
cat /run/node2.started >/run/node2.pid
ip link add eth0 type veth peer name eth0 netns "$(</run/node2.pid)"
for number in 1 2; do
    /run/bin/rsh "node$number" "set -e
        hostname node$number
        ip link set lo up
        ip address add 192.0.2.$number/24 dev eth0
        ip link set eth0 up
        mount -t tmpfs tmpfs /dev/shm
        mount --bind '$disks/node$number' /run/disk"
done
for host in node1 node2; do  # MPI passes over an interface that is still coming up
    /run/bin/rsh $host 'until ip link show eth0 | grep -q "state UP"; do sleep 0.1; done'
done

export XDG_CACHE_HOME=/run/disk/cache NUMBA_CACHE_DIR=/run/disk/numba NUMBA_NUM_THREADS=1 OMP_NUM_THREADS=1
export HYDRA_LAUNCHER=rsh HYDRA_LAUNCHER_EXEC=/run/bin/rsh HYDRA_HOST_FILE=/run/nodes
export MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self
printf 'node1\nnode2\n' >/run/nodes
"$@"
