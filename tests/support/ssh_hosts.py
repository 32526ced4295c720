"""Hosts that are simulated as network namespaces, each with a real sshd. It takes root, iproute2 and OpenSSH.

The client has a namespace too, so this machine's own network stays as it is. Keys and settings are thrown away.
"""

import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from support.processes import wait_for

_SERVER = """
ListenAddress {address}
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
PidFile {folder}/{name}.pid
AuthenticationMethods publickey
StrictModes no
PermitUserRC no
SetEnv HOME={folder}/{name} LLMPERF_LOCK_DIR={folder}/{name}/locks
"""
_CLIENT = """
Host {name}
HostName {address}
IdentityFile {folder}/key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
StrictHostKeyChecking accept-new
LogLevel ERROR
BatchMode yes
"""


class SshHosts:
    def __init__(self, folder, names):
        self.names, self._folder, self._id = names, folder, uuid.uuid4().hex[:8]
        self.path = f"{folder}{os.pathsep}{os.environ['PATH']}"
        """For the controller. Its `ssh` reaches the hosts."""

    def tx(self, name, checkout, **variables):
        settings = "".join(f"//env:{key}={value}" for key, value in variables.items())
        return f"--tx=ssh={name}//ssh_config={self._folder}/config//python={sys.executable}//chdir={checkout}{settings}"

    def processes(self, name):
        """Its sshd is one."""
        return list(map(int, _ip("netns", "pids", self._namespace(name)).split()))

    def kill(self, name):
        """All at once, so that none of its processes sees another end."""
        while self.processes(name):
            for ending in (signal.SIGSTOP, signal.SIGKILL):
                for pid in self.processes(name):
                    with suppress(ProcessLookupError):
                        os.kill(pid, ending)

    def unplug(self, name):
        _ip("-n", self._namespace(name), "link", "set", "wire", "down")

    def _namespace(self, name):
        return f"llmperf-{self._id}-{name}"

    def _start(self, stack):
        folder, client = self._folder, self._namespace("client")
        for name in ("client", *self.names):
            _ip("netns", "add", self._namespace(name))
            stack.callback(_ip, "netns", "delete", self._namespace(name))
            stack.callback(self.kill, name)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        (folder / "ssh").write_text(f'#!/bin/sh\nexec ip netns exec {client} {shutil.which("ssh")} "$@"\n')
        (folder / "ssh").chmod(0o755)
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # Without it sshd does not start.
        for number, name in enumerate(self.names):
            host, fields = self._namespace(name), {"folder": folder, "name": name, "address": f"10.0.{number}.2"}
            _ip("-n", client, "link", "add", f"to-{name}", "type", "veth", "peer", "name", "wire", "netns", host)
            for end, (namespace, device) in enumerate([(client, f"to-{name}"), (host, "wire")], 1):
                _ip("-n", namespace, "address", "add", f"10.0.{number}.{end}/24", "dev", device)
                _ip("-n", namespace, "link", "set", device, "up")
            (folder / name).mkdir()
            (folder / f"{name}.config").write_text(_SERVER.format(**fields))
            with (folder / "config").open("a") as config:
                config.write(_CLIENT.format(**fields))
            _ip("netns", "exec", host, shutil.which("sshd"), "-f", folder / f"{name}.config")
            wait_for((folder / f"{name}.pid").exists)


@contextmanager
def started(folder, names="abc"):
    folder.mkdir()
    with ExitStack() as stack:
        hosts = SshHosts(folder, names)
        hosts._start(stack)
        yield hosts


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout
