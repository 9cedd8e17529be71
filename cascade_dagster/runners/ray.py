"""A Ray cluster: plain tasks that ask for a core and their memory. Only paths and indexes pass through Ray."""

from __future__ import annotations

import logging
import os
import pickle
import signal
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import cloudpickle

from cascade_dagster.common.errors import CascadeError, needing
from cascade_dagster.runners.base import WORKER_ENVIRONMENT, Ask, Cluster, ReservedWorker, WorkerLostError

# Under `uv run`, Ray would upload the whole working folder, data and secrets too. It reads this when it is imported.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")

with needing("ray", "ray_address"):
    import ray
    from ray import exceptions
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_MAX_CONNECTION_ATTEMPTS = 3
_MAX_UNANSWERED_PROBES = 3
_WATCH_SECONDS = 1
_MAX_ANSWER_SECONDS = 5
PATIENCE_SECONDS = 120
"""How long a run waits for a replacement once its last fitting node has gone."""

_OPTIONS: dict[str, Any] = {"runtime_env": {"env_vars": WORKER_ENVIRONMENT}}
_ON_THE_HEAD = {"node:__internal_head__": 0.001}  # the one node that a run cannot outlive
_connecting = threading.Lock()
_address_by_job: dict[str, str] = {}


def _connect(address: str) -> str:
    """Returns a name for the connection, which stays open, so that later runs find their workers started."""
    with _connecting:
        if ray.is_initialized() and _address_by_job.get(_job(), address) != address:
            ray.shutdown()
        attempts = _MAX_CONNECTION_ATTEMPTS
        while not ray.is_initialized():
            on_termination = signal.getsignal(signal.SIGTERM)
            try:
                ray.init(address, logging_level=logging.ERROR)
                _address_by_job[_job()] = address
            except Exception as error:
                ray.shutdown()
                # The head forks a process for each session, which gRPC's fork handlers may crash on a busy machine.
                is_transient = "Initialization failure" in str(error)
                attempts -= 1
                if not is_transient or not attempts:
                    hint = "; start Ray's head with GRPC_ENABLE_FORK_SUPPORT=0" if is_transient else ""
                    raise CascadeError(f"cannot connect to Ray at {address}: {str(error).strip()}{hint}") from None
            finally:
                if on_termination and threading.current_thread() is threading.main_thread():
                    signal.signal(signal.SIGTERM, on_termination)  # Ray replaces Dagster's, which cancels the run
        return _job()


def _job() -> str:
    context = ray.get_runtime_context()
    return f"{context.get_node_id()} {context.get_job_id()}"


@cache
def _remotes(connection: str) -> tuple[Any, Any, Any, Any]:
    """Returns the remote function for tasks, the class of reserved workers, the function for calls on each machine,
    and the actor that locates tasks.

    Being local, they are pickled by value, so a node without this package can still say that it lacks it.
    """

    class TaskLocations:
        """Ray never fails a frozen node's tasks, and does not say where a task is. So each tells this actor."""

        def __init__(self) -> None:
            self.latest: dict[str, tuple[str, str]] = {}

        def note(self, worker: str, task: str, node: str) -> None:
            self.latest[worker] = (task, node)

        def nodes(self) -> dict[str, str]:
            return dict(self.latest.values())

    def call(function: Callable[[Any], Any], argument: Any) -> Any:
        return function(argument)

    def cascade_task(locations: Any, name: str, probed_nodes: Collection[str], work: bytes) -> tuple[str, Any]:
        """Returns its node and its value. A node that has not been probed hands it back, without even unpickling it.

        Ray could keep it off such nodes, but then its autoscaler would never add one for it.
        """
        context = ray.get_runtime_context()
        node = context.get_node_id()
        if node not in probed_nodes:
            return node, None
        locations.note.remote(context.get_worker_id(), name, node)
        function, task = pickle.loads(work)
        return node, function(task)

    class CascadeWorker:
        def run(self, *arguments: Any) -> tuple[str, Any]:
            return cascade_task(*arguments)

    remote: Any = ray.remote
    return (
        remote(num_cpus=1, max_retries=0, **_OPTIONS)(cascade_task),
        remote(num_cpus=1, **_OPTIONS)(CascadeWorker),
        remote(num_cpus=0, max_retries=0, **_OPTIONS)(call),
        remote(num_cpus=0, max_restarts=-1, resources=_ON_THE_HEAD)(TaskLocations).remote(),
    )


