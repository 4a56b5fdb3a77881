import asyncio

import pytest

from a2a_actors import ConfigError, open_runtime, serve
from bench.probe import agent


async def enter(**options):
    async with open_runtime(agent, **options):
        pass


def test_on_asyncio():
    with pytest.raises(ConfigError, match="use open_asyncio_runtime"):
        asyncio.run(enter())


async def test_with_a_dict_of_limits():
    with pytest.raises(ConfigError, match="takes a HandlerLimits"):
        await enter(limits={"turn_timeout": 1})


@pytest.mark.parametrize("served", [agent, {"/probe": agent}])
async def test_serving_an_agent_in_place_of_its_runtime(served):
    with pytest.raises(ConfigError, match="serve takes a runtime"):
        await serve(served, port=0)
