"""Computes a result for the files that its reused fragments do not cover."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cascade_dagster.incremental import regions, states
from cascade_dagster.incremental.cached import CachedResult, Fragment, InputFile, SideEffects
from cascade_dagster.incremental.steps import Step
from cascade_dagster.incremental.updates.base import ROWS, Outcome, Queries, Update, stored_rows
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import with_sources
from cascade_dagster.operators.meters import TaskReport
from cascade_dagster.physical.query import Query, QueryResult, Written
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.user_code.digests import digest

_RETRIED = "retried"

_Sources = Mapping[n.Node, n.Node]
"""What a query reads in place of each source."""


class UpdateByFile(Update):
    """Without reused fragments this is the whole result, which is still kept apart by file where the plan allows."""

    def queries(self) -> Queries:
        step = self.step
        cached = step.reused
        # A fragment with failed calls is computed again from just its own files. If the same calls fail, it then has
        # the id that it had, and the stages above it need not run.
        for files in step.retried:
            roots = with_sources({_RETRIED: step.point.root}, self._sources_for(files))
            result = yield Query(roots, {_RETRIED: step.point.target})
            fragment = self._fragment(cached.driving, files, result.written[_RETRIED].reports, result.reports)
            cached = replace(cached, fragments=[*cached.fragments, fragment])
        if cached.missing_files or not step.retried:
            sources = self._sources_for(cached.missing_files)
            cached = self._completed(cached, sources, (yield self._query(sources)))
        return replace(Outcome.of_reusing(step.reused), result=cached)

    def foreseen_query(self) -> Query:
        return self._query(self._sources_for(self.step.reused.missing_files))

    def _sources_for(self, driving_files: Sequence[InputFile]) -> _Sources:
        step = self.step
        driving = {step.logic.sources[position] for position in step.reused.driving}
        replacements: dict[n.Node, n.Node] = {}
        for source, identities in step.files_to_read(driving_files).items():
            whole = self.whole_sources[source]
            replacements[source] = whole.with_files(identities) if source in driving else whole
        return replacements

    @property
    def _driving_choices(self) -> Sequence[tuple[int, ...]]:
        step = self.step
        return [step.reused.driving] if step.reused.fragments or step.retried else step.logic.driving_choices

    def _query(self, sources: _Sources) -> Query:
        step = self.step
        root = with_sources({ROWS: step.point.root}, sources)[ROWS]
        if isinstance(root, n.Partial) and not step.is_on_trial:
            root = replace(root, is_on_trial=False)
        roots = {ROWS: root} | {_fold_name(fold): folded(step, fold) for fold in step.folds}
        by_file = {sources[step.logic.sources[position]] for choice in self._driving_choices for position in choice}
        return Query(roots, dict.fromkeys(roots, step.point.target), by_file, is_volatile=bool(root.why_it_always_runs))

    def _completed(self, cached: CachedResult, sources: _Sources, result: QueryResult) -> CachedResult:
        """Returns the result with fragments for the files that it was missing."""
        written = result.written[ROWS]
        by_files = self._reports_by_files(sources, written)
        sources_read = {file.source for files in by_files for file in files}
        choice = next((choice for choice in self._driving_choices if sources_read <= set(choice)), None)
        if sources_read and choice:
            cached = replace(cached, driving=choice)
            if skipped := set(cached.missing_files).difference(*by_files):  # Filters ruled out all their rows.
                by_files[tuple(sorted(skipped))] = []
            new = [self._fragment(choice, files, reports, reports) for files, reports in by_files.items()]
        else:
            whole = self._fragment(cached.driving, tuple(cached.missing_files), written.reports, result.reports)
            new = [replace(whole, has_distinct_keys=written.has_distinct_keys)]
        return replace(cached, fragments=[*self._after_folding(cached.fragments, result.written), *new])

    def _reports_by_files(self, sources: _Sources, written: Written) -> dict[tuple[InputFile, ...], list[TaskReport]]:
        positions = {sources[source]: position for position, source in enumerate(self.step.logic.sources)}

        def input_file(source: n.Node, identity: str | None) -> InputFile:
            position = positions[source]
            return InputFile(position, identity or self.step.reused.sources[position][0])

        by_group = defaultdict(list)
        for group, report in zip(written.file_groups or (), written.reports, strict=False):
            by_group[group].append(report)
        return {tuple(input_file(*file) for file in group): reports for group, reports in by_group.items()}

    def _fragment(
        self,
        driving: Sequence[int],
        files: tuple[InputFile, ...],
        writers: Sequence[TaskReport],
        tasks: Sequence[TaskReport],
    ) -> Fragment:
        """`writers` are the reports of the tasks that wrote its rows, and `tasks` of all that worked on them."""
        sources = enumerate(self.step.reused.sources)
        whole_sources = [digest(*sorted(identities)) for position, identities in sources if position not in driving]
        effects = SideEffects.of(tasks, self.step.logic.nodes)
        return Fragment(
            id=self.fragment_id(effects, *whole_sources, repr(files)),
            files=files,
            seconds=sum(report.seconds for report in tasks),
            effects=effects,
            blocks=Blocks.joined([report.blocks for report in writers]),
            records=tuple(record for report in writers for record in report.records),
        )

    def _after_folding(self, unfolded: Sequence[Fragment], written: Mapping[str, Written]) -> list[Fragment]:
        """Returns the fragments, with each fold in the place of its first."""
        fragments = {fragment.id: fragment for fragment in unfolded}
        for fold in self.step.folds:
            files = dict.fromkeys(file for fragment in fold for file in fragment.files)
            merged = written[_fold_name(fold)]
            fold_id = self.fragment_id(SideEffects(), *(fragment.id for fragment in fold))
            fragments[fold[0].id] = replace(
                Fragment.combined(fold_id, files, fold), blocks=merged.blocks, records=tuple(merged.records)
            )
            for fragment in fold[1:]:
                del fragments[fragment.id]
        return list(fragments.values())


def _fold_name(fold: Sequence[Fragment]) -> str:
    return f"fold {fold[0].id}"


def folded(step: Step, fold: Sequence[Fragment]) -> n.Node:
    """Returns a plan for the rows of these fragments, as few as they can be."""
    if files := step.point.target.foldable_files:
        snapshot = files.snapshot([record for fragment in fold for record in fragment.records])
        origin = regions.internal_origin(step.point.origin, "earlier rows")
        return n.Scan(origin=origin, snapshot=snapshot, columns=tuple(step.point.root.schema), counts_as_source=False)
    partial = step.point.root
    blocks = Blocks.joined([fragment.blocks for fragment in fold])
    return states.merged(partial, stored_rows(partial.origin, partial.schema, blocks))
