"""Runs Python where only loopback exists. Elsewhere Ray binds an outward address, asks which cloud
it is on and sends a report, even with its usage statistics off.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import ROOT

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # a node's address is then 127.0.0.1
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
PREPARE = 'ip link set lo up && mount --bind ~/nsswitch.conf /etc/nsswitch.conf && "$@"; exit'


def _namespaces():
    """With process ids of its own, too: whatever Ray leaves running ends with the command."""
    user = ["--map-root-user"] * (os.geteuid() != 0)
    own = ["--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    return ["unshare", *user, *own, "sh", "-c", PREPARE, "sh"]


def run_python(*args, timeout=280):
    """As `support.run_python`. Skips the test where the namespace cannot be made."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
    for tool, package in (("unshare", "util-linux"), ("ip", "iproute2")):
        if not shutil.which(tool, path=path):
            pytest.skip(f"Ray runs only in a network namespace, which needs {tool} ({package})")
    with tempfile.TemporaryDirectory() as home:  # a short path, as Ray's sockets go under it
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # says that this is no cloud
        services = Path("/etc/nsswitch.conf")
        names = re.sub(r"(?m)^hosts:.*", "", services.read_text() if services.exists() else "")
        Path(home, "nsswitch.conf").write_text(f"{names}\nhosts: files\n")  # torch looks peers up
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.lower().endswith("_proxy") and name != "RAY_ADDRESS"
        }
        imports = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
        env |= SETTINGS | {"HOME": home, "RAY_TMPDIR": home, "PATH": path, "PYTHONPATH": imports}
        options = {"env": env, "cwd": home, "capture_output": True, "text": True}
        if (tried := subprocess.run([*_namespaces(), "true"], **options)).returncode:
            pytest.skip(f"Ray runs only in a network namespace, which failed: {tried.stderr}")
        command = [*_namespaces(), sys.executable, *map(str, args)]
        done = subprocess.run(command, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done
