"""`[limits]`: how each is written, and how the layers' limits combine. The smallest holds."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pinfold.config.layers import Layer

NAMES = ("time", "cpu", "memory", "processes", "file_size")
_SIZES = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_TIMES = {"s": 1, "m": 60, "h": 3600}
_MOST_PROCESSES = 1 << 22  # The kernel's own bound on `pids.max`.


class Limit(NamedTuple):
    """`amount` is in seconds, bytes or processes."""

    name: str
    amount: float
    source: str

    @property
    def spelling(self) -> str:
        if self.name == "processes":
            return str(int(self.amount))
        units = _TIMES if self.name in ("time", "cpu") else _SIZES
        whole = [unit for unit, worth in units.items() if self.amount % worth == 0]
        unit = whole[-1] if whole else next(iter(units))
        return f"{self.amount / units[unit]:.10g}{unit}"


def read_size(value: object) -> int:
    found = isinstance(value, str) and re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)([KMGT])(?:i?B)?", value)
    if not found or not float(found[1]):
        raise ValueError(f'expected a size above zero, such as "500K", "512M" or "8G", found {value!r}')
    return max(1, int(float(found[1]) * _SIZES[found[2]]))


def read_count(value: object) -> int:
    if type(value) is not int or not 0 < value <= _MOST_PROCESSES:
        raise ValueError(f"expected a number from 1 to {_MOST_PROCESSES}, without quotes, found {value!r}")
    return value


def smallest(layers: "Sequence[Layer]") -> tuple[Limit, ...]:
    found = []
    for name in NAMES:
        key = f"limits.{name}"
        if stated := [
            Limit(name, layer.values[key], layer.source) for layer in layers if key in layer.values
        ]:
            found.append(min(stated, key=lambda limit: limit.amount))
    return tuple(found)


def loosened(before: "Sequence[Layer]", after: "Sequence[Layer]") -> Iterator[str]:
    later = {limit.name: limit for limit in smallest(after)}
    for limit in smallest(before):
        if limit.name not in later:
            yield f"drops limits.{limit.name}"
        elif later[limit.name].amount > limit.amount:
            yield f"raises limits.{limit.name} from {limit.spelling} to {later[limit.name].spelling}"
