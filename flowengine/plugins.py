"""The interface through which another package adds a device. docs/plugins.md explains it."""

from flowengine.devices.plugins.interface import Device, Memory, Operand, Region, Step, Workload

__all__ = ["Device", "Memory", "Operand", "Region", "Step", "Workload"]
