"""What every method says about itself."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from calibrant.core.saving import Json
from calibrant.softmax.fit.data import FitData, FitSettings, MethodFit
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.model.encoding import Encoding


@dataclass(frozen=True, eq=False)
class Method(ABC):
    """A kind of map, and how to fit it.

    Attributes:
        alias: Its name on the command line.
        keeps: "order", "argmax" or None.
    """

    alias: str
    keeps: str | None = None
    reads_neighbours: bool = False

    # Whether its fit takes a warm start and a `prior_strength`.
    has_weights: ClassVar[bool] = False

    @property
    def title(self) -> str:
        """Its name in tables."""
        return f"{self.alias} (free)" if self.reads_neighbours and not self.keeps else self.alias

    @property
    def adam_rate(self) -> float:
        return 0.1

    @abstractmethod
    def parameter_count(self, classes: int) -> int: ...

    @abstractmethod
    def sample_size(self, classes: int) -> int:
        """How many voxels the survey should draw for it."""

    @abstractmethod
    def fit(self, data: FitData, settings: FitSettings) -> MethodFit[SoftmaxMap]: ...

    @abstractmethod
    def restore(self, saved: Json, classes: int, encoding: Encoding) -> SoftmaxMap:
        """The reverse of its map's `saved`."""
