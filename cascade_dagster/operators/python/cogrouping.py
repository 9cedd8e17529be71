"""Brings each key's rows together in every input of a buffer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import polars as pl

from cascade_dagster.columns.keys import Keys, Order, SortKey, sort
from cascade_dagster.common.hidden import hidden
from cascade_dagster.kernels import buckets
from cascade_dagster.kernels.key_table import KeyTable
from cascade_dagster.operators.window.clusters import Clusters
from cascade_dagster.store.call_files import Array


class Cogroups(NamedTuple):
    """The inputs with each key's rows together and in order, and the `keys` of them all, under the first's names."""

    frames: list[pl.DataFrame]
    keys: pl.DataFrame
    bounds: Array
    """For each input, where each key's rows start, and where the last key's end."""


def cogrouped(
    inputs: Iterable[pl.DataFrame], keys: Sequence[Keys], orders: Sequence[Order], *, uses_kernels: bool
) -> Cogroups:
    if uses_kernels:
        return _by_hashing(list(inputs), keys, orders)
    frames = [
        sort(frame, (*map(SortKey, names), *order)) for frame, names, order in zip(inputs, keys, orders, strict=True)
    ]
    if keys[0]:
        return _by_merging(frames, keys)
    bounds = np.array([[0, frame.height] for frame in frames])
    return Cogroups(frames, pl.DataFrame(), bounds if bounds.any() else bounds[:, :1])


def _key_columns(frame: pl.DataFrame, names: Keys, aliases: Keys) -> pl.DataFrame:
    return frame.select(pl.col(name).alias(alias) for name, alias in zip(names, aliases, strict=True))


def _by_hashing(frames: list[pl.DataFrame], keys: Sequence[Keys], orders: Sequence[Order]) -> Cogroups:
    """One table numbers the keys of all the inputs. The `frames` are replaced one at a time, to free their memory."""
    table = KeyTable([frames[0].schema[name] for name in keys[0]])
    numbers, new_keys = [], []
    for frame, names in zip(frames, keys, strict=True):
        key_columns = _key_columns(frame, names, keys[0])
        groups = table.insert(key_columns.get_columns())
        numbers.append(groups.numbers)
        new_keys.append(key_columns.filter(pl.Series(groups.marks)))
    key_count = len(table)
    del table
    bounds = np.empty((len(frames), key_count + 1), np.int64)
    for index, order in enumerate(orders):
        clusters = Clusters(*buckets.by_bucket(numbers[index], key_count))
        clusters.sort_within(frames[index], order)
        frames[index], bounds[index] = frames[index].rechunk()[pl.Series(clusters.rows)], clusters.starts
    return Cogroups(frames, pl.concat(new_keys, rechunk=True), bounds)


def _by_merging(frames: list[pl.DataFrame], keys: Sequence[Keys]) -> Cogroups:
    """The frames are sorted by their keys."""
    distinct, run_bounds = [], []
    for frame, names in zip(frames, keys, strict=True):
        key_columns = _key_columns(frame, names, keys[0])
        starts = _run_starts(key_columns)
        distinct.append(key_columns[starts])
        run_bounds.append(np.append(starts, frame.height))
    if len(frames) == 1:
        return Cogroups(frames, distinct[0], run_bounds[0][None])

    # The numbers tell which input each key came from. A group starts after the runs of its input's smaller keys.
    number = hidden("number")
    merged = sort(pl.concat(distinct).with_row_index(number), tuple(map(SortKey, keys[0])))
    numbers, starts = merged[number].to_numpy(), _run_starts(merged.drop(number))
    bounds, first_number = np.zeros((len(frames), len(starts) + 1), np.int64), 0
    for index, its_keys in enumerate(distinct):
        is_its_key = (numbers >= first_number) & (numbers < first_number + its_keys.height)
        keys_before = np.concatenate([[0], np.cumsum(is_its_key)])
        bounds[index] = run_bounds[index][keys_before[np.append(starts, merged.height)]]
        first_number += its_keys.height
    return Cogroups(frames, merged.drop(number)[starts], bounds)


def _run_starts(keys: pl.DataFrame) -> Array:
    """Returns the positions of the rows that differ from the row before. Nulls are equal, and so are NaNs."""
    if keys.height <= 1:
        return np.arange(keys.height)
    differs = reduce(or_, (column.slice(1).ne_missing(column.head(-1)) for column in keys))
    return np.concatenate([[0], differs.arg_true().to_numpy().astype(np.int64) + 1])
