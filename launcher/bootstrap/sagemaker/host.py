"""Describes this host, from the files of SageMaker's container contract."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.agent import contract
from launcher.bootstrap.sagemaker import layout

MODEL = Path("/opt/ml/model")
SCRATCH = Path("/tmp/launcher")
"""/tmp lies on the job's volume; the container's own disk is small."""

_RESOURCES = Path("/opt/ml/input/config/resourceconfig.json")
_CUDA_COMPAT = Path("/usr/local/cuda/compat")
_DRIVER = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class Host:
    hosts: list[str]
    rank: int
    interface: str
    port: int
    """The agents meet on this port, and the entry points on the next."""

    @classmethod
    def read(cls) -> Host:
        resources = json.loads(_RESOURCES.read_text())
        # SageMaker lists algo-10 before algo-2.
        hosts = sorted(resources["hosts"], key=lambda name: (len(name), name))
        return cls(
            hosts,
            hosts.index(resources["current_host"]),
            resources.get("network_interface_name", "eth0"),
            int(os.environ.get("MASTER_PORT", "29500")),
        )

    def environment(self) -> dict[str, str]:
        several = len(self.hosts) > 1
        channels = {
            "SM_CHANNEL_" + re.sub(r"\W", "_", path.name.upper()): str(path)
            for path in Path(layout.CHANNELS).iterdir()
        }
        defaults = {
            "NCCL_SOCKET_IFNAME": self.interface,
            "GLOO_SOCKET_IFNAME": self.interface,
            "HF_HOME": str(SCRATCH / "huggingface"),
            # Scripts that were written for SageMaker's toolkit read these.
            "SM_HOSTS": json.dumps(self.hosts),
            "SM_CURRENT_HOST": self.hosts[self.rank],
            "SM_MODEL_DIR": str(MODEL),
            **channels,
        }
        return {
            **defaults,
            **os.environ,
            **cuda_compatibility(_CUDA_COMPAT, _DRIVER),
            "NNODES": str(len(self.hosts)),
            "NODE_RANK": str(self.rank),
            "MASTER_ADDR": self.hosts[0] if several else "127.0.0.1",
            "MASTER_PORT": str(self.port),
            contract.GRACE_SECONDS: str(layout.GRACE_SECONDS),
            # SageMaker checks the GPUs only of a job that has failed. It then mends the cluster, and starts anew.
            contract.FAULTY_NODE_FILE: str(SCRATCH / "faulty-node"),
            contract.SHARED_STORAGE: "0" if several else "1",
        }


def cuda_compatibility(libraries: Path, driver: Path) -> dict[str, str]:
    """Picks the image's CUDA driver where the host's is older, as the entry point that ours replaces would."""
    with suppress(OSError):
        texts = (driver.read_text(), (libraries / "libcuda.so.1").resolve(strict=True).name)
        host, image = (re.search(r"\b(\d{3})\.(\d+)", text) for text in texts)
        if host and image and list(map(int, host.groups())) < list(map(int, image.groups())):
            return {"LD_LIBRARY_PATH": f"{libraries}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")}
    return {}
