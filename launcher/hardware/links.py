"""Guesses how fast a job's GPUs exchange data. The figures are assumed, and none has been measured."""

from launcher.hardware.instance import Instance

_WITH_NVLINK = ("V100", "A100", "H100", "H200", "B200", "B300")
_NVLINK = 200e9
_PCIE = 8e9
_AN_EFA_INTERFACE = 10e9
_ETHERNET = 2e9


def bytes_a_second(instance: Instance, nodes: int) -> float:
    """Returns the rate of the slowest link in a ring. Outside AWS, the network is taken to match the node."""
    within = _NVLINK if any(name in instance.device_name for name in _WITH_NVLINK) else _PCIE
    if nodes == 1 or not instance.on_aws:
        return within
    return min(within, _AN_EFA_INTERFACE * instance.efa_interfaces or _ETHERNET)