@dataclass(eq=False)
class _Handle:
    """It is awaited as a future: inside Ray's own waits, Dagster's interruption would become a SystemError."""

    name: str
    reference: Any
    future: futures.Future[Any]
    memory: int
    probed_nodes: frozenset[str]
    """As they were when the task was submitted."""
    reserved: ReservedWorker | None
    lost: WorkerLostError | None = None


class RayRunner(Cluster):
    def __init__(self, address: str, slots: int | None) -> None:
        self._task, self._worker, self._call, self._locations = _remotes(_connect(address))
        self._nodes = _working_nodes()
        if not self._nodes:
            raise CascadeError("the Ray cluster has no node with a CPU, so no task could ever run; add a worker node")
        capacities = [node["Resources"] for node in self._nodes.values()]
        self.slots = slots or sum(int(capacity["CPU"]) for capacity in capacities)
        self.memory = int(self.slots * min(capacity.get("memory", 0) / capacity["CPU"] for capacity in capacities))
        self._watched = self._last_had_room = time.monotonic()
        self._probe: Callable[[Ask], None] = lambda ask: None
        self._probed_nodes = frozenset[str]()
        self._unanswered_probes = Counter[str]()

    def require(self, probe: Callable[[Ask], None]) -> None:
        self._probe, self._probed_nodes = probe, frozenset()
        self._probe_new_nodes()
        if not self._probed_nodes:
            raise CascadeError("no node of the cluster could start a worker; see the nodes' logs")

    def _probe_new_nodes(self) -> None:
        self._nodes |= _working_nodes()  # Only `_watch` drops a node, since it must give up on that node's tasks.
        new_nodes = self._nodes.keys() - self._probed_nodes
        answering = set(new_nodes)

        def ask(function: Callable[[Any], Any], argument: Any, timeout: float) -> dict[str, Any]:
            answers = self._call_on(answering, function, argument, timeout)
            answering.intersection_update(answers)
            return {_name_of(self._nodes[node]): answer for node, answer in answers.items()}

        self._probe(ask)
        self._probed_nodes = frozenset([*self._probed_nodes, *answering])

    def _handed_back(self, handle: _Handle, node: str) -> WorkerLostError:
        if handle.probed_nodes is self._probed_nodes:  # Otherwise a probe has run since the task was submitted.
            self._probe_new_nodes()
            if node not in self._probed_nodes:
                self._unanswered_probes[node] += 1
            if self._unanswered_probes[node] >= _MAX_UNANSWERED_PROBES:
                raise CascadeError(f"the node {node[:8]} takes tasks but does not answer the probe; see its logs")
        return WorkerLostError("its node had only just joined", had_started=False)

    @property
    def _largest_node_memory(self) -> int:
        return int(max((node["Resources"].get("memory", 0) for node in self._nodes.values()), default=-1))

    def check_room(self, memory: int) -> None:
        if not self._nodes:
            raise CascadeError("the Ray cluster has lost every node with a CPU; add one, and run again")
        if memory > self._largest_node_memory:
            raise CascadeError(
                f"each task needs {memory / 1e6:,.0f} MB, and the largest Ray node has "
                f"{self._largest_node_memory / 1e6:,.0f} MB for tasks, so none could ever run; "
                "lower memory, which is for all workers together"
            )

    def submit(
        self,
        function: Callable[[Any], Any],
        task: Any,
        *,
        isolated: bool,
        memory: int,
        reserved: ReservedWorker | None = None,
    ) -> _Handle:
        if self._nodes:  # A retry asks for more room, and gets at most a whole node.
            memory = min(memory, self._largest_node_memory)
        name = uuid.uuid4().hex
        work = cloudpickle.dumps((function, task))
        run = self._actor(reserved, memory).run if reserved else self._task.options(memory=memory)
        reference = run.remote(self._locations, name, self._probed_nodes, work)
        return _Handle(name, reference, reference.future(), memory, self._probed_nodes, reserved)

    def _capacities_with(self, gpus: float) -> list[dict[str, float]]:
        return [node["Resources"] for node in self._nodes.values() if node["Resources"].get("GPU", 0) >= gpus]

    def max_workers(self, workers: int | None, gpus: float) -> int:
        if not gpus:
            return workers or self.slots
        capacities = self._capacities_with(gpus)
        if not capacities:
            raise CascadeError(
                f"each of its workers needs gpus={gpus:g}, and no node of the Ray cluster has that many and a CPU; "
                "add such a node, or lower gpus"
            )
        # A share of a GPU cannot be made up from the remainders of several.
        counts = (node["GPU"] // gpus if gpus >= 1 else node["GPU"] * int(1 / gpus) for node in capacities)
        return min(workers or self.slots, int(sum(counts)))

    def _actor(self, reserved: ReservedWorker, memory: int) -> Any:
        if reserved.process is None:
            largest = max((node.get("memory", 0) for node in self._capacities_with(reserved.gpus)), default=memory)
            reserved.process = self._worker.options(num_gpus=reserved.gpus, memory=min(memory, int(largest))).remote()
        return reserved.process

    def release(self, reserved: ReservedWorker) -> None:
        if reserved.process is not None:
            ray.kill(reserved.process)
            reserved.process = None

    def _stop(self, handle: _Handle) -> None:
        if handle.reserved:
            self.release(handle.reserved)
        else:
            ray.cancel(handle.reference, force=True)

    def wait(self, handles: Collection[_Handle], timeout: float) -> list[_Handle]:
        futures.wait([handle.future for handle in handles], timeout, futures.FIRST_COMPLETED)
        if time.monotonic() > self._watched + _WATCH_SECONDS:
            self._watch([handle for handle in handles if not handle.future.done()])
        return [handle for handle in handles if handle.lost or handle.future.done()]

    def _watch(self, running: list[_Handle]) -> None:
        """Gives up on the tasks that a dead node may have, and on a cluster that has no node left for them."""
        before, self._nodes, self._watched = self._nodes, _working_nodes(), time.monotonic()
        if before.keys() - self._nodes.keys():
            node_by_task = {}
            with suppress(exceptions.RayError, TimeoutError):  # then all count as lost
                node_by_task = self._locations.nodes.remote().future().result(_MAX_ANSWER_SECONDS)
            for handle in running:
                if node_by_task.get(handle.name) not in self._nodes:
                    handle.lost = WorkerLostError("a node stopped answering", had_started=handle.name in node_by_task)
        needed = max((handle.memory for handle in running), default=0)
        if needed <= self._largest_node_memory:
            self._last_had_room = self._watched
        elif self._watched > self._last_had_room + PATIENCE_SECONDS:
            self.check_room(needed)

    def result(self, handle: _Handle) -> Any:
        if handle.lost and not handle.future.done():
            self._stop(handle)
            raise handle.lost
        try:
            node, value = handle.future.result()
        except exceptions.RayTaskError as error:
            if isinstance(error.cause, CascadeError):
                raise error.cause from None
            raise
        except exceptions.OutOfMemoryError:
            raise WorkerLostError("Ray stopped it, as its node was short of memory", maybe_for_memory=True) from None
        except (exceptions.WorkerCrashedError, exceptions.RayActorError):
            raise WorkerLostError("its worker died", maybe_for_memory=True) from None
        except (exceptions.NodeDiedError, exceptions.ObjectLostError, exceptions.LocalRayletDiedError):
            raise WorkerLostError("its node died") from None
        except exceptions.RayError as error:
            raise CascadeError(f"Ray could not run a task: {error}") from None
        if node not in handle.probed_nodes:
            raise self._handed_back(handle, node)
        return value

    def cancel(self, handles: Collection[_Handle]) -> None:
        """Cancels by force, since nothing else stops Polars. The driver removes what the tasks leave."""
        for handle in handles:
            self._stop(handle)
        futures.wait([handle.future for handle in handles], _MAX_ANSWER_SECONDS)

    def on_each_machine(self, function: Callable[[Any], Any], argument: Any, timeout: float) -> dict[str, Any]:
        nodes = _working_nodes()
        answers = self._call_on(nodes, function, argument, timeout)
        return {_name_of(nodes[node]): answer for node, answer in answers.items()}

    def _call_on(
        self, nodes: Collection[str], function: Callable[[Any], Any], argument: Any, timeout: float
    ) -> dict[str, Any]:
        deadline, calls = time.monotonic() + timeout, {}
        for node in nodes:
            call_on_node = self._call.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
            calls[node] = call_on_node.remote(function, argument).future()
        while time.monotonic() < deadline and futures.wait(calls.values(), _WATCH_SECONDS).not_done:
            calls = {node: calls[node] for node in calls.keys() & _working_nodes().keys()}
        answers = {}
        for node, call in calls.items():
            try:
                answers[node] = call.result(0)
            except exceptions.RayTaskError as error:
                answers[node] = error.cause
            except exceptions.RuntimeEnvSetupError as error:
                answers[node] = error
            except (exceptions.RayError, TimeoutError):
                continue  # the node has died or frozen
        return answers


def _name_of(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"


def _working_nodes() -> dict[str, Any]:
    nodes: Any = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node for node in nodes if node["Alive"] and node["Resources"].get("CPU", 0) >= 1}
