"""The rewrites, in the order in which they run. A rule takes an op's roots and gives new ones, or the same."""

from collections.abc import Callable, Collection

from cascade_dagster.plan.graph import Roots
from cascade_dagster.plan.rules.anti_join import anti_join
from cascade_dagster.plan.rules.filter_early import filter_early
from cascade_dagster.plan.rules.prune_columns import prune_columns
from cascade_dagster.plan.rules.read_twice import read_twice
from cascade_dagster.plan.rules.share_subplans import share_subplans
from cascade_dagster.plan.rules.top_n import top_n

RULES: tuple[Callable[[Roots], Roots], ...] = (
    share_subplans,  # first, while equal sub-plans still look equal
    read_twice,  # gives each reader its own scan, for the next rules to narrow
    anti_join,  # before its filter is moved
    top_n,
    filter_early,
    prune_columns,  # last, since moved filters free columns
)

CHOICES = ("collapse", "key_sets", "hash_join", "bloom", "side_choice", "hot_keys", "buckets", "one_query")
"""What the engine decides from sizes. Like the rules, each can be switched off."""

TECHNIQUES = (*(rule.__name__ for rule in RULES), *CHOICES)


def optimize(roots: Roots, disabled: Collection[str]) -> tuple[Roots, list[str]]:
    """The rewritten plan, and the names of the rules that changed it."""
    fired = []
    for rule in RULES:
        if rule.__name__ not in disabled and (rewritten := rule(roots)) != roots:
            roots = rewritten
            fired.append(rule.__name__)
    return roots, fired
