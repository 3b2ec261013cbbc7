"""Makes a local disk the node's scratch space. Unless told to, it formats nothing that may hold data."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from launcher.agent.files import file_lock

LABEL = "launcher-scratch"
"""This label marks a file system as made here, so that it is mounted again and never formatted again."""

_SCRATCH_MODELS = re.compile(
    r"Amazon EC2 NVMe Instance Storage|Microsoft NVMe Direct Disk.*|nvme_card\d*|EphemeralDisk"
)
"""These are the local disks of AWS, Azure and Google Cloud, which are erased when the machine stops."""
_MOST_BYTES_TO_SCAN = 16 << 30


class StepError(Exception):
    """A node set-up step cannot be done. The message names the cause and the cure."""


def prepare_scratch(device: str, path: str, sudo: bool, erase: bool = False) -> str:
    def run(*command: str) -> str:
        words = [*(("sudo", "--non-interactive") if sudo else ()), *command]
        environment = {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"}
        done = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            message = " ".join(done.stderr.split()).rstrip(".")
            raise StepError(f"{command[0]} failed: {message}. This step needs root, or sudo=true")
        return done.stdout

    if not Path(device).is_block_device():
        raise StepError(f"{device} is not a block device here. `lsblk` lists this node's")
    device, path = os.path.realpath(device), os.path.realpath(path)
    # Two jobs on one node take turns. Every user can open /dev, and the lock ends with the process.
    with file_lock(Path("/dev")):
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
        if not (found or erase or _is_known_scratch(device, run)):
            raise StepError(
                f"{device} is not known to be scratch: it is no instance store, and may hold raw data. "
                "If it holds nothing that you want, give this step erase=true"
            )
        run("mkdir", "-p", path)
        if not found:
            run("mkfs.ext4", "-q", "-m", "0", "-E", "nodiscard", "-L", LABEL, device)
        run("mount", "-o", "noatime", device, path)
        run("chmod", "1777", path)
        return f"{'mounted' if found else 'formatted and mounted'} {device} at {path}"


def _is_known_scratch(device: str, run: Callable[..., str]) -> bool:
    """Returns whether the device is an instance store, an array of those, or small enough to read and all zeros."""
    listing = run("lsblk", "--json", "--bytes", "--inverse", "--output", "NAME,MODEL,SIZE", device)
    [disk] = json.loads(listing)["blockdevices"]
    if is_instance_store(disk):
        return True
    if int(disk["size"]) > _MOST_BYTES_TO_SCAN:
        return False
    try:
        run("cmp", "--silent", f"--bytes={disk['size']}", device, "/dev/zero")
    except StepError:
        return False
    return True


def is_instance_store(disk: Mapping[str, Any]) -> bool:
    """`disk` is from `lsblk --inverse`, where a device's children are those that it is built on."""
    if parts := disk.get("children"):
        return all(map(is_instance_store, parts))
    return bool(_SCRATCH_MODELS.fullmatch((disk["model"] or "").strip()))
