"""The model cache, which keeps whole compiled models in the disk cache.

`models.py` says what an entry is keyed on, `encoding.py` and `decoding.py` turn a compiled model
into bytes and back. devices/cache_writer.py chooses when to write.
"""
