"""The select list, with each `*` spelled out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sqlglot import exp

from cascade_dagster.sql.column_names import default_name
from cascade_dagster.sql.relations.binder import reference_to
from cascade_dagster.sql.relations.scopes import Column, find_column
from cascade_dagster.sql.syntax import Syntax, allow, bare, error_at, unknown


class Item(NamedTuple):
    name: str
    expression: Syntax
    has_alias: bool = False


def select_list(select: Syntax, columns: Sequence[Column]) -> list[Item]:
    items = []
    for node in select.expressions:
        if isinstance(node, exp.Star):
            items += _star(node, [column for column in columns if not column.needs_table], columns)
        elif isinstance(node, exp.Column) and node.is_star:
            allow(node, "this", "table")
            in_table = [column for column in columns if column.table == node.table.lower()]
            if not in_table:
                tables = (column.table or "" for column in columns)
                raise unknown(node, f"there is no table {node.table!r}", node.table, tables)
            items += _star(node.this, in_table, in_table)
        elif isinstance(node, exp.Alias):
            items.append(Item(node.alias, node.this, has_alias=True))
        elif isinstance(bare(node), exp.Column):
            match = find_column(columns, bare(node))
            items.append(Item(match[0].name if match and not match[1] else bare(node).name, node))
        else:
            items.append(Item(default_name(node), node))
    if not items:
        raise error_at(select, "the query selects no column")
    return items


def _star(star: Syntax, chosen: Sequence[Column], in_scope: Sequence[Column]) -> list[Item]:
    allow(star, "except_", "replace", "rename")

    def named(table: str, name: str, node: Syntax) -> list[Column]:
        matches = [column for column in chosen if column.name.lower() == name.lower()]
        matches = [column for column in matches if table.lower() in ("", column.table)]
        if not matches:
            raise unknown(node, f"* has no column {name!r}", name, (column.name for column in in_scope))
        return matches

    items = {column: Item(column.name, reference_to(column, star)) for column in chosen}
    for node in star.args.get("replace") or ():
        first, *others = named("", node.alias, node)
        if others:
            raise error_at(node, f"the column {node.alias!r} is ambiguous")
        items[first] = Item(node.alias, node.this)
    for node in star.args.get("rename") or ():
        for column in named(node.this.table, node.this.name, node):
            items[column] = items[column]._replace(name=node.alias)
    for node in star.args.get("except_") or ():
        for column in named(node.table, node.name, node):
            items.pop(column, None)
    return list(items.values())
