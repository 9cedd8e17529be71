"""A folder of SQL files, each of which is one output of a flow."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import polars as pl

from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.pipes.arguments import stage
from cascade_dagster.pipes.pipe import Pipe
from cascade_dagster.sql.stage import parsed, query_stage


def sql_models(folder: str | os.PathLike[str], sources: Mapping[str, Pipe | pl.Expr] | None = None) -> dict[str, Pipe]:
    """A pipe for each `.sql` file in the folder or below it, under the file's name.

    A file may select from the `sources` and from the other files. `Flow.from_sql` makes a flow of just these pipes.
    """
    with stage("from_sql"):
        named = dict(sources or {})
        files = _model_files(Path(folder), named)
        origins = {name: Origin("sql", str(file), 1) for name, file in files.items()}
        queries = {}
        for name, file in files.items():
            with origins[name].blame():
                queries[name] = parsed(_text_of(file), file.name, {**named, **files})
        models = {name.lower(): name for name in files}
        parents = {
            name: [models[table] for table in query.tables if table in models] for name, query in queries.items()
        }
        try:
            order = list(TopologicalSorter(parents).static_order())
        except CycleError as error:
            raise CascadeError(f"the models select from each other in a circle: {' -> '.join(error.args[1])}") from None
        pipes: dict[str, Pipe] = {}
        for name in order:
            with origins[name].blame():
                pipes[name] = query_stage(origins[name], queries[name], {**named, **pipes})
        return pipes


def _model_files(folder: Path, sources: Mapping[str, object]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    taken = {name.lower(): f"the source {name!r}" for name, value in sources.items() if not isinstance(value, pl.Expr)}
    for file in sorted(folder.rglob("*.sql")):
        if any(part.startswith(".") for part in file.relative_to(folder).parts):
            continue
        if file.stem.lower() in taken:
            raise CascadeError(f"{file} has the same name as {taken[file.stem.lower()]}")
        files[file.stem], taken[file.stem.lower()] = file, str(file)
    if not files:
        raise CascadeError(f"there is no .sql file in {folder}")
    return files


def _text_of(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CascadeError("the file is not UTF-8") from None


def leading_comment(text: str) -> str:
    """Returns the comment with which a query starts, as one paragraph."""
    comment = re.match(r"\s*(?:/\*(.*?)\*/|((?:--[^\n]*\n[ \t]*)+))", text, re.DOTALL)
    return " ".join(re.sub(r"(?m)^\s*(--+|\*)", "", comment[1] or comment[2] or "").split()) if comment else ""
