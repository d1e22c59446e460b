"""A cluster that is closed leaves nothing behind, and can be loaded again in the same process."""

import sys
import threading
from pathlib import Path

import psutil
import pytest

from llmsrv.backend import Batch, LogitsRequest, RunnerOptions, Span
from llmsrv.models import load_model
from llmsrv.runtime.placement.cluster import place_on_cluster
from llmsrv.runtime.placement.cluster_settings import ClusterSettings
from llmsrv.runtime.placement.demand import Demand
from llmsrv.runtime.placement.local import Placement
from llmsrv.system.errors import StartupError
from llmsrv_cpu import CpuBackend
from tests.cluster.network import FRONT, TOKEN, WORKERS, runs
from tests.server.running import wait_for

pytestmark = pytest.mark.cluster


def test_a_closed_cluster_can_be_loaded_again(machines, model):
    worker = machines.worker(WORKERS[0])
    script = f"from {__name__} import load_three_times; load_three_times({str(model)!r})"
    front = machines.start(FRONT, sys.executable, "-u", "-c", script, PYTHONPATH=str(Path(__file__).parents[2]))
    front.says("all closed", 300)
    assert front.log == "all closed\n"
    wait_for(lambda: worker.family() == [worker.process])


def load_three_times(model):
    """Runs on the front's machine. The first load fails, for lack of memory, once the workers have joined."""

    def place(*memory_mib):
        settings = ClusterSettings(("local", WORKERS[0]), token=TOKEN, timeout=30, memory_mib=memory_mib)
        demand = Demand(ctx_size=256, context=256, slots=1, step_tokens=64)
        wish = Placement(tensor_split=(1, 1))
        return place_on_cluster(graph, settings, wish, lambda absent: None, demand, threads=1).runner

    def held():
        return threading.enumerate(), this.children(recursive=True), this.net_connections("all")

    graph, this = load_model(Path(model)).graph, psutil.Process()
    batch = Batch([1, 2, 3], [Span(0, 3, [0])], [LogitsRequest(2, 4)])
    expected, before = CpuBackend().compile(graph, RunnerOptions(1, threads=1)).start(batch).collect().scores, held()
    with pytest.raises(StartupError, match="raise --mem"):
        place(1)
    assert held() == before
    for _ in range(2):
        runner, started = place(), this.children(recursive=True)
        assert runner.max_in_flight == 2 and runner.start(batch).collect().scores == expected
        runner.start(batch)
        runner.close()
        assert held() == before, held()
        wait_for(lambda started=started: not any(map(runs, started)))
    print("all closed")
