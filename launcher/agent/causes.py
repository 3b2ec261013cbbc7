"""Lists the kinds of failure: how each is recognised, what cures it, and how often it is worth retrying."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    name: str
    sign: str
    """This pattern is searched for in the reason that the agent or the scheduler gave."""
    cure: str
    tries: int = 2
    """A stage stops once this many attempts in a row have ended so, at the same step."""
    blames_node: bool = False
    """The next attempt avoids the node that has failed, where the back end can arrange that."""


UNSUITED_GPU = (
    r"driver on your system is too old|driver version is insufficient|Found no NVIDIA driver|no kernel image is"
    r"|not compiled with CUDA|forward compatibility was attempted|unsupported display driver"
)
"""PyTorch and CUDA say this when the build does not go with the driver or the GPU."""

OF_MEMORY = ("out_of_memory", "out_of_host_memory")
"""These causes are a lack of a GPU's memory, and of the host's."""

_OWN_ERROR = Cause(
    "error",
    "",
    "Mend what the message names, and give resume any new setting. If the stage runs a script of your own, "
    "edit its copy in the stage's code/ folder, or give resume the entry_script again.",
)
_CAUSES = (
    Cause(
        "budget",
        r"budget\.(hours|dollars)=\S+ is used up",
        "Resume with a larger budget.hours or budget.dollars. What has been spent counts towards it.",
    ),
    Cause(
        "diverged",
        r"training has diverged",
        "Lower model.optim.lr, or use a longer warm-up or a higher precision; or mend the records that are named. "
        "If a leap is harmless, raise trainer.leap_threshold or set it to null. Then resume.",
        tries=1,
    ),
    Cause(
        "unreadable_checkpoint",
        r"cannot read the checkpoint at|no checkpoint in .* is whole",
        "Check that the checkpoints' disk is mounted and that the job's user may read it, then resume.",
    ),
    Cause(
        "hang",
        r"made no progress for",
        "The log has each rank's stack. If the work is only slow, raise hang_timeout.",
        tries=3,
    ),
    Cause(
        "time_limit",
        r"time limit|time is nearly up|missed its deadline",
        "Resume goes on from the newest checkpoint, if there is one. A longer run.time_limit can be given to it.",
    ),
    Cause(
        "hardware",
        r"ECC error|uncorrectable NVLink error|fallen off the bus",
        "A GPU of that node is faulty. Tell the cluster's staff, and resume on other nodes "
        "(on Slurm, with cluster.exclude).",
        blames_node=True,
    ),
    Cause(
        "gpu_driver",
        UNSUITED_GPU,
        "Set `container` or `python` to a PyTorch that is built for this driver and GPU (CUDA 13 needs driver 580 "
        "and Turing or newer; CUDA 12.6 runs on older ones), or choose other nodes. instance_type=cpu uses no GPU.",
        tries=1,
    ),
    Cause(
        "out_of_shared_memory",
        r"shared memory segment /dev/shm|insufficient shared memory",
        "/dev/shm is too small. Raise cluster.shm_size on Kubernetes, or the container's own limit.",
        tries=1,
    ),
    Cause(
        "out_of_memory",
        r"(?<!ray\.exceptions\.)OutOfMemoryError|(CUDA|HIP)( error:|\]:| failure \d* ?')? ?out of memory"
        r"|Failed to CUDA calloc|CUBLAS_STATUS_ALLOC_FAILED",
        "Lower model.train_batch_size or model.max_context_width, set model.activation_checkpointing=true, "
        "or shard over more GPUs. The verb `fit` shows settings with more room.",
    ),
    Cause(
        "out_of_host_memory",
        r"out of (host )?memory|\b(OutOf)?MemoryError|can(no|')t allocate memory|bad_alloc",
        "Ask the cluster for more memory a node, or use fewer processes or data workers on each.",
    ),
    Cause(
        "gpu_unavailable",
        r"the GPU did not start",
        "Run nvidia-smi in a job on that node, and check that the container is given the GPUs.",
        blames_node=True,
    ),
    Cause(
        "disk_hung",
        r"the disk .* did not answer",
        "Check the node's mounts. The log has the stack.",
    ),
    Cause(
        "disk_full",
        r"No space left on device|quota exceeded|disk .*is full",
        "Free some space. The last complete checkpoint is whole.",
        tries=1,
    ),
    Cause(
        "no_network",
        r"couldn't connect to 'http|cannot reach the hub",
        "The node does not reach the hub, and its cache lacks this model. Check the name; or fetch the model where "
        "there is a network, into the HF_HOME that the nodes use.",
    ),
    Cause(
        "rate_limited",
        r"429:? Too Many Requests",
        "The server limits your requests. Export an HF_TOKEN, which has a higher limit on the hub, or resume later.",
    ),
    Cause(
        "not_found",
        r"Repository ?Not ?Found",
        "Check the name on the hub. If it is private, export an HF_TOKEN that may read it.",
        tries=1,
    ),
    Cause(
        "gated_model",
        r"GatedRepo|gated repo|is gated|Access to model \S+ is restricted",
        "Accept the model's terms on its hub page, and export an HF_TOKEN of that account.",
        tries=1,
    ),
    Cause(
        "failed_check",
        r"is not the model that was trained|is no longer the one that|would be cut or dropped"
        r"|the data has changed since|keeps only \d+% of what tuning changed",
        "Do what the message says, then resume.",
        tries=1,
    ),
    Cause(
        "missing_program",
        r"needs \S+ in the job, and it is not|MissingCUDAException",
        "Set `container` to an image that has it, such as the one of docker/Dockerfile, or install it on the nodes.",
        tries=1,
    ),
    Cause(
        "missing_package",
        r"lacks packages: ",
        "Set install_stack=true, or set `python`, `container` or `pre_script` to a place that has them.",
        tries=1,
    ),
    Cause(
        "missing_package",
        r"ModuleNotFoundError|No module named|requirements could not be installed|exited with status 12[67]$",
        "Add it to `requirements`, or set `python`, `container` or `pre_script` to a place that has it. "
        "If it is your own code, set code_dir to a folder that holds both it and the script.",
        tries=1,
    ),
    Cause(
        "wrong_program",
        r"\b(Syntax|Indentation|Tab)Error|unrecognized arguments:|arguments are required:"
        r"|the config has (a fault|\d+ faults):",
        _OWN_ERROR.cure,
        tries=1,
    ),
    Cause(
        "missing_file",
        r"FileNotFoundError|No such file or directory|there is no (file|folder)",
        "Check the path on the nodes. A script runs in a copy of its folder, so data needs an absolute path; "
        "in a container, it must also lie under one of container_mounts, or on Kubernetes on a volume "
        "(cluster.persistent_volume_claims).",
    ),
    Cause(
        "first_collective",
        r"the first collective failed",
        "The ranks cannot reach each other. Set env_vars.NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME and the "
        "firewall; EFA needs a security group that is open to itself both ways.",
    ),
    Cause(
        "collective_timeout",
        r"collective operation timeout|Dist(Backend|Network|Store)Error|NCCL (error|timeout)|nccl\w+Error"
        r"|Timed out waiting \d+ms",
        "One rank fell behind or lost its network. Compare the nodes' logs, set env_vars.NCCL_DEBUG=INFO, "
        "and avoid a node that fails again.",
        tries=3,
    ),
    Cause(
        "node_lost",
        r"\bwas lost|node failed|did not join|cannot reach node|without warning|job is gone",
        "If the same node fails again, avoid it. On a cluster that often loses nodes, raise max_restarts.",
    ),
    Cause(
        "interrupted",
        r"was ended by SIG|pre-empted|evicted|spot capacity",
        "Resume goes on from the newest checkpoint, if there is one.",
    ),
    Cause(
        "killed",
        r"killed by signal (9|15)$|exited with status (137|143)$",
        "Unless somebody ended it, the node ran out of memory. Ask for more, or use fewer processes on each.",
        tries=3,
    ),
)


def cause_of(reason: str) -> Cause:
    return next((cause for cause in _CAUSES if re.search(cause.sign, reason, re.I)), _OWN_ERROR)
