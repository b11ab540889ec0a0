"""`InferenceSession`: one model, on an engine that it shares with the process's other sessions."""

import copy
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flowengine.compat import async_runs, errors
from flowengine.compat.binding import IOBinding
from flowengine.compat.descriptions import ModelMetadata, NodeArg, describe
from flowengine.compat.engines import shared_engine
from flowengine.compat.options import RunOptions, SessionOptions, options_in_model
from flowengine.compat.profiling import Profile
from flowengine.compat.providers import CPU, Options, Providers, choose, devices_of
from flowengine.compat.values import OrtValue
from flowengine.devices import host
from flowengine.devices.errors import DeviceError
from flowengine.devices.sync.cancellation import Interrupted
from flowengine.engine import Engine, Model
from flowengine.forms import Form, declared_parts
from flowengine.inputs import listed
from flowengine.ops.errors import FlowError, InputError, ModelError
from flowengine.schedulers.execution.nesting import Caller, callers
from flowengine.variants import Variants


class InferenceSession:
    """ONNX Runtime's `InferenceSession`. Any number of threads may run it at once.

    Its model is freed when the session is garbage-collected, and its engine with the last session.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Options] | None = None,
        *,
        enable_fallback: bool | int = True,
        disabled_optimizers: Iterable[str] | None = None,
        read_config_from_model: bool | int | None = None,
        **others: Any,
    ) -> None:
        """With `enable_fallback`, a session whose providers fail warns, and moves to the CPU.

        With `read_config_from_model`, options in the model's metadata replace `sess_options`.
        """
        if not isinstance(sess_options, SessionOptions | None):
            problem = f"sess_options must be flowengine's own, got {type(sess_options)}"
            raise errors.also(InputError(problem), TypeError)
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            problem = f"a session takes a path or bytes, got {type(path_or_bytes).__name__}"
            raise errors.also(InputError(problem), TypeError)
        if names := sorted(disabled_optimizers or ()):
            warnings.warn(f"flowengine has no optimiser {listed(names)} to disable", stacklevel=2)
        for keyword in others:  # ONNX Runtime takes any, and libraries pass their own on to it
            warnings.warn(f"the keyword {keyword!r} has no effect in flowengine", stacklevel=2)
        self._source = source = os.fspath(path_or_bytes)
        # Libraries read these two of ONNX Runtime's private attributes.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._may_fall_back = bool(int(enable_fallback))

        self._use(sess_options or SessionOptions())
        try:
            chosen = choose(providers, provider_options)
        except InputError as error:  # ONNX Runtime falls back from this too
            self._fall_back(error, {})
        else:
            try:
                self._open(chosen)
            except DeviceError as error:
                self._fall_back(error, chosen)
        if isinstance(source, str) and Path(source).exists():  # it may be loaded again after chdir
            self._source = str(Path(source).absolute())
        if read_config_from_model is None:
            read_config_from_model = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
        config = self.get_modelmeta().custom_metadata_map.get("ort_config")
        if int(read_config_from_model) and config is not None:
            self._use(options_in_model(config))
            self._open(self._providers)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs in that order, or with None all of them."""
        names = self._checked_outputs(output_names) if output_names else self._model.outputs
        self._require_own_process()
        if isinstance(input_feed, Mapping) and OrtValue in map(type, input_feed.values()):
            input_feed = {
                name: x._for(self._engine) if isinstance(x, OrtValue) else x
                for name, x in input_feed.items()
            }
        providers = self._providers  # another thread may fall back meanwhile
        try:
            outputs = self._run(input_feed, run_options, None, False)
        except FlowError as error:
            failure = errors.of_run(error, self._fits_declarations(input_feed))
            if not isinstance(failure, errors.EPFail):
                raise failure from error.__cause__
            self._fall_back(failure, providers)
            return self.run(list(names), input_feed, run_options)
        return [outputs[name] for name in names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Returns at once. Another thread then calls `callback(outputs, user_data, error)`.

        `error` is empty, or else is the message of a run that failed and has no outputs.
        """
        names, feed = copy.copy(output_names), dict(input_feed)  # the caller may reuse them
        if missing := [name for name in self._model.inputs if name not in feed]:
            raise errors.also(
                InputError(f"missing input {listed(missing)}"), errors.InvalidArgument
            )

        def run_and_report() -> None:
            try:
                outputs, problem = self.run(names, feed, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error) or repr(error)
            try:
                callback(outputs, user_data, problem)
            except BaseException as error:  # which has no caller to go to
                sys.excepthook(type(error), error, error.__traceback__)

        async_runs.start(run_and_report)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, with each output an `OrtValue` on the host."""
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not (isinstance(iobinding, IOBinding) and iobinding._session is self):
            raise InputError("an IOBinding can be run only by the session that it was made for")
        self._require_own_process()
        try:
            iobinding._run(run_options)
        except FlowError as error:
            raise errors.also(error, RuntimeError) from error.__cause__

    def get_inputs(self) -> list[NodeArg]:
        return list(self._description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the file. A run may give them or leave them out."""
        return list(self._description.overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._description.metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {name: dict(options) for name, options in self._providers.items()}

    def set_providers(
        self, providers: Providers = None, provider_options: Sequence[Options] | None = None
    ) -> None:
        """Loads the model again, on those providers."""
        self._open(choose(providers, provider_options))

    def enable_fallback(self) -> None:
        """If a device fails under `run`, the session warns, moves to the CPU and runs again."""
        self._may_fall_back = True

    def disable_fallback(self) -> None:
        """A run that fails is never repeated on other providers."""
        self._may_fall_back = False

    def end_profiling(self) -> str:
        """Saves the trace, and returns the file's name. That is empty if there was no profiling."""
        return self._profile.end() if self._profile else ""

    def _use(self, options: SessionOptions) -> None:
        self._options, self._load_options = options, options._for_loading()
        self._threads = max(options.intra_op_num_threads, 0) or None
        self._is_profiled, self._prefix = options.enable_profiling, options.profile_file_prefix

    def _open(self, providers: Mapping[str, Options]) -> None:
        devices, threads = devices_of(providers), self._threads
        try:
            # A trace covers a whole engine, and would record and slow the other sessions' runs.
            engine = (
                Engine(devices, threads=threads)
                if self._is_profiled
                else shared_engine(devices, threads)
            )
            model = Model(Variants(engine._runtime, self._source, self._load_options))
            if (header := model._interface.header) is None:
                model.close()
                problem = "a session takes an ONNX model: load a TFLite one with an Engine"
                raise ModelError(problem, stage="format")
        except FlowError as error:
            raise errors.of_load(error) from error.__cause__
        self._engine, self._model, self._description = engine, model, describe(model, header)
        self._profile = Profile(engine, self._prefix) if self._is_profiled else None
        self._providers, self._process = providers, host.process_id()

    def _require_own_process(self) -> None:
        if self._process != host.process_id():  # an engine's threads do not survive fork
            self._open(self._providers)

    def _fall_back(self, error: Exception, providers: Mapping[str, Options]) -> None:
        """Moves to the CPU, or raises the error if that is not allowed or would not help."""
        if not self._may_fall_back or list(providers) == [CPU]:
            raise error from error.__cause__
        warnings.warn(f"{error}. The session falls back to {CPU}", stacklevel=3)
        self._open({CPU: providers.get(CPU, {})})

    def _checked_outputs(self, names: Iterable[str]) -> Iterable[str]:
        known = self._model.outputs
        if isinstance(names, str):
            problem = f"output_names must be a list of names, got {names!r}"
            raise errors.also(InputError(problem), TypeError)
        names = list(names)
        if unknown := [name for name in names if name not in known]:
            problem = f"the model has no output {listed(unknown)}: it gives {listed(known)}"
            raise errors.also(InputError(problem), errors.InvalidArgument)
        return names

    def _run(
        self, feed: Any, options: RunOptions | None, into: Any, keep_on_device: bool
    ) -> dict[str, Any]:
        """Raises flowengine's plain errors: ONNX Runtime's class depends on the way of running."""
        if options is None:
            return self._model.run(feed, into=into, keep_on_device=keep_on_device)
        if not isinstance(options, RunOptions):
            raise InputError(f"run_options must be flowengine's own, got {type(options)}")
        cancellation, outer = options._cancellation, callers.get()
        try:
            callers.set((*outer, Caller(cancellation)))
            cancellation.check()
            return self._model.run(feed, into=into, keep_on_device=keep_on_device)
        except Interrupted:
            cancellation.check()
            raise  # a stream around this call has stopped it
        finally:
            callers.set(outer)
            if options._frees_idle_memory:
                runtime = self._engine._runtime
                for device in runtime.devices:
                    runtime.budget.empty_pool(device.memory)

    def _fits_declarations(self, feed: Any) -> bool:
        """Whether the inputs have the names, types and shapes that the model declares."""
        try:
            inputs, given, _ = self._model._signature.check(feed, [])
            shapes = {name: data.shape for name, data in inputs.items()}
            declared_parts(self._model._interface, Form(given, shapes))
        except InputError:
            return False
        return True
