"""Starts or joins a Ray cluster, and reserves a card in it for each worker."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..engine.renderer import Setup
from ..util.errors import WanSprintError, first_line
from ..util.libraries import required
from .ray_worker import RayWorker

# Only mp4s and compiled packages pass through Ray's store, which by default takes 30% of the RAM.
OBJECT_STORE_BYTES = 256 << 20


class Seat(NamedTuple):
    """The place of one worker: a share of a card, or of a core where there is no card."""

    group: Any
    """Ray's placement group, which holds the whole card."""
    has_card: bool
    share: float

    def start(self, setup: Setup) -> Any:
        """Starts a worker here, and returns its actor."""
        ray = required("ray")
        strategy = required("ray.util.scheduling_strategies").PlacementGroupSchedulingStrategy(self.group)
        amounts = {"num_cpus": 0, "num_gpus": self.share} if self.has_card else {"num_cpus": self.share}
        actor = ray.remote(RayWorker).options(**amounts, max_concurrency=2, scheduling_strategy=strategy)
        return actor.remote(setup, "cuda" if self.has_card else "cpu", self.share, torch.get_num_threads())


@contextmanager
def seats_in(address: str | None, workers: int | None, device: str | None) -> Iterator[list[Seat]]:
    """Deals the workers to the cards, by default one each. With no address, it starts a Ray of its own."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    settings: dict[str, Any] = {"address": address, "logging_level": logging.ERROR, "log_to_driver": False}
    if address is None:
        # Ray runs any code that reaches its ports. So it listens on loopback alone, and asks for a secret there.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        settings |= {"address": "local", "include_dashboard": False, "object_store_memory": OBJECT_STORE_BYTES}
    ray = required("ray")
    try:
        ray.init(**settings)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        what = f"The Ray cluster at {address} cannot be joined" if address else "Ray does not start"
        raise WanSprintError(f"{what}: {first_line(error)}") from None
    try:
        yield _seats(ray, workers, device)
    finally:
        ray.shutdown()


def _seats(ray: Any, workers: int | None, device: str | None) -> list[Seat]:
    resources = ray.cluster_resources()
    has_card = device == "cuda" or (device is None and "GPU" in resources)
    resource = "GPU" if has_card else "CPU"
    units = int(resources.get(resource, 0))
    if not units:
        raise WanSprintError(f"Ray has no {resource} to run on.")
    workers = workers or (
        units if has_card else sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
    )
    seats = []
    for unit in range(min(units, workers)):
        sharing = len(range(unit, workers, units))
        group = ray.util.placement_group([{resource: 1}])
        # Ray counts in ten-thousandths, and would round a share such as a sixth up.
        seats += [Seat(group, has_card, 10_000 // sharing / 10_000)] * sharing
    return seats
