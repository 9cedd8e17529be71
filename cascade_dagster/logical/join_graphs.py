"""Adjacent inner joins as one graph of tables, keys and conditions, which can be joined again in any order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import polars as pl

from cascade_dagster.common.errors import Origin
from cascade_dagster.common.hidden import hidden_as
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.estimates.join_orders import JoinOrder, key_counts
from cascade_dagster.logical.expressions.equalities import compares_as_key, equated_keys
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import Roots, inputs_first, use_counts


@dataclass(eq=False)
class Table:
    """An input of the joins, which may be any plan."""

    node: n.Node
    computed: list[tuple[Origin, Formula]] = field(default_factory=list)
    """Further columns, which were computed from its own between the joins."""

    def with_computed_columns(self, rows: n.Node) -> n.Node:
        for origin, value in self.computed:
            rows = n.Compute(origin=origin, inputs=(rows,), values=(value,), keeps_rest=True)
        return rows


class Column(NamedTuple):
    table: Table
    name: str


class _Condition(NamedTuple):
    formula: Formula
    columns: Mapping[str, Column]
    """The column behind each name that it reads."""
    origin: Origin
    lenient: bool = False


@dataclass(eq=False)
class JoinGraph:
    """It grows as `join_graphs` goes up the plan. Its cached properties may be used only after that."""

    tables: list[Table]
    columns: dict[str, Column]
    """Those of the highest node so far."""
    joins: list[tuple[n.Join, Table, Table]] = field(default_factory=list)
    """As they were written, each with the first table of each of its inputs."""
    equalities: list[tuple[Column, Column, Origin]] = field(default_factory=list)
    conditions: list[_Condition] = field(default_factory=list)

    @classmethod
    def of_table(cls, node: n.Node) -> JoinGraph:
        table = Table(node)
        return cls([table], {name: Column(table, name) for name in node.schema})

    def add_join(self, join: n.Join, right: JoinGraph) -> None:
        self.equalities += right.equalities
        for left_key, right_key in zip(*join.keys, strict=True):
            self.equalities.append((self.columns[left_key], right.columns[right_key], join.origin))
        self.joins += [*right.joins, (join, self.tables[0], right.tables[0])]
        self.tables += right.tables
        self.conditions += right.conditions
        self.columns = right.columns | self.columns

    def add(self, node: n.Node) -> bool:
        """Takes in a node of one input, if it could be anywhere among the joins. Returns whether it did."""
        if node.observes_rows:
            return False
        if isinstance(node, n.Filter):
            return self._add_filter(node)
        return isinstance(node, n.Projection) and self._add_projection(node)

    def _add_filter(self, node: n.Filter) -> bool:
        terms = node.condition.conjuncts()
        if not all(term.is_movable and (node.lenient or term.cannot_raise(node.schema)) for term in terms):
            return False
        for term in terms:
            equated = [value.column for value in equated_keys(term, node.schema) or () if value.column]
            if len(equated) == 2 and term.cannot_raise(node.schema):
                self.equalities.append((self.columns[equated[0]], self.columns[equated[1]], node.origin))
            else:
                columns = {name: self.columns[name] for name in term.reads}
                self.conditions.append(_Condition(term, columns, node.origin, node.lenient))
        return True

    def _add_projection(self, node: n.Projection) -> bool:
        made = {name: node.formula_by_column[name] for name in node.made} if isinstance(node, n.Compute) else {}
        for value in made.values():
            if not value.lossless or len({self.columns[name].table for name in value.reads}) != 1:
                return False
        columns = {name: self.columns[source] for name, source in node.passes.items()}
        for name, value in made.items():
            table = self.columns[min(value.reads)].table
            columns[name] = Column(table, hidden_as(name, ("computed", len(table.computed), list(table.node.schema))))
            in_table = value.substituted({read: Formula(pl.col(self.columns[read].name)) for read in value.reads})
            table.computed.append((node.origin, Formula(in_table.expr.alias(columns[name].name), lossless=True)))
        self.columns = columns
        return True

    @cached_property
    def positions(self) -> dict[Table, int]:
        return {table: position for position, table in enumerate(self.tables)}

    @cached_property
    def written_order(self) -> JoinOrder:
        return tuple((self.positions[left], self.positions[right]) for _, left, right in self.joins)

    @cached_property
    def _keys_and_other_equalities(self) -> tuple[list[dict[Table, str]], list[_Condition]]:
        key_of: dict[Column, dict[Table, str]] = {}
        others = []
        for first, second, origin in self.equalities:
            key, other_key = (key_of.get(column) or {column.table: column.name} for column in (first, second))
            if key.keys().isdisjoint(other_key):
                key |= other_key
                key_of |= {Column(*member): key for member in (first, *other_key.items())}
            elif key is not other_key:
                are_equal = Formula(pl.col("first") == pl.col("second"))
                others.append(_Condition(are_equal, {"first": first, "second": second}, origin))
        return list({id(key): key for key in key_of.values()}.values()), others

    @property
    def keys(self) -> list[dict[Table, str]]:
        """The sets of columns that must be equal. Each has at most one of a table; a second becomes a condition."""
        return self._keys_and_other_equalities[0]

    @cached_property
    def keys_by_table(self) -> list[set[int]]:
        """For each table, the positions of the `keys` in which it has a column."""
        return [{number for number, key in enumerate(self.keys) if table in key} for table in self.tables]

    @property
    def implies_more_keys(self) -> bool:
        """Whether a join lacks a key that follows from later ones, as `a = b` does from `a = c` and `b = c`."""
        return key_counts(self.written_order, self.keys_by_table) != [len(join.keys[0]) for join, _, _ in self.joins]

    def joined_in(self, order: JoinOrder, top: n.Node, rebuilt: Mapping[n.Node, n.Node]) -> n.Node:
        """Returns a plan for the rows of `top`, the graph's highest node, over the tables' `rebuilt` nodes."""
        names: dict[Column, str] = {}
        plans = dict(enumerate(self._tables_with_distinct_names(rebuilt, names)))
        members = {position: {table} for table, position in self.positions.items()}
        # Each table but the first was brought in by one join, whose place in the user's code the new join takes.
        written = {self.positions[right]: join for join, _, right in self.joins}
        waiting = [*self.conditions, *self._keys_and_other_equalities[1]]
        for left, right in order:
            sides = (members.pop(left), members.pop(right))
            keys: tuple[list[str], list[str]] = ([], [])
            for key in self.keys:
                columns = [next((Column(table, key[table]) for table in key if table in side), None) for side in sides]
                if columns[0] and columns[1]:
                    keys[0].append(names[columns[0]])
                    keys[1].append(names[columns[1]])
            rows: n.Node = replace(
                written[max(left, right)],
                inputs=(plans.pop(left), plans.pop(right)),
                keys=tuple(map(tuple, keys)),
                coalesce=False,
                nulls_equal=False,
            )
            tables = members[min(left, right)] = sides[0] | sides[1]
            plans[min(left, right)], waiting = _with_conditions(rows, tables, waiting, names)
        passes = {name: names[self.columns[name]] for name in top.schema}
        return n.Pick(origin=rows.origin, inputs=(plans[0],), passes=passes)

    def _tables_with_distinct_names(self, rebuilt: Mapping[n.Node, n.Node], names: dict[Column, str]) -> list[n.Node]:
        """Returns a plan for each table, and puts in `names` what each column is called there."""
        plans = []
        taken: set[str] = set()
        for position, table in enumerate(self.tables):
            rows = table.with_computed_columns(rebuilt[table.node])
            passes = {}
            for name in rows.schema:
                new_name = name
                while new_name in taken:
                    new_name = hidden_as(name, (position, new_name))
                taken.add(new_name)
                names[Column(table, name)] = new_name
                passes[new_name] = name
            is_renamed = list(passes) != list(rows.schema)
            plans.append(n.Pick(origin=rows.origin, inputs=(rows,), passes=passes) if is_renamed else rows)
        return plans


def _with_conditions(
    rows: n.Node, tables: set[Table], conditions: list[_Condition], names: Mapping[Column, str]
) -> tuple[n.Node, list[_Condition]]:
    """Returns the rows under the conditions that need only these tables, and the other conditions."""
    others = []
    for condition in conditions:
        if all(column.table in tables for column in condition.columns.values()):
            renamed = {name: Formula(pl.col(names[column])) for name, column in condition.columns.items()}
            formula = condition.formula.substituted(renamed)
            rows = n.Filter(origin=condition.origin, inputs=(rows,), condition=formula, lenient=condition.lenient)
        else:
            others.append(condition)
    return rows, others


def join_graphs(roots: Roots) -> dict[n.Node, JoinGraph]:
    """Returns each graph by its highest node. One ends at a node with other users, and at any that it cannot take."""
    uses: Counter[n.Node] = use_counts(roots)
    graphs: dict[n.Node, JoinGraph] = {}
    for node in inputs_first(roots.values()):
        can_continue = [child in graphs and uses[child] == 1 for child in node.inputs]
        if isinstance(node, n.Join) and _can_be_reordered(node):
            left, right = (
                graphs.pop(child) if continues else JoinGraph.of_table(child)
                for child, continues in zip(node.inputs, can_continue, strict=True)
            )
            left.add_join(node, right)
            graphs[node] = left
        elif can_continue == [True] and graphs[node.inputs[0]].add(node):
            graphs[node] = graphs.pop(node.inputs[0])
    return graphs


def _can_be_reordered(join: n.Join) -> bool:
    is_plain = join.how == "inner" and join.strategy == "auto" and not (join.where or join.observes_rows)
    left = join.inputs[0].schema
    return is_plain and all(compares_as_key(left[key]) and not join.nulls_equal for key in join.keys[0])
