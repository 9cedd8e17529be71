"""The optimizer's rules, in their order. A rule takes an op's roots, and returns new ones or the same."""

from collections.abc import Callable, Collection
from importlib import import_module
from typing import NamedTuple

from cascade_dagster.logical.graph import Roots

_ORDER = (
    "share_subplans",  # first, while equal sub-plans still look equal
    "read_twice",  # gives each reader its own scan, for the next rules to narrow
    "anti_join",  # before its filter is moved
    "top_n",
    "implied_filters",
    "filter_early",
    "join_keys",  # once each equality is right above its join
    "prune_columns",  # late, since moved filters free columns
    "categories_as_text",
)
RULES: dict[str, Callable[[Roots], Roots]] = {
    name: getattr(import_module(f"{__name__}.{name}"), name) for name in _ORDER
}
"""Each rule is the function of its name, in the module of its name."""

PLANNER_CHOICES = (
    "collapse",
    "key_sets",
    "hash_join",
    "bloom",
    "side_choice",
    "hot_keys",
    "buckets",
    "one_query",
    "kernels",
    "pass_keys",
    "stored_order",
    "reuse",
)
"""What the engine decides from sizes. Like the rules, each can be switched off."""

TECHNIQUES = (*RULES, *PLANNER_CHOICES)


class Rewrite(NamedTuple):
    rule: str
    before: Roots
    after: Roots


def optimize(roots: Roots, disabled: Collection[str]) -> tuple[Roots, list[Rewrite]]:
    """Returns the rewritten plan, and the plans before and after each rule that changed it."""
    rewrites = []
    for name, rule in RULES.items():
        rewritten = roots if name in disabled else rule(roots)
        if rewritten != roots:
            rewrites.append(Rewrite(name, roots, rewritten))
            roots = rewritten
    return roots, rewrites
