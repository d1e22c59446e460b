"""Slow work and crowds take turns."""

import asyncio
import threading

from llmsrv.engine.request_memory import RequestMemory
from llmsrv.engine.service.lanes import Lane
from llmsrv.http.caller import admit, in_worker
from llmsrv.http.turns import Turns
from llmsrv.kv.tenants import ANYONE, Tenant


def test_a_tenants_job_does_not_wait_for_all_of_anothers():
    async def run():
        lane, order, started = Lane("test", 1), [], threading.Event()
        jobs = [lane.run(name, lambda name=name: started.wait() and order.append(name)) for name in "aaaab"]
        running = asyncio.gather(*jobs)
        await asyncio.sleep(0)
        started.set()
        await running
        return order

    assert asyncio.run(run()) == list("abaaa")


def test_one_tenant_cannot_take_every_thread_for_slow_work():
    async def work(tenant, job):
        admit(tenant, RequestMemory(1 << 20))
        return await in_worker(job, slow=True)

    async def run():
        done = threading.Event()
        running = asyncio.gather(*(work(Tenant("ann", "apart"), done.wait) for _ in range(8)))
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(work(Tenant("ben", "apart"), lambda: "served"), 30)
        finally:
            done.set()
            await running

    assert asyncio.run(run()) == "served"


def test_small_work_does_not_wait_for_large_or_slow_work():
    async def run():
        admit(ANYONE, RequestMemory(1 << 20))
        done = threading.Event()
        held = [in_worker(done.wait, size=size, slow=True) for size in (10, 1 << 25) for _ in range(8)]
        running = asyncio.gather(*held)
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(in_worker(lambda: "small", size=10), 30)
        finally:
            done.set()
            await running

    assert asyncio.run(run()) == "small"


def test_a_crowd_goes_on_in_order_and_lets_other_work_in():
    async def run():
        turns, order = Turns(), []

        async def arrive(number):
            await turns.wait()
            order.append(number)

        crowd = asyncio.gather(*map(arrive, range(100)))
        await asyncio.sleep(0)
        meanwhile = len(order)
        await crowd
        return meanwhile, order

    meanwhile, order = asyncio.run(run())
    assert meanwhile < 10 and order == list(range(100))
