"""The methods of a pipe that can call the user's function on its rows or batches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Self, get_args

import polars as pl

from cascade_dagster.columns.frames import as_schema
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import CascadeError, check_choice, check_count
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.pipes.arguments import (
    Columns,
    as_expr,
    as_keys,
    flatten,
    stage,
    without_order,
)
from cascade_dagster.pipes.functions import Declares, declared_schema, function_fields
from cascade_dagster.pipes.methods.polars_hints import explains_unknown_options
from cascade_dagster.pipes.methods.writable import Writable

Output = Literal["all", "results", "replace", "swap"]
_OUTPUTS = get_args(Output)


class Calling(Writable):
    @explains_unknown_options
    def filter(
        self,
        condition: Any,
        *more: pl.Expr,
        args: Columns | None = None,
        trap: n.Trap | str | None = None,
        reuse: bool | str = False,
        retries: int = 0,
        concurrency: int | None = None,
        workers: int | None = None,
        gpus: float = 0,
    ) -> Self:
        """Keep the rows for which an expression is true, or for which a function of `args` returns true.

        The other options go with a function, and are as in `each`.
        """
        with stage("filter") as origin:
            if callable(condition) and not isinstance(condition, pl.Expr) and not more:
                fields = function_fields(condition, trap, reuse, retries, concurrency, workers, gpus)
                calls = n.Each(origin=origin, inputs=(self.node,), args=_as_args(args), declares=None, **fields)
                return replace(self, node=calls)
            if args is not None or trap is not None or reuse or retries or concurrency or workers is not None or gpus:
                raise CascadeError(
                    "args, trap, reuse, retries, workers and gpus go with a function; "
                    "to trap rows by an expression, use expect()"
                )
            first, *rest = map(as_expr, flatten([condition, more]))
            formula = Formula(first.and_(*rest))
            if "Over" in formula.tags:
                inputs = without_order([self.node])
                return replace(self, node=n.Windowed(origin=origin, inputs=inputs, values=(formula,), is_filter=True))
            return replace(self, node=n.Filter(origin=origin, inputs=(self.node,), condition=formula))

    def each(
        self,
        fn: Callable[..., Any],
        args: Columns | None = None,
        declares: Declares | None = None,
        *,
        output: Output = "all",
        trap: n.Trap | str | None = None,
        reuse: bool | str = False,
        retries: int = 0,
        concurrency: int | None = None,
        workers: int | None = None,
        gpus: float = 0,
    ) -> Self:
        """Call `fn` with each row's `args` (by default, all columns). It returns one row, or yields any number.

        A row is a bare value if one column is declared, else a tuple or a dict. `output` says what goes on: "all" (the
        input, then the results), "results", "replace" (the results over the arguments) or "swap" (the input without
        the arguments, then the results).

        `reuse`, as True or a label, promises that equal input gives equal rows. Results are then remembered by the
        function's code, the label and the input's value, for all flows of the storage.

        A call that raises is made `retries` more times, each after a longer wait. Of an `async` function, each worker
        has `concurrency` calls under way, by default 8.

        At most `workers` processes run the stage, and on Ray each asks for so many `gpus`. A `numba.njit` function runs
        in a compiled loop, on threads.
        """
        with stage("each") as origin:
            check_choice("output", output, _OUTPUTS)
            fields = function_fields(fn, trap, reuse, retries, concurrency, workers, gpus)
            return replace(
                self,
                node=n.Each(
                    origin=origin,
                    inputs=(self.node,),
                    args=_as_args(args),
                    declares=declared_schema(declares),
                    output=output,
                    **fields,
                ),
            )

    def each_batch(
        self,
        fn: Callable[[Any], Any],
        declares: Declares | None = None,
        *,
        format: Literal["polars", "pandas", "arrow"] = "polars",
        args: Columns | None = None,
        output: Output = "results",
        batch_rows: int | None = None,
        trap: n.Trap | str | None = None,
        reuse: bool | str = False,
        retries: int = 0,
        concurrency: int | None = None,
        workers: int | None = None,
        gpus: float = 0,
    ) -> Self:
        """Call `fn` with each batch of `args`, as a "polars", "pandas" or "arrow" table.

        It returns or yields tables of the declared columns (by default, those it was given). Unless `output` is
        "results", they must have a row for each row given, in the same order. With `batch_rows`, each task's batches
        have that many but for its last. A batch that fails is halved until the rows to blame are found, and those go to
        the `trap`. The other options are as in `each`.
        """
        with stage("each_batch") as origin:
            check_choice("output", output, _OUTPUTS)
            check_choice("format", format, ("polars", "pandas", "arrow"))
            if batch_rows is not None:
                check_count("batch_rows", batch_rows, 1)
            fields = function_fields(fn, trap, reuse, retries, concurrency, workers, gpus)
            results = None if declares is None else as_schema(declares)
            return replace(
                self,
                node=n.Each(
                    origin=origin,
                    inputs=(self.node,),
                    args=_as_args(args),
                    declares=results,
                    output=output,
                    batch_format=format,
                    batch_rows=batch_rows,
                    **fields,
                ),
            )


def _as_args(args: Columns | None) -> Keys | None:
    return None if args is None else as_keys(args)
