"""Loads a batch so that it depends only on its place in the epoch: not on the worker, the rank or what came before."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from . import generators

# Added to a sample's seed, it gives one that no sample has.
_COLLATE = 1 << 40


class Job(NamedTuple):
    indices: Any
    seed: int
    """That of the first sample. The others count up from it."""
    weight: float
    samples: int
    """Of the global batch."""


class SeededDataset:
    """Seeding takes longer than loading a small sample, so only the generators that are seen in use are seeded."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._generators: list[generators.Generator] = []
        self._for_samples: set[int] = set()
        self._for_collate: set[int] = set()
        self._gives_lists = False

    def __getitem__(self, job: Job) -> tuple[Any, float, int]:
        is_first = not self._generators
        if is_first:  # not earlier, since a worker has its own copies, and its worker_init_fn may make more
            self._generators = [*generators.on_host().values(), *generators.held_by([self.dataset, self._collate])]
        while True:
            outside = [generator.state_dict() for generator in self._generators]
            missed = False
            try:
                batch = self._load(job, self._call_and_watch if is_first else self._call)
            finally:
                for number, (generator, state) in enumerate(zip(self._generators, outside)):
                    is_seeded = is_first or number in self._for_samples or number in self._for_collate
                    if is_seeded or not generator.is_same(generator.state_dict(), state):
                        generator.load_state_dict(state)
                        missed |= not is_seeded
            if not missed:
                return batch, job.weight, job.samples
            is_first = True

    def _load(self, job: Job, call: Callable[..., Any]) -> Any:
        return call(self._collate, self._samples(job, call), job.seed + _COLLATE, self._for_collate)

    def _samples(self, job: Job, call: Callable[..., Any]) -> Any:
        used, get_many = self._for_samples, getattr(self.dataset, "__getitems__", None)
        if not self._is_batched:
            return call(self.dataset.__getitem__, job.indices, job.seed, used)
        if get_many and not (used and self._gives_lists):
            samples = call(get_many, job.indices, job.seed, used)
            self._gives_lists = isinstance(samples, list) and len(samples) == len(job.indices)
            if not (used and self._gives_lists):
                return samples
        get = (lambda index: get_many([index])[0]) if get_many else self.dataset.__getitem__
        if not used and call == self._call:
            return [get(index) for index in job.indices]
        return [call(get, index, seed, used) for seed, index in enumerate(job.indices, job.seed)]

    def _call(self, function: Callable[[Any], Any], argument: Any, seed: int, used: set[int]) -> Any:
        for number in used:
            generators.seed_one(self._generators[number], number, seed)
        return function(argument)

    def _call_and_watch(self, function: Callable[[Any], Any], argument: Any, seed: int, used: set[int]) -> Any:
        for number, generator in enumerate(self._generators):
            generators.seed_one(generator, number, seed)
        before = [generator.state_dict() for generator in self._generators]
        result = function(argument)
        for number, generator in enumerate(self._generators):
            if not generator.is_same(generator.state_dict(), before[number]):
                used.add(number)
        return result
