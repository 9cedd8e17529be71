"""The optimizer's rules, in their order. A rule takes an op's roots, and returns new ones or the same."""

from collections.abc import Callable, Collection
from importlib import import_module
from typing import NamedTuple

from cascade_dagster.connectors.sources import MetadataCache
from cascade_dagster.logical.estimates.choices import Choices
from cascade_dagster.logical.graph import Roots

_ORDER = (
    "share_subplans",  # first, while equal sub-plans still look equal
    "read_twice",  # gives each reader its own scan, for the next rules to narrow
    "anti_join",  # before its filter is moved
    "eliminate_outer_join",  # so that filters can pass the join
    "top_n",
    "implied_filters",
    "filter_early",
    "join_keys",  # once each equality is right above its join
    "semi_join_early",  # so that the order counts on the rows that it drops
    "join_order",
    "aggregate_early",  # below the join that has become the last
    "prune_columns",  # late, since moved filters free columns
    "categories_as_text",
)
_USE_ESTIMATES = ("semi_join_early", "join_order", "aggregate_early")
RULES: dict[str, Callable[..., Roots]] = {name: getattr(import_module(f"{__name__}.{name}"), name) for name in _ORDER}
"""Each rule is the function of its name, in the module of its name. Those that use estimates also take `Choices`."""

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


def optimize(roots: Roots, disabled: Collection[str], memo: MetadataCache | None = None) -> tuple[Roots, list[Rewrite]]:
    """Returns the rewritten plan, and the plans before and after each rule that changed it.

    What is chosen by estimates is kept in the `memo`, for the op's next run.
    """
    rewrites, choices = [], Choices(memo)
    for name, rule in RULES.items():
        if name in disabled:
            continue
        rewritten = rule(roots, choices) if name in _USE_ESTIMATES else rule(roots)
        if rewritten != roots:
            rewrites.append(Rewrite(name, roots, rewritten))
            roots = rewritten
    return roots, rewrites
