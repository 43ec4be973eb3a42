"""Hosts as they come from the vendor: a password, sudo, and a kernel that is not yet tuned.

The lab's hosts share this machine's kernel, /usr and /dev. So `make_bare` covers all that root
could change there, and checks that it did, before any test gives the ordinary user root.
"""

import os
import signal

from lab.engines import COMPOSE
from lab.machine import HOME, USER, wait_for

PASSWORD = "c0rrect 'horse' $tap\\le"
CPUS = "/sys/devices/system/cpu"
SETTINGS = {
    "vm/nr_hugepages": "0",
    "vm/swappiness": "60",
    "fs/nr_open": "1048576",
    "fs/file-max": "100000",
}
_FAKES = ("/proc/sys/vm", "/proc/sys/fs", CPUS, "/usr/local/sbin")
_PAM = """
auth required pam_unix.so nodelay
account required pam_permit.so
session required pam_permit.so
"""
_CONTROL = """\
Package: docker-compose
Version: 2
Architecture: all
Maintainer: The lab <lab@example.org>
Description: A link to the lab's Compose
"""
# apt is made to forget this machine's packages and mirrors, which also makes it quick.
_PUBLISH = """
rm -f /usr/bin/docker-compose /usr/local/bin/*-compose
rm -rf /etc/apt/sources.list.d /etc/apt/apt.conf.d/* /var/lib/apt/lists /var/cache/apt
: >/var/lib/dpkg/status
mkdir -p /run/package/usr/bin /run/mirror; ln -s "$COMPOSE" /run/package/usr/bin/
cd /run/mirror; dpkg-deb -b /run/package compose.deb
{ cat /run/package/DEBIAN/control; echo Filename: compose.deb; echo Size: $(stat -c %s compose.deb)
  echo SHA256: $(sha256sum <compose.deb | cut -c-64); } >Packages
echo 'deb [trusted=yes] file:/run/mirror ./' >/etc/apt/sources.list
"""
_SUDO_RULES = {"free": "NOPASSWD: ALL", "password": "ALL"}


def make_bare(host):
    """Fake kernel settings, an empty /usr/local/sbin for fake tools, and a password."""
    host.sh(
        "mount --bind /proc/sys /proc/sys; mount -o remount,bind,ro /proc/sys; "
        + "; ".join(f"mount -t tmpfs -o mode=755 tmpfs {folder}" for folder in _FAKES)
    )
    require_fakes(host, *_FAKES)
    host.path("/etc/pam.d/sudo").write_text(_PAM)
    host.path("/etc/pam.d/sshd").write_text(_PAM + "session required pam_limits.so\n")
    host.path("/etc/shadow").write_text(f"root:*:20000::::::\n{USER}:*:20000::::::\n")
    host.sh(f"sed -i 's/^{USER}:\\*/{USER}:x/' /etc/passwd")
    host.sh(f'echo "{USER}:$WORD" | chpasswd -c SHA512', env={"WORD": PASSWORD})
    reset(host)


def require_fakes(host, *folders, kind="tmpfs"):
    assert host.sh(f"stat -f -c %T {' '.join(folders)}").split() == [kind] * len(folders)


def reset(host):
    """Undo what `muster setup` does to the kernel and to /etc, and take sudo away."""
    require_fakes(host, *_FAKES)
    for name, value in SETTINGS.items():
        put(host, f"/proc/sys/{name}", value + "\n")
    for cpu in range(4):
        put(host, f"{CPUS}/cpu{cpu}/cpufreq/scaling_governor", "powersave\n")
        put(host, f"{CPUS}/cpu{cpu}/cpufreq/scaling_available_governors", "performance powersave\n")
    for file in drop_ins(host):
        file.unlink()
    allow_sudo(host, None)


def put(host, path, text, mode=0o644):
    file = host.path(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(mode)


def drop_ins(host):
    folders = ("sysctl.d", "tmpfiles.d", "security/limits.d")
    return [file for name in folders for file in host.path(f"/etc/{name}").glob("*muster*")]


def allow_sudo(host, how):
    """`how` is "free", "password" or None."""
    if how:
        require_fakes(host, *_FAKES)
    rule = f"{USER} ALL=(ALL) {_SUDO_RULES[how]}\n" if how else ""
    defaults = "Defaults !lecture, !fqdn, !syslog, secure_path=/usr/local/sbin:/usr/sbin:/usr/bin\n"
    put(host, "/etc/sudoers", defaults + rule, 0o440)


def offer_compose(host):
    """Let the real apt-get find a package of Compose, and install it for this host alone."""
    for folder in ("/usr", "/var"):
        layer = f"/run/layers{folder}"
        options = f"lowerdir={folder},upperdir={layer}/upper,workdir={layer}/work"
        host.sh(f"mkdir -p {layer}/upper {layer}/work; mount -t overlay -o {options} own {folder}")
    require_fakes(host, "/usr", "/var", kind="overlayfs")
    host.sh("mount -t tmpfs -o mode=755 tmpfs /usr/local/sbin")  # which the overlay has covered
    put(host, "/run/package/DEBIAN/control", _CONTROL)
    host.sh(_PUBLISH, env={"COMPOSE": str(COMPOSE)})


def take_passwords(lab, host):
    """Let sshd take passwords, and apply limits.conf."""
    os.kill(host.sshd.inner, signal.SIGTERM)
    wait_for(lambda: host.sshd.poll() is not None, what="sshd to end")
    lab.start_sshd(host, settings="PasswordAuthentication yes\nUsePAM yes")


def forget_each_other(lab):
    """No host has the user's key, and the controller has no host's."""
    lab.end_user_processes()
    lab.controller.write(f"{HOME}/.ssh/known_hosts", "")
    for host in lab.hosts:
        host.sh("rm -rf .ssh", user=True, cwd=HOME)
