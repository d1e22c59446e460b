"""Eight clients stream while a worker is lost, and each ends with the bits of an undisturbed run."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.cluster.network import WORKERS, client_of, states_of, workers_of
from tests.server.running import serve, together, tokens, wait_for

pytestmark = pytest.mark.cluster

CLIENTS, LENGTH = range(8), 400
# The cache takes 96 MiB, and each worker 64 MiB to work in: two have room for the model, and one has not.
FLAGS = "-c", 131072, "-np", 8


def stream(server, seed, on_token=lambda count: None):
    found = []
    body = {"n_predict": LENGTH, "temperature": 1.2, "seed": seed, "ignore_eos": True, "n_probs": 2}
    for event in server.events("/completion", prompt=tokens(30 + seed, seed), **body):
        assert "error" not in event, event
        found += event.get("completion_probabilities", [])
        on_token(event["tokens_predicted"])
    assert len(found) == LENGTH
    return found


class Cluster(SimpleNamespace):
    def survive(self, fault):
        """Returns the longest time that a client waited for a token."""
        under_way, times = threading.Semaphore(0), {seed: [] for seed in CLIENTS}

        def client(seed):
            def on_token(count):
                times[seed].append(time.monotonic())
                if count == 10:
                    under_way.release()

            return stream(self.server, seed, on_token)

        failed = self.server.metric("llmsrv:failed_steps_total")
        with ThreadPoolExecutor(1) as pool:
            streams = pool.submit(together, client, CLIENTS)
            assert all(under_way.acquire(timeout=60) for _ in CLIENTS)
            fault()
            assert streams.result() == self.expected
        assert self.server.metric("llmsrv:failed_steps_total") > failed, "the fault came after the streams had ended"
        return max(b - a for each in times.values() for a, b in pairwise(each))

    def wait_until_whole(self):
        wait_for(lambda: states_of(self.server) == ["ready"] * 3, 120)

    def kill(self, at):
        self.workers[at].signal_all(signal.SIGKILL)

    def start(self, at):
        self.workers[at] = self.network.worker(WORKERS[at], "--mem", 125)


@pytest.fixture(scope="module")
def running(network, model):
    with serve(model, *FLAGS) as alone:
        expected = [stream(alone, seed) for seed in CLIENTS]
    cluster = Cluster(network=network, expected=expected, workers={}, front=network.front(model, WORKERS, *FLAGS))
    for at in range(3):
        cluster.start(at)
    with client_of(cluster.front) as cluster.server:
        yield cluster


@pytest.fixture
def cluster(running):
    for at, worker in running.workers.items():
        if not worker.alive:
            running.start(at)
    running.wait_until_whole()
    yield running
    assert running.front.alive and running.server.get("/health").status_code == 200


def test_a_killed_actor_is_started_again(cluster, record_property):
    record_property("seconds", seconds := cluster.survive(cluster.workers[1].actor().kill))
    assert seconds < 30 and states_of(cluster.server) == ["ready"] * 3
    assert workers_of(cluster.server)[1]["n_losses"] == 1


def test_a_killed_workers_layers_go_to_the_others_and_come_back(cluster, record_property):
    record_property("seconds", seconds := cluster.survive(lambda: cluster.kill(0)))
    assert seconds < 30 and [each["n_layers"] for each in workers_of(cluster.server)] == [0, 3, 3]
    assert cluster.server.metric(f'llmsrv:worker_up{{worker="{WORKERS[0]}"}}') == 0
    cluster.start(0)
    cluster.wait_until_whole()


def test_a_frozen_actor_is_replaced(cluster, record_property):
    actor = cluster.workers[2].actor()
    record_property("seconds", cluster.survive(actor.suspend))
    assert "did not answer for 10 s" in workers_of(cluster.server)[2]["problem"]
    wait_for(lambda: actor not in cluster.workers[2].family())


def test_a_frozen_machine_is_left_out_until_it_thaws(cluster, record_property):
    record_property("seconds", cluster.survive(lambda: cluster.workers[1].signal_all(signal.SIGSTOP)))
    assert states_of(cluster.server) == ["ready", "absent", "ready"]
    cluster.workers[1].signal_all(signal.SIGCONT)


def test_a_worker_that_is_cut_off_frees_its_memory_and_rejoins(cluster, record_property):
    worker = cluster.workers[2]
    record_property("seconds", cluster.survive(lambda: cluster.network.plug(WORKERS[2], connected=False)))
    assert states_of(cluster.server) == ["ready", "ready", "absent"]
    wait_for(lambda: worker.family() == [worker.process])
    cluster.network.plug(WORKERS[2], connected=True)


def test_without_room_new_requests_get_503_and_running_ones_wait(cluster):
    def lose_two():
        cluster.kill(0)
        cluster.kill(1)
        wait_for(lambda: cluster.server.get("/health").status_code == 503)
        why = cluster.server.get("/health").json()["error"]["message"]
        assert "does not fit" in why and all(address in why for address in WORKERS)
        assert cluster.server.refusal("/completion", 503, prompt="one") == why
        assert cluster.server.get("/kv").status_code == 200
        cluster.start(1)

    cluster.survive(lose_two)


def test_the_front_outlives_its_own_ray(cluster, record_property):
    (directory,) = cluster.front.named("gcs/gcs_server")
    record_property("seconds", cluster.survive(directory.kill))
