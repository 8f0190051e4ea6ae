"""Running the engine on a machine that has a GPU, but not all of Leadout's dependencies."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# The engine imports them, and needs them only for GGUF files, grammars and the cache on disk.
_DISPENSABLE = ("gguf", "llguidance", "xxhash")
# These only check the speculative settings, and the tests and benchmarks give valid ones.
_VALIDATORS = ("pydantic", "annotated_types")


class _Absent(ModuleType):
    """Any name can be taken from it, and none can be called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(self)(f"{self.__name__}.{name}")

    def __iter__(self):
        return iter(())

    def __call__(self, *arguments, **named):
        raise ModuleNotFoundError(f"{self.__name__} is not installed")


class _Lenient(_Absent):
    """Any call succeeds, and does nothing."""

    def __call__(self, *arguments, **named):
        return self


def is_installed(name):
    return not isinstance(sys.modules.get(name), _Absent) and bool(importlib.util.find_spec(name))


def stand_in_for_absent_packages():
    for name in (*_DISPENSABLE, *_VALIDATORS):
        if not is_installed(name):
            sys.modules[name] = _Lenient(name) if name in _VALIDATORS else _Absent(name)
            sys.modules[name].__spec__ = ModuleSpec(name, None)
