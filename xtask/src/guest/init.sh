#!/bin/busybox sh
# The guest's first process. A failure ends it, the kernel panics, and QEMU exits with no status.
set -e
/bin/busybox --install -s /bin
. /settings # driver, rdma, ipv4, ipv6
mkdir -p /dev /sys /proc /host /rw /new
mount -t devtmpfs dev /dev
mount -t sysfs sys /sys
mount -t proc proc /proc
# A module for an instruction set that the emulated processor lacks refuses to load.
for module in /modules/*.ko; do insmod "$module" || :; done

# The host's files, under an overlay that takes the writes.
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,ro,cache=loose host /host
mount -t tmpfs rw /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/host,upperdir=/rw/upper,workdir=/rw/work root /new
for dir in dev sys proc; do mount --bind "/$dir" "/new/$dir"; done
mkdir -p /dev/shm /dev/pts
mount -t tmpfs shm /new/dev/shm
mount -t devpts pts /new/dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

ip link set lo up
ip link add "${driver}net" type dummy
ip link set "${driver}net" mtu 4200 up # room for the 4096-byte RDMA MTU
ip address add "$ipv4/24" dev "${driver}net"
chroot /new "$rdma" link add "${driver}0" type "$driver" netdev "${driver}net"
ip address add "$ipv6/64" dev "${driver}net" # last, so that rxe's GID 1 is the IPv4 one
chmod 666 /dev/infiniband/*                  # udev's job on a real system
ulimit -l unlimited
ulimit -n 65536

# The kernel patches its own code as it boots and loads modules. Under QEMU 7.2 a second processor can
# keep running a half-made patch, which ends in "Oops: int3". So that one starts only now.
# `-accel tcg,thread=single` cures it too, but makes the suite take twice as long.
# It also patches the functions that draw a secret at their first use, so those are used now.
for own in 127.0.0.1 ::1; do
    ping -c 1 -W 1 "$own" >/dev/null 2>&1 || :
    nc -w 1 "$own" 1 </dev/null 2>/dev/null || :
done
echo 1 >/sys/devices/system/cpu/cpu1/online

# A virtio port can be opened only once, which would break ">/dev/stderr", so the job gets pipes.
port() { echo "/dev/$(basename "$(dirname "$(grep -lx "$1" /sys/class/virtio-ports/*/name)")")"; }
mkfifo -m 666 /stdout /stderr
cat /stdout >"$(port stdout)" &
out=$!
cat /stderr >"$(port stderr)" &
err=$!
cp /job /dev/.job
set +e
chroot /new /bin/sh /dev/.job </dev/null >/stdout 2>/stderr
status=$?

# Let the output drain, but do not wait for processes left in the background.
(sleep 5; kill $out $err) 2>/dev/null &
wait $out $err
echo $status >"$(port status)"
reboot -f # ends QEMU, which runs with -no-reboot
