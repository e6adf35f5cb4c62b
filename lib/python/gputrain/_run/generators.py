"""Random number generators of Python, NumPy and PyTorch, behind one interface."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import random
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import torch


class Generator(NamedTuple):
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], Any]
    seed: Callable[[int], Any]
    is_same: Callable[[Any, Any], bool]
    """Whether two of its states are equal."""


def adapt(source: Any) -> Generator | None:
    """None if `source` is no generator."""
    if isinstance(source, torch.Generator):
        return Generator(source.get_state, source.set_state, source.manual_seed, torch.equal)
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return Generator(_python_state(source), source.setstate, source.seed, _is_same)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(source, numpy.random.RandomState):
        return _of_random_state(source)
    if numpy and isinstance(source, numpy.random.Generator):
        bits = source.bit_generator
        load = functools.partial(setattr, bits, "state")
        return Generator(lambda: bits.state, load, lambda seed: load(type(bits)(seed).state), _is_same)
    return None


def _python_state(source: random.Random) -> Callable[[], Any]:
    """The state is 625 Python numbers, so they are made again only when the generator's memory has changed."""
    if type(source) is not random.Random:  # a derived class may keep its state elsewhere
        return source.getstate
    start, end = object.__basicsize__, random.Random.__mro__[1].__basicsize__
    memory = (ctypes.c_char * (end - start)).from_address(id(source) + start)
    known: list[Any] = [None, None]

    def get() -> Any:
        now = memory.raw, source.gauss_next  # type: ignore[attr-defined]
        if now != known[0]:
            known[:] = now, source.getstate()
        return known[1]

    return get


def _of_random_state(source: Any) -> Generator:
    """NumPy takes 40 microseconds to copy its state, so the copy is kept until the generator's memory changes."""
    mersenne_twister = ctypes.c_char * (625 * 4)
    bits: Any = None
    memory: Any = None
    known: list[Any] = [None, None]

    def get() -> Any:
        nonlocal bits, memory
        if source._bit_generator is not bits:
            bits = source._bit_generator
            is_twister = type(bits).__name__ == "MT19937"
            memory = mersenne_twister.from_address(bits.ctypes.state_address) if is_twister else None
        if memory is None:
            return source.get_state(legacy=False)
        now = memory.raw
        # A normal number that is left over from a pair is kept outside that memory.
        if now != known[0] or known[1]["has_gauss"]:
            known[:] = now, source.get_state(legacy=False)
        return known[1]

    def load(state: Any) -> None:
        known[0] = None
        source.set_state(state)

    return Generator(get, load, source.seed, _is_same)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or bool(_flat(one) == _flat(other))


def _flat(state: Any) -> Any:
    if isinstance(state, dict):
        return [_flat(value) for value in state.values()]
    return state.tobytes() if hasattr(state, "tobytes") else state


def _global_sources() -> dict[str, Any]:
    sources = {"torch": torch.default_generator, "random": random.random.__self__}  # type: ignore[attr-defined]
    if numpy := sys.modules.get("numpy"):
        sources["numpy.random"] = numpy.random.rand.__self__
    return sources


@functools.cache
def on_host() -> dict[str, Generator]:
    """Those behind `torch.rand`, `random.random` and `numpy.random.rand`."""
    return {name: generator for name, source in _global_sources().items() if (generator := adapt(source))}


def _on_gpus() -> list[torch.Generator]:
    """This rank's GPU comes first, whatever its number is in this attempt."""
    if not torch.cuda.is_initialized():
        return []
    own, generators = torch.cuda.current_device(), list(torch.cuda.default_generators)
    return generators[own:] + generators[:own]


def capture() -> dict[str, Any]:
    states = {name: generator.state_dict() for name, generator in on_host().items()}
    return {**states, "torch.cuda": [generator.get_state() for generator in _on_gpus()]}


def restore(states: dict[str, Any]) -> None:
    for name, generator in on_host().items():
        if name in states:
            generator.load_state_dict(states[name])
    for on_gpu, state in zip(_on_gpus(), states.get("torch.cuda", [])):
        on_gpu.set_state(state)


def derive(*numbers: object) -> int:
    """A seed of 62 bits."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little") >> 2


def seed_torch(seed: int) -> None:
    for number, generator in enumerate([torch.default_generator, *_on_gpus()]):
        generator.manual_seed(derive(seed, number))


def seed_one(generator: Generator, number: int, seed: int) -> None:
    """`number` tells generators apart. NumPy's and PyTorch's would make the same bits from the same seed."""
    golden_ratio = 0x9E3779B97F4A7C15
    generator.seed(((seed + (number << 48)) * golden_ratio >> 32) & 0xFFFFFFFF)


class Private:
    """A stretch of work, done in pieces, that has the global generators to itself and leaves them as they were."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.states: list[Any] = []

    @contextlib.contextmanager
    def piece(self) -> Iterator[None]:
        generators = list(on_host().values())
        outside = [generator.state_dict() for generator in generators]
        for number, generator in enumerate(generators):
            if self.states:
                generator.load_state_dict(self.states[number])
            else:
                seed_one(generator, number, self._seed)
        try:
            yield
        finally:
            self.states = [generator.state_dict() for generator in generators]
            for generator, state in zip(generators, outside):
                generator.load_state_dict(state)


def held_by(roots: Sequence[Any]) -> list[Generator]:
    """The generators in the attributes of `roots`, such as that of one transform of a dataset."""
    max_depth, max_items = 8, 64  # a longer list is data
    found: list[Generator] = []
    seen = {id(source) for source in _global_sources().values()}

    def visit(value: Any, depth: int) -> None:
        if id(value) in seen or depth > max_depth or isinstance(value, (type, types.ModuleType, torch.Tensor)):
            return
        seen.add(id(value))
        if generator := adapt(value):
            found.append(generator)
            return
        if isinstance(value, (list, tuple, dict)):
            items = (value.values() if isinstance(value, dict) else value) if len(value) <= max_items else ()
        elif isinstance(value, types.MethodType):
            items = [value.__self__]
        elif isinstance(value, types.FunctionType):  # what it names in its module, such as `rng`
            items = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        else:
            items = [*getattr(value, "__dict__", {}).values(), *_own_methods(value)]
        for item in items:
            visit(item, depth + 1)

    for root in roots:
        visit(root, 0)
    return found


def _own_methods(value: Any) -> list[Any]:
    members = vars(type(value))
    return [members[name] for name in ("__getitem__", "__iter__", "__call__", "forward") if name in members]
