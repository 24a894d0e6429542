# Process 1 of a pretend machine, in namespaces of its own. Arguments: name, home, shared, python, installed.
set -eu
[ $$ = 1 ]
hostname "$1"
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/sshd /run/home /run/shared /run/python /run/installed /run/bin
mount --bind "$2" /run/home
mount --bind "$3" /run/shared
mount --bind -o ro "$4" /run/python
mount --bind -o ro "$5" /run/installed
mount -t tmpfs tmpfs /tmp
mount -t tmpfs tmpfs /dev/shm

replace() { cat >"/run/$1" && mount --bind "/run/$1" "/etc/$1"; }
{ grep -v '^ubuntu:\|:54321:' /etc/passwd; echo 'ubuntu:*:54321:54321::/run/home:/bin/bash'; } | replace passwd
echo "127.0.0.1 localhost $1" | replace hosts
: | replace resolv.conf

# The packages are borrowed, so pip makes no `ray` command.
cat >/run/bin/ray <<'END'
#!/bin/sh
PATH=$HOME/.bisweep/venv/bin:$PATH exec python3 -m ray.scripts.scripts "$@"
END
# Nobody becomes root. apt checks the request, and installs nothing.
cat >/run/bin/sudo <<'END'
#!/bin/sh
case $* in
"apt-get update"*) ;;
*"apt-get install"*) exec env "$@" --simulate ;;
*) echo "refused: sudo $*" >&2 && exit 1 ;;
esac
END
chmod 755 /run/bin/*

ip link set lo up
ssh-keygen -q -t ed25519 -N '' -f /run/host_key
/usr/sbin/sshd -f /dev/null -h /run/host_key -o AuthorizedKeysFile=/run/shared/authorized_keys \
    -o StrictModes=no -o PasswordAuthentication=no -o AllowUsers=ubuntu
echo booted
while :; do sleep 1000 & wait; done # and reap orphans
