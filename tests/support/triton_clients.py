"""Triton's HTTP and gRPC clients behind one interface, so that both can take the same tests."""

import re
from contextlib import contextmanager

import gevent
import pytest
import tritonclient.grpc
import tritonclient.http
from google.protobuf.json_format import MessageToDict
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.nets import wait_until

CODES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 404: "NOT_FOUND", 409: "ALREADY_EXISTS"}
CODES |= {413: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE", 504: "DEADLINE_EXCEEDED"}


class TritonClient:
    """Each has one connection, which is its own. Other attributes are those of Triton's client."""

    def __init__(self, server):
        self.server = server
        self.client = self.connect()

    def __getattr__(self, name):
        return getattr(self.client, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()

    def tensors(self, feed):
        make = self.library.InferInput
        return [
            make(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for name, x in feed.items()
        ]

    def run(self, model, feed, **options):
        return self.client.infer(model, self.tensors(feed), **options)

    @contextmanager
    def refusal(self, status, cause):
        """Expects the error that goes with this HTTP status."""
        with pytest.raises(InferenceServerException, match=re.escape(cause)) as caught:
            yield
        assert caught.value.status() == self.status(status)

    @contextmanager
    def pending(self, model, feed, **options):
        """Has another client send a request, which is in the queue until that client leaves."""
        length = self.server.queue_length()
        with type(self)(self.server) as other:
            call = other.async_infer(model, self.tensors(feed), **options)
            try:
                # The HTTP client sends only while gevent has control.
                wait_until(lambda: gevent.sleep() or self.server.queue_length() == length + 1)
                yield
            finally:
                self.leave(call)
        wait_until(lambda: self.server.queue_length() == length)


class HttpClient(TritonClient):
    library, status = tritonclient.http, str

    def connect(self):
        return self.library.InferenceServerClient(self.server.url)

    def described(self, method, *arguments, **options):
        return getattr(self.client, method)(*arguments, **options)

    def leave(self, call):
        call._greenlet.kill()  # the library has no public way to abandon a request


class GrpcClient(TritonClient):
    library = tritonclient.grpc

    def connect(self):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        return self.library.InferenceServerClient(self.server.grpc_url, channel_args=options)

    def status(self, status):
        return f"StatusCode.{CODES[status]}"

    def described(self, method, *arguments, **options):
        """As the HTTP client gives it. Protobuf's JSON has 64-bit integers as text."""

        def plain(value, key=None):
            if isinstance(value, dict):
                return {name: plain(each, name) for name, each in value.items()}
            if isinstance(value, list):
                return [plain(each, key) for each in value]
            is_number = re.fullmatch(r"-?\d+", str(value)) and not key.startswith("version")
            return int(value) if is_number else value

        message = getattr(self.client, method)(*arguments, **options)
        found = plain(MessageToDict(message, preserving_proto_field_name=True))
        return found.get("config") or found.get("models") or found

    def async_infer(self, model, tensors, **options):
        return self.client.async_infer(model, tensors, lambda result, error: None, **options)

    def leave(self, call):
        call.cancel()


BOTH = [pytest.param(HttpClient, id="http"), pytest.param(GrpcClient, id="grpc")]
