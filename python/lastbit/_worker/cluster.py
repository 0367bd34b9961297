"""Runs a sweep's workers on a Ray cluster.

`cluster` starts or joins one and reports its size. `relay` stands in for one worker: it passes the
supervisor's jobs to a real worker on whichever node Ray chooses, and passes the events back.
"""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from queue import SimpleQueue
from typing import Any, NoReturn, TextIO
from unittest import mock

# A job that takes its actor down this many times is blamed for it.
MAX_LOSSES = 3
# Marks the address of a cluster that `cluster` started.
LOCAL = "local:"
THREAD_COUNTS = ("RAYON_NUM_THREADS", "OMP_NUM_THREADS")


def share_of_cpus(resource: str) -> int:
    """Of this node, which has a worker for each unit of the resource."""
    ray = importlib.import_module("ray")
    here = ray.get_runtime_context().get_node_id()
    [resources] = [node["Resources"] for node in ray.nodes() if node["NodeID"] == here]
    return max(1, int(resources["CPU"] // resources[resource]))


class RemoteWorker:
    """An actor around a worker process, so that a crash of the code under test leaves the actor standing."""

    def __init__(self, folder: str, resource: str, chosen_threads: dict[str, str]) -> None:
        threads = dict.fromkeys(THREAD_COUNTS, str(share_of_cpus(resource))) | chosen_threads
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-m", "lastbit._worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=folder if os.path.isdir(folder) else None,
            env=os.environ | threads,
            start_new_session=True,
            text=True,
            errors="replace",
        )
        # Ray kills an actor's children, but not theirs. This orphan ends them all once the actor is gone.
        watch = f"exec 3<&0; (read _ <&3; kill -s KILL -- -{self.process.pid}) 2>&- &"
        self.watchdog = subprocess.Popen(["sh", "-c", watch], stdin=subprocess.PIPE, start_new_session=True)
        self.tail: deque[str] = deque(maxlen=20)
        self.listener = threading.Thread(target=self.tail.extend, args=(self.process.stderr,), daemon=True)
        self.listener.start()
        threading.Thread(target=self.reap, daemon=True).start()

    def reap(self) -> None:
        """Ends what a dead worker has forked, which would keep its output open."""
        self.process.wait()
        self.watchdog.communicate()

    def exchange(self, job: str | None) -> str | tuple[int, str]:
        """Sends a job, if any. Returns the next event, or the worker's exit status and last output."""
        assert self.process.stdin and self.process.stdout
        if job is not None and self.process.poll() is None:
            print(job, end="", file=self.process.stdin, flush=True)
        if line := self.process.stdout.readline():
            return line
        status = self.process.wait()
        self.listener.join(1)
        return status, "".join(self.tail)


def private_output() -> TextIO:
    """Standard output for the protocol alone: Ray prints there too."""
    output = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return output


def loopback_only() -> None:
    """Keeps a local cluster off the network. Ray reads these as it is imported."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


def cluster(address: str, *choices: str) -> None:
    if importlib.util.find_spec("ray") is None:
        sys.exit('--ray needs Ray: pip install "lastbit[ray]"')
    output = private_output()
    if address == "local":
        loopback_only()
    ray = importlib.import_module("ray")
    if address == "local":
        # Even with the dashboard and usage statistics off, this server asks the clouds' metadata addresses.
        with mock.patch("ray._private.node.Node.start_api_server"):
            address = LOCAL + ray.init("local", include_dashboard=False, log_to_driver=False).address_info["address"]
    else:
        ray.init(address, log_to_driver=False)
    available = ray.cluster_resources()
    resource = next((choice for choice in choices if available.get(choice)), choices[0])
    # A worker takes a CPU as well.
    slots = int(min(available.get(resource, 0), available.get("CPU", 0)))
    print(json.dumps({"address": address, "resource": resource, "slots": slots}), file=output)
    sys.stdin.read()
    ray.shutdown()


def die_like(status: int, last_output: str) -> NoReturn:
    print(last_output, file=sys.stderr, flush=True)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def read_jobs(jobs: SimpleQueue[str]) -> None:
    for line in sys.stdin:
        jobs.put(line)
    # The supervisor is gone. Ray ends an actor with its owner, and a worker ends with its actor.
    os._exit(0)


def relay(address: str, resource: str) -> None:
    output, jobs = private_output(), SimpleQueue[str]()
    threading.Thread(target=read_jobs, args=(jobs,), daemon=True).start()
    chosen_threads = {name: os.environ[name] for name in THREAD_COUNTS if name in os.environ}
    if address.startswith(LOCAL):
        loopback_only()
    ray = importlib.import_module("ray")
    ray.init(address.removeprefix(LOCAL), log_to_driver=False)
    needs = {"CPU": {}, "GPU": {"num_gpus": 1}}.get(resource, {"resources": {resource: 1}})
    remote, actor = ray.remote(num_cpus=1, **needs)(RemoteWorker), None

    def run(actor: Any, job: str | None) -> None:
        while True:
            event = ray.get(actor.exchange.remote(job))
            if not isinstance(event, str):
                die_like(*event)
            output.write(event)
            if event.startswith(('{"Done"', '{"Failed"')):
                return
            job = None

    print('"Ready"', file=output)
    for job in iter(jobs.get, None):
        for losses in range(1, MAX_LOSSES + 1):
            try:
                actor = actor or remote.remote(os.getcwd(), resource, chosen_threads)
                run(actor, job)
                break
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                if losses == MAX_LOSSES:
                    die_like(1, str(error))
                actor = None
                print('"Restarted"', file=output)


if __name__ == "__main__":
    role, address, *resources = sys.argv[1:]
    if role == "cluster":
        cluster(address, *resources)
    else:
        relay(address, *resources)
