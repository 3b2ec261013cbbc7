"""Describes the hardware of one node."""

from dataclasses import dataclass

from launcher.settings.kinds import Device


@dataclass(frozen=True)
class Instance:
    name: str
    device: Device = Device.CPU
    device_count: int = 0
    device_name: str = ""
    device_maker: str = ""
    device_memory_mib: int | None = None
    cores_per_device: int = 1
    """Each logical Neuron core of a device takes a process."""
    efa_interfaces: int = 0
    vcpus: int | None = None
    memory_mib: int | None = None
    on_aws: bool = False
    """If true, `name` is an AWS instance type (without `ml.`) rather than a plain shape."""

    @property
    def processes(self) -> int:
        """Returns the number of processes that fills the node."""
        return max(1, self.device_count * self.cores_per_device)


CPU = Instance("cpu")
