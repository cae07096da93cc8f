"""Serves a saved model from several daemons, with a Ray actor beside each. Needs `uopd[ray]`.

Ray places the actors and hands out the requests. A request whose daemon or actor is lost runs again
on another. So a model that keeps state between calls is refused.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from uopd.library import Status, UopdError
from uopd.resident import load_shared

try:
    import ray
    from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError
    from ray.util import ActorPool
except ImportError as error:
    raise ImportError("uopd.cluster needs Ray: pip install 'uopd[ray]'") from error

Inputs = Mapping[str, Any]
_log = logging.getLogger(__name__)


class DaemonLostError(Exception):
    """The fault was the daemon's and not the request's, so another daemon may succeed."""


class StatefulModelError(Exception):
    """The model is at fault, so no daemon may serve it."""


class Replica:
    """The actor: a client of one daemon. All those of one model and daemon share its weights."""

    def __init__(self, path: str, socket: str) -> None:
        self.path, self.socket = path, socket
        self.step: Callable[..., Any] | None = None

    def load(self) -> Callable[..., Any]:
        if self.step is None:
            model = load_shared(self.path, self.socket)
            if model.keeps_state:
                raise StatefulModelError(
                    f"{self.path} keeps state between calls, and a Cluster hands each call to any "
                    "replica; use uopd.load or uopd.attach"
                )
            self.step = model
        return self.step

    def prepare(self) -> None:
        self.load()

    def run(self, index: int, inputs: Inputs) -> tuple[int, Any]:
        try:
            return index, self.load()(**inputs)
        except UopdError as error:
            if error.status not in (Status.DISCONNECTED, Status.DEVICE):
                raise
            self.step = None
            raise DaemonLostError(str(error)) from None


class Cluster:
    """The model saved at `path`, on each of `daemons`.

    A daemon is "/path/to/socket" on this Ray node, or "ADDRESS:/path/to/socket" on another. Every
    node must see the model's files at `path`. A daemon that fails, or has not loaded the model
    after `load_seconds`, is left out with a logged warning. Each gets `replicas` actors.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        daemons: Sequence[str],
        load_seconds: float = 120,
        replicas: int = 1,
    ) -> None:
        if isinstance(daemons, str) or not daemons:
            raise ValueError("`daemons` must be a list of one or more sockets")
        if replicas < 1:
            raise ValueError("`replicas` must be at least 1")
        if not ray.is_initialized():
            ray.init()
        self.load_seconds = load_seconds
        self._actors = {
            name + f" (replica {number})" * (replicas > 1): _start_actor(
                os.path.abspath(path), name
            )
            for name in daemons
            for number in range(replicas)
        }
        self.refresh()

    def __call__(self, **inputs: Any) -> Any:
        return self.map([inputs])[0]

    def map(self, requests: Iterable[Inputs]) -> list[Any]:
        """Runs the model on each set of inputs, on whichever daemon is free; keeps their order."""
        waiting, results = dict(enumerate(requests)), {}
        # Bounded, because a request may itself be what brings daemons down.
        for _ in range(len(self._actors) + 1):
            try:
                for index, result in self._pool.map_unordered(_submit, list(waiting.items())):
                    results[index] = result
                    del waiting[index]
                return [results[index] for index in sorted(results)]
            except (RayActorError, RayTaskError) as error:
                self.refresh()
                if not isinstance(error, (RayActorError, DaemonLostError)):
                    raise
                last_loss = error
        raise UopdError(f"daemons keep failing: {last_loss}", Status.DISCONNECTED)

    def refresh(self) -> None:
        """Uses every daemon that can load the model now. Any failure does this too."""
        loads = {name: actor.prepare.remote() for name, actor in self._actors.items()}
        ray.wait(list(loads.values()), num_returns=len(loads), timeout=self.load_seconds)
        ready, reasons = [], []
        for name, load in loads.items():
            try:
                ray.get(load, timeout=0)
                ready.append(self._actors[name])
            except (RayActorError, RayTaskError, GetTimeoutError) as error:
                cause = getattr(error, "cause", error)
                if isinstance(cause, StatefulModelError):
                    raise UopdError(str(cause)) from None
                reasons.append(f"{name}: {cause}")
                _log.warning("leaving out %s", reasons[-1])
        if not ready:
            raise UopdError(f"no daemon has the model: {'; '.join(reasons)}", Status.DISCONNECTED)
        self._pool = ActorPool(ready)


def _submit(actor: Any, request: tuple[int, Inputs]) -> Any:
    return actor.run.remote(*request)


def _start_actor(path: str, daemon: str) -> Any:
    node, separator, socket = daemon.partition(":/")
    if separator:
        socket = f"/{socket}"
    else:
        node, socket = ray.util.get_node_ip_address(), str(Path(daemon).absolute())
    # The daemon does the work, so the actor reserves no core and no GPU: only a place on the node.
    options = {"num_cpus": 0, "resources": {f"node:{node}": 0.001}, "max_restarts": -1}
    return ray.remote(Replica).options(**options).remote(path, socket)
