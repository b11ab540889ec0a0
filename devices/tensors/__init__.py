"""The handles through which users keep tensors on a device."""
