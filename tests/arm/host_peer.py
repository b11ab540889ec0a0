"""A pytest plugin for the emulated Python, with which `peer` asks the host's ONNX Runtime.

That is much quicker than emulating it, and shows that the results on Arm are those on x86.
"""

import os
import pickle
import subprocess
import sys
from functools import partial
from types import SimpleNamespace


def pytest_configure(config):
    sys.modules["onnxruntime"] = SimpleNamespace(set_default_logger_severity=lambda _: None)
    from tests.support import nets

    command = [os.environ["FLOWENGINE_TEST_HOST_PYTHON"], "-m", __name__]
    host = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    config.add_cleanup(host.communicate)
    nets.peer = partial(_ask, host)


def _ask(host, model, feed):
    pickle.dump((model, feed), host.stdin)
    host.stdin.flush()
    return pickle.load(host.stdout)


if __name__ == "__main__":
    from tests.support.nets import peer

    while sys.stdin.buffer.peek():
        pickle.dump(peer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.flush()
