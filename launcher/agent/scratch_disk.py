"""Makes a local disk the node's scratch space. It formats nothing that is in use or holds a signature."""

from __future__ import annotations

import fcntl
import json
import os
import subprocess
from pathlib import Path

LABEL = "launcher-scratch"
"""Marks a file system as made here, so that it is mounted again and never formatted again."""


class StepError(Exception):
    """A node set-up step cannot be done. The message names the cause and the cure."""


def prepare_scratch(device: str, path: str, sudo: bool) -> str:
    def run(*command: str) -> str:
        words = [*(("sudo", "--non-interactive") if sudo else ()), *command]
        environment = {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"}
        done = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            said = " ".join(done.stderr.split()).rstrip(".")
            raise StepError(f"{command[0]} failed: {said}. This step needs root, or sudo=true")
        return done.stdout

    if not Path(device).is_block_device():
        raise StepError(f"{device} is not a block device here. `lsblk` lists this node's")
    device, path = os.path.realpath(device), os.path.realpath(path)
    # Two jobs on one node take turns. Every user can open /dev, and the lock ends with the process.
    lock = os.open("/dev", os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        [disk] = json.loads(run("lsblk", "--json", "--output", "NAME,MOUNTPOINT", device))["blockdevices"]
        if os.path.ismount(path) and os.stat(path).st_dev == os.stat(device).st_rdev:
            return f"{device} is mounted at {path} already"
        if disk["mountpoint"]:
            raise StepError(
                f"{device} is mounted at {disk['mountpoint']}. Use that folder, or another device"
            )
        if disk.get("children"):
            raise StepError(
                f"{device} is not blank: it holds {disk['children'][0]['name']}. Name another device"
            )
        if os.path.ismount(path) or (os.path.exists(path) and os.listdir(path)):
            raise StepError(f"{path} is in use, and a mount would hide what is in it. Choose another path")
        # Without an option that erases, wipefs only lists.
        found = json.loads(run("wipefs", "--json", "--no-act", device) or "{}").get("signatures", [])
        if foreign := [sign["type"] for sign in found if (sign["type"], sign["label"]) != ("ext4", LABEL)]:
            raise StepError(
                f"{device} is not blank: it holds {foreign[0]}. Name another device, or wipe it yourself"
            )
        run("mkdir", "-p", path)
        if not found:
            run("mkfs.ext4", "-q", "-m", "0", "-E", "nodiscard", "-L", LABEL, device)
        run("mount", "-o", "noatime", device, path)
        run("chmod", "1777", path)
        return f"{'mounted' if found else 'formatted and mounted'} {device} at {path}"
    finally:
        os.close(lock)
