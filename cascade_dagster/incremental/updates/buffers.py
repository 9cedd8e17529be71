"""Calls a marked buffer only for the keys whose rows have changed.

The result is one fragment. Its key state has the events: every key, what each added to counters, so that the unchanged
keys' counts can be shown again, and which keys failed, so that those are called again.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import polars as pl

from cascade_dagster.columns.frames import MIB, Schema
from cascade_dagster.incremental.cached import Fragment, SideEffects
from cascade_dagster.incremental.changes import Delta
from cascade_dagster.incremental.regions import filtering_join, keys_of
from cascade_dagster.incremental.updates.base import ROWS, Outcome, Queries, stored_rows
from cascade_dagster.incremental.updates.keyed import KeyedUpdate
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.operators.meters import Meter
from cascade_dagster.operators.python.call_logs import COUNTS, EFFECTS, ERROR, total_counts
from cascade_dagster.physical.query import Query, QueryResult
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.user_code.digests import digest

_KEYS, _EVENTS, _OUTDATED, _SURVIVORS = "keys", "events", "outdated", "survivors"


class UpdateBuffer(KeyedUpdate):
    def queries(self) -> Queries:
        step, point = self.step, self.step.point
        if not step.fragments_by_key:
            result = yield Query.to_blocks({ROWS: _logging(self.region(lambda entry: entry.rows))})
            return self._outcome(result, result.written[ROWS].blocks, Blocks(), SideEffects(), 0)

        (old,) = step.fragments_by_key
        old_rows = stored_rows(point.origin, point.root.schema, old.blocks)
        events = stored_rows(point.origin, self._event_columns, old.key_state[_EVENTS])
        failed_keys = []
        if step.logic.has_failed_calls(old.effects):
            failed = n.Filter(origin=point.origin, inputs=(events,), condition=Formula(pl.col(ERROR).is_not_null()))
            failed_keys.append(keys_of(failed, point.keys))
        changed_keys = (yield Query.to_blocks({_KEYS: self.changed_keys(*failed_keys)})).written[_KEYS]
        if not changed_keys.blocks.size.rows:
            return Outcome.of_reusing(replace(step.reused, fragments=[old]))

        keys = stored_rows(self.keys_origin, changed_keys.schema, changed_keys.blocks)
        searched = yield self.search_query(self.index_searches(keys), keys)
        roots = {
            ROWS: _logging(self.region(lambda entry: entry.fetch(keys, searched))),
            _OUTDATED: filtering_join("semi", old_rows, point.keys, keys),
            _SURVIVORS: filtering_join("anti", old_rows, point.keys, keys),
            _EVENTS: filtering_join("anti", events, point.keys, keys),
        }
        result = yield Query.to_blocks(roots)
        blocks = {name: written.blocks for name, written in result.written.items()}
        unchanged_share = blocks[_EVENTS].size.rows / max(old.key_state[_EVENTS].size.rows, 1)
        rows = Blocks.joined([blocks[_SURVIVORS], blocks[ROWS]])
        replayed = self._effects_of(blocks[_EVENTS])
        outcome = self._outcome(result, rows, blocks[_EVENTS], replayed, old.seconds * unchanged_share)
        return replace(outcome, delta=Delta(frozenset([old.id]), blocks[_OUTDATED], blocks[ROWS]))

    @property
    def _event_columns(self) -> Schema:
        point = self.step.point
        return {key: point.root.schema[key] for key in point.keys} | {COUNTS: EFFECTS[COUNTS], ERROR: EFFECTS[ERROR]}

    def _outcome(
        self, result: QueryResult, rows: Blocks, old_events: Blocks, replayed: SideEffects, seconds_saved: float
    ) -> Outcome:
        step = self.step
        new_events = [events for report in result.reports for events in report.events]
        effects = SideEffects.combined([replayed, SideEffects.of(result.reports, step.logic.nodes)])
        sources = (digest(*sorted(files)) for files in step.reused.sources)
        fragment = Fragment(
            id=self.fragment_id(effects, *sources),
            files=(),
            seconds=seconds_saved + sum(report.seconds for report in result.reports),
            effects=effects,
            blocks=rows,
            key_state={_EVENTS: Blocks.joined([old_events, *new_events])},
        )
        return Outcome(replace(step.reused, fragments=[fragment]), replayed, seconds_saved)

    def _effects_of(self, events: Blocks) -> SideEffects:
        """None of these events is a failure, and each key has exactly one without counts."""
        counters, key_count = Counter[str](), 0
        for batch in events.read(MIB):
            counters.update(total_counts(batch[COUNTS]))
            key_count += batch[COUNTS].null_count()
        position = len(self.step.logic.nodes) - 1
        return SideEffects(counters, meters={(position, "buffer"): Meter(groups=key_count)})


def _logging(buffer: n.Node) -> n.Buffer:
    assert isinstance(buffer, n.Buffer)
    return replace(buffer, logs_keys=True)
