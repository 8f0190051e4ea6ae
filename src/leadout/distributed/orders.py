"""What rank 0 decides for all ranks."""

import json
from typing import NamedTuple

from leadout.backends.paging import CacheGroup
from leadout.cache.sizing import CachePlan
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.distributed.link import Message


class Orders(NamedTuple):
    # After the steps that make the model fit.
    options: EngineOptions
    cache: CachePlan

    def to_message(self) -> Message:
        # A group is no key of JSON.
        cache = vars(self.cache) | {"pages": list(self.cache.pages.items())}
        return {"options": options_to_json(self.options), "cache": cache}

    @classmethod
    def from_message(cls, message: Message) -> "Orders":
        pages = {CacheGroup(*group): count for group, count in message["cache"]["pages"]}
        cache = message["cache"] | {"pages": pages}
        return cls(options_from_json(message["options"]), CachePlan(**cache))


def options_to_json(options: EngineOptions) -> str:
    """Without speculation, which is rank 0's alone."""
    return json.dumps(
        {name: value for name, value in vars(options).items() if name != "speculative"}
    )


def options_from_json(text: str) -> EngineOptions:
    return EngineOptions(
        **json.loads(text), speculative=SpeculativeConfig.parse({"method": "none"})
    )
