"""A log's own random numbers, and the record of which streams of them its rows have used."""

import json
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbutils._core.checks import whole_number
from nbutils._core.collectives import own_rank


class Draws:
    """Seeded at first use, when the rank is known and a DataLoader has already forked."""

    def __init__(self, seed: int | None, generation: int = 0) -> None:
        self._seed = None if seed is None else whole_number(seed, "seed", 0)
        self._generation = generation
        self._rng: np.random.Generator | None = None
        self.streams: set[str] = set()

    @property
    def rng(self) -> np.random.Generator:
        while self._rng is None:
            entropy, rank = secrets.randbits(128) if self._seed is None else self._seed, own_rank()
            stream = f"{entropy}/{rank}/{self._generation}"
            if stream in self.streams:  # merged in while this log was still empty
                self._generation += 1
                continue
            sequence = np.random.SeedSequence(entropy, spawn_key=(rank, self._generation))
            self._rng = np.random.Generator(np.random.PCG64(sequence))
            self.streams.add(stream)
        return self._rng

    def restarted(self) -> "Draws":
        return Draws(self._seed, self._generation + 1)

    def plain(self) -> dict[str, Any]:
        state = json.dumps(self._rng.bit_generator.state) if self._rng else None
        return {
            "seed": self._seed,
            "generation": self._generation,
            "rng": state,
            "streams": sorted(self.streams),
        }

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> "Draws":
        draws = cls(plain["seed"], plain["generation"])
        draws.streams = set(plain["streams"])
        if plain["rng"]:
            draws._rng = np.random.Generator(np.random.PCG64(0))
            draws._rng.bit_generator.state = json.loads(plain["rng"])
        return draws
