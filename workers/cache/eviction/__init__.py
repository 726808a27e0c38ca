"""The registry of eviction rules. docs/eviction.md describes each of them."""

from typing import cast

from workers.cache.eviction.base import Eviction, HeldRows, Queries
from workers.cache.eviction.echo import Echo
from workers.cache.eviction.h2o import H2O
from workers.cache.eviction.keydiff import KeyDiff
from workers.cache.eviction.random import Random
from workers.cache.eviction.snapkv import SnapKV
from workers.cache.eviction.tova import Tova
from workers.errors import InputError

__all__ = ["DEFAULT_RULE", "RULES", "Eviction", "HeldRows", "Queries", "rule_named"]

RULES: dict[str, Eviction] = {
    each.name: each for each in (Echo(), H2O(), Tova(), SnapKV(), KeyDiff(), Random())
}
DEFAULT_RULE = "h2o"  # It runs on every cache, and loses about half the KL that a window does.


def rule_named(name: object) -> Eviction:
    """Return the rule of this name, in any letter case."""
    if hasattr(name, "method"):  # a plug-in's name carries its rule
        return cast(Eviction, name.method(Eviction))
    if (found := RULES.get(str(name).lower())) is None:
        raise InputError(f'"{name}" is no eviction rule; choose from {", ".join(RULES)}')
    return found
