"""The base of back ends that stand in front of another one, to watch or guard each of its operations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from baton_engine.kernels.interface import Kernels

WRITES = {  # each operation, and the arguments that it writes to
    "embed": ["out"],
    "norm": ["out", "residual"],
    "linear": ["out"],
    "add_lora": ["out"],
    "route": ["routing"],
    "sort_by_expert": ["routing"],
    "grouped_linear": ["out"],
    "combine": ["out"],
    "activate": ["out"],
    "add": ["out"],
    "clamp": ["x"],
    "soft_cap": ["x"],
    "scale": ["x"],
    "gather_rows": ["out"],
    "pool": ["out"],
    "rotate": ["q"],
    "rotate_and_store": ["q", "cache"],
    "attention": ["out"],
    "causal_conv": ["out", "pages"],
    "recurrent_scan": ["out", "pages"],
    "sample": ["out"],
    "gather_logprobs": ["out"],
}


class KernelsWrapper(ABC):
    """Every operation goes through `call`, and everything else straight to the inner back end. Wrappers may nest."""

    def __init__(self, inner: Kernels) -> None:
        self._inner = inner

    @property
    def kernels(self) -> Kernels:
        """This wrapper, for those who take a back end."""
        return cast(Kernels, self)

    @abstractmethod
    def call(self, name: str, operation: Callable[..., None], /, *positional: Any, **named: Any) -> None: ...

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._inner, name)
        return partial(self.call, name, attribute) if name in WRITES else attribute
