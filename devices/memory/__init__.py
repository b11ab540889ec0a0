"""Buffers, the memories that they lie in, and the engine's count of who holds them."""
