"""Starts `flowengine serve` on a free loopback port, and talks to it."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, process, port, grpc_port=None):
        self.grpc_port, self.grpc_url = grpc_port, f"127.0.0.1:{grpc_port}"
        self.process, self.port, self.url = process, port, f"127.0.0.1:{port}"

    def send(self, path, body=None, headers=()):
        """Returns the connection, without waiting for the answer."""
        connection = http.client.HTTPConnection(self.url, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        return connection

    def ask(self, path, body=None, headers=()):
        return answer_of(self.send(path, body, headers))

    def raw(self, data):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(data)
        return connection

    def queue_length(self):
        return self.metric("flowengine_queue_length")

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == name and s.labels == labels)


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def answer_of(connection):
    with closing(connection):
        response = connection.getresponse()
        is_json = response.getheader("Content-Type") == "application/json"
        return response.status, json.load(response) if is_json else response.read()


@contextmanager
def serving(*arguments, token=None, grpc=False):
    command = [sys.executable, "-m", "flowengine", "serve", "--port", "0", *map(str, arguments)]
    command += ["--grpc-port", "0"] * grpc
    environment = os.environ | ({"FLOWENGINE_SERVE_TOKEN": token} if token else {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield Server(process, *(port_in(process.stdout.readline()) for _ in range(1 + grpc)))
        finally:
            process.kill()


def port_in(line):
    return int(re.fullmatch(r"Serving .* (?:http|grpc)://127.0.0.1:(\d+)\n?", line)[1])
