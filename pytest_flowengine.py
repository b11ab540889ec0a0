"""flowengine's pytest fixtures.

pytest imports this module in every project that has flowengine installed. So it stands outside the
package, and imports flowengine only when a test asks for a fixture.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from flowengine import AsyncEngine


@pytest.fixture
def flow_engine() -> Iterator[Callable[..., Awaitable[AsyncEngine]]]:
    """`await flow_engine(devices, **options)` opens an AsyncEngine, which is closed after the test.

    The test fails if the engine still has a request in flight, or a handle that is not released.
    """
    from flowengine import AsyncEngine

    engines: list[AsyncEngine] = []

    async def open_engine(*arguments: Any, **options: Any) -> AsyncEngine:
        engines.append(await AsyncEngine(*arguments, **options).__aenter__())
        return engines[-1]

    yield open_engine
    leaks = [leak for engine in engines for leak in engine._runtime.leftovers()]
    for engine in engines:
        engine._runtime.close()
    if leaks:
        pytest.fail(f"the test left {', and '.join(leaks)}", pytrace=False)


@pytest.fixture(params=range(8), ids="seed{}".format)
def flow_seed(request: pytest.FixtureRequest) -> int:
    """Runs the test eight times. As a SimulatedDevice's `seed`, it shuffles the completions."""
    return int(request.param)
