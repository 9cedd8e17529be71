"""Before a machine of a cluster runs an op's first task: can it run the op as the driver would?"""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any

from cascade_dagster.common.errors import CascadeError, explain
from cascade_dagster.connectors import filesystem
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.tasks import Assignment, RunContext, Task
from cascade_dagster.runners.base import Ask, Cluster
from cascade_dagster.user_code.modules import user_modules

_PACKAGES = ("polars", "pyarrow", "numpy", "cloudpickle", "msgspec", "mmh3", "cascade_dagster")
_CREDENTIALS_HINT = "; each node needs AWS credentials of its own, since the driver's are never sent"
_TIMEOUT_SECONDS = 180  # A worker may first have to install its runtime environment.


def _version_reader() -> Callable[[Sequence[str]], dict[str, str]]:
    """An inner function is pickled by value, so it runs on a machine that lacks this package."""

    def versions(packages: Sequence[str]) -> dict[str, str]:
        import importlib
        import pathlib
        import zlib

        by_package = {}
        for name in packages:
            try:
                package = importlib.import_module(name)
            except Exception as error:
                by_package[name] = f"missing ({type(error).__name__}: {error})"
                continue
            by_package[name] = str(getattr(package, "__version__", "installed"))
            if name == "cascade_dagster":  # Tasks are its objects, so two commits of one version would not do.
                sources = sorted(pathlib.Path(package.__path__[0]).rglob("*.py"))
                by_package[name] += f" (build {zlib.crc32(b''.join(path.read_bytes() for path in sources)):08x})"
        return by_package

    return versions


def _try_out(work: tuple[RunContext, Sequence[str]]) -> None:
    context, paths = work
    context.check_hashing()
    for path in (context.code_path, *paths):
        if filesystem.stat(path) is None:
            raise CascadeError(f"it does not see {path}; every path must be on S3 or on a disk that all nodes share")
    filesystem.write_bytes(f"{context.scratch}/probe-{uuid.uuid4().hex}", b"")
    with Task(Assignment(context, 0, 0, 0)) as task:
        _ = task.code


def check_cluster(
    cluster: Cluster, context: RunContext, budget: Budget, packages: Collection[str], paths: Sequence[str]
) -> None:
    """`packages` are those that the user's functions refer to, and `paths` what the tasks must see."""
    cluster.check_room(int(budget.per_task(budget.slots)))
    # What the driver has not imported may be optional, or installed only where it runs.
    installed = (set(packages) & sys.modules.keys()) - user_modules().keys() - sys.stdlib_module_names
    names = [*_PACKAGES, *sorted(name for name in installed if getattr(sys.modules[name], "__file__", None))]
    versions = _version_reader()
    here = versions(names)

    def probe(ask: Ask) -> None:
        for machine, there in _answers(ask, versions, names).items():
            differing = [name for name in here if there[name] != here[name]]
            if differing:
                details = "; ".join(f"{name} is {there[name]} there and {here[name]} here" for name in differing)
                raise CascadeError(f"the node {machine} has other packages than the driver: {details}")
        _answers(ask, _try_out, (context, paths))

    cluster.require(probe)


def _answers(ask: Ask, function: Callable[[Any], Any], argument: Any) -> dict[str, Any]:
    answers = ask(function, argument, _TIMEOUT_SECONDS)
    for machine, answer in answers.items():
        if isinstance(answer, BaseException):
            cause = f"{explain(answer)}{_CREDENTIALS_HINT if 'credentials' in str(answer) else ''}"
            raise CascadeError(f"the node {machine} cannot run this flow: {cause}")
    return answers
