#!/usr/bin/env bash
# Runs C++ tests on the real AVX-512 kernels, on an emulated Skylake-X. Bochs emulates a whole PC, so
# this boots Debian's kernel from a CD image that holds the test program.
# Usage: scripts/test_avx512.sh TEST_PROGRAM WORK_DIRECTORY [GTEST_FILTER]
set -euo pipefail

program=$(realpath "${1:?name the test program}")
filter=${3:-*.Alone/*:*.FewQueriesOverManyKeys/causal:Int8.*:TopKeys.*:Linear.*:Rotary.*}
mkdir -p "$2"
cd "$2"
mkdir -p root/{dev,proc} cd

# The kernel's package is only unpacked: installing it would change how this machine boots.
if [[ ! -f cd/vmlinuz ]]; then
  package=$(apt-cache depends linux-image-cloud-amd64 | awk '$1 == "Depends:" { print $2 }')
  apt-get download "$package"
  dpkg-deb --fsys-tarfile "$package"_*.deb | tar --extract --to-stdout --wildcards './boot/vmlinuz*' > vmlinuz
  mv vmlinuz cd/
fi

strip -o root/tests "$program"
cp /bin/busybox root/
ldd "$program" | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory root
cat > root/init << END
#!/busybox sh
/busybox mount -t proc proc /proc
ATTENTIONGRID_ISA=avx512 /tests --gtest_color=no --gtest_filter='$filter'
echo "Exit status: \$?"
/busybox sleep 1
/busybox poweroff -f
END
chmod +x root/init
(cd root && find . | /bin/busybox cpio -o -H newc) > cd/initrd

# Bochs misreports the sizes for XSAVEC and XSAVES (321 and 323), and Linux would turn AVX off.
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 cd/
echo 'default vmlinuz initrd=initrd console=ttyS0,115200 quiet mitigations=off clearcpuid=321,323' \
  cryptomgr.notests > cd/isolinux.cfg
genisoimage -quiet -output boot.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table cd

cat > bochsrc << END
cpu: model=corei7_skylake_x, ips=200000000, reset_on_triple_fault=0
memory: guest=1024, host=1024
romimage: file=/usr/share/bochs/BIOS-bochs-latest
vgaromimage: file=/usr/share/vgabios/vgabios.bin
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial.log
display_library: term
speaker: enabled=0
sound: driver=dummy
log: bochs.log
END

# Debian's Bochs starts in its debugger, and draws on a terminal that blocks unless it is read.
: > serial.log
printf 'continue\nquit\n' > commands
TERM=vt100 stdbuf --output=L bochs -q -f bochsrc -rc commands < /dev/null 2>&1 | while read -r line; do
  if [[ $line =~ connected\ to\ screen\ \"(.*)\" ]]; then cat "${BASH_REMATCH[1]}" &> /dev/null & fi
done &
tail --follow --lines +1 --pid $! serial.log
grep --quiet '^Exit status: 0' serial.log && ! grep --quiet 'PASSED  ] 0 tests' serial.log
