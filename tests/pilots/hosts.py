"""Machines that only ssh reaches. Each login gets an sshd in namespaces with no network at all."""

import sys
from pathlib import Path

import sexton

_START = """#!/bin/sh -e
ip link set lo up
hostname {name}
mount --bind {directory}/passwd /etc/passwd
{mounts}
exec /usr/sbin/sshd -i -oStrictModes=no -oDisableForwarding=yes -oSetEnv='TMPDIR={temporary} {env}'
"""


class Hosts:
    def __init__(self, directory, temporary):
        self._directory, self._temporary = directory, temporary
        self.config = directory / "ssh_config"
        self.config.write_text("Include /etc/ssh/ssh_config\n")
        self.args = ["-F", str(self.config)]

    def add(self, name, *, shell="/bin/bash", home=None, bare=False, mounts="", env=""):
        """Returns its home. A `bare` one has Python, but neither sexton nor its dependencies."""
        (directory := self._directory / name).mkdir()
        (home := home or directory / "home").mkdir(exist_ok=True)
        others = Path("/etc/passwd").read_text().splitlines(keepends=True)[1:]
        (directory / "passwd").write_text("".join([f"root:x:0:0::{home}:{shell}\n", *others]))
        if bare:
            env += f" PATH={Path(sys._base_executable).parent}:/usr/bin:/bin"
            for hidden in (Path(sexton.__file__).parents[1], sys.prefix):
                mounts += f"\nmount -t tmpfs tmpfs {hidden}"
        values = {"name": name, "directory": directory, "mounts": mounts, "env": env}
        (start := directory / "start").write_text(
            _START.format(**values, temporary=self._temporary)
        )
        start.chmod(0o755)
        self.configure(
            f"Host {name}\nHostKeyAlias node1\nProxyCommand unshare --net --mount --uts {start}"
        )
        return home

    def configure(self, text):
        with self.config.open("a") as file:
            file.write(f"{text}\nHost *\n")
