"""The TFLite importer.

`outline.py` and `metadata.py` describe a file without converting it. A model that comes from the
cache may need those, so this module imports nothing.
"""


def is_tflite(head: bytes) -> bool:
    return head[4:8] == b"TFL3"
