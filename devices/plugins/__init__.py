"""Devices from other packages: the public interface, and its adapter to the private one."""
