"""Chooses the EFA, NCCL and Neuron variables for an instance."""

from launcher.hardware.instance import Instance
from launcher.plan import Variable, Word
from launcher.settings.kinds import Device

_NEURON_ROOT_PORT = 62182


def fabric_variables(instance: Instance) -> dict[str, Word]:
    """Returns few variables on purpose: aws-ofi-nccl picks protocol and buffers itself, and older advice does harm.

    FI_EFA_USE_DEVICE_RDMA aborts a GPU job on EFA without RDMA read, NCCL_PROTO=simple only slows it, and
    RDMAV_FORK_SAFE breaks newer kernels.
    """
    variables: dict[str, Word] = {}
    if instance.device is Device.CPU:
        return variables
    if instance.efa_interfaces:
        variables |= {"FI_PROVIDER": "efa", "FI_EFA_FORK_SAFE": "1"}
    if instance.device is Device.GPU:
        variables["NCCL_DEBUG"] = "WARN"
        if instance.on_aws:
            variables["NCCL_SOCKET_IFNAME"] = "^docker,lo,veth"
    else:
        variables["NEURON_RT_ROOT_COMM_ID"] = Variable("MASTER_ADDR", f":{_NEURON_ROOT_PORT}")
        if instance.efa_interfaces:
            variables["FI_EFA_USE_DEVICE_RDMA"] = "1"
    return variables
