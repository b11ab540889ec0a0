"""The device that an engine makes from a `SimulatedDevice`."""
