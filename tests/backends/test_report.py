"""`llmsrv check --report` runs on each backend, and no fault hides another."""

import io
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from unittest.mock import Mock

import pytest

from llmsrv.backend.meter import Ceilings
from llmsrv.backend.testing.conformance import MismatchError
from llmsrv.backend.testing.exactness import EXACTNESS_CASES
from llmsrv.check import shapes, speed
from llmsrv.check.document import Document
from llmsrv.check.isolation import Job, JobError, OutOfTimeError
from llmsrv.check.jobs import QUICK, Subject
from llmsrv.check.outcomes import Outcome
from llmsrv.check.report import Report
from llmsrv.check.suites import run_cases, write_outcomes
from llmsrv.cli.commands import report as report_command
from llmsrv.runtime.placement.devices import Target
from llmsrv_cpu import CpuBackend
from tests.backends.faulty_jobs import emulated_target, faulty_cases, sleeper
from tests.backends.pretend import PretendGpus


def run_command(folder, *flags):
    command = [sys.executable, "-m", "llmsrv", "check", "--report", "--quick", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400, check=False)


def assert_whole(text, *kernels):
    assert re.search(r"## Result\n\nPassed\. This took", text), text
    for title in ("Conformance", "Exactness", "Ceilings", "Speed: dense", "Speed: MoE", "Speed: hybrid", "The CPU"):
        assert f"## {title}" in text
    for work in ("prefill", "decode", "32 streams"):
        assert len(re.findall(rf"^\| {work} +\| [\d,.]+ +\| \d+% ", text, re.MULTILINE)) == 3
    for kernel in kernels:
        assert re.search(rf"^\| {kernel}[^|]*\|[ |]*\d+\.\d+", text, re.MULTILINE), kernel


@pytest.mark.parametrize(
    ("backend", "kernels"),
    [
        pytest.param("cpu", ("ProjectStage", "ExpertStage", "DeltaStage"), marks=pytest.mark.slow),
        pytest.param("mlx", ("Matmul", "MixtureOfExperts", "GatedDeltaNet"), marks=pytest.mark.mlx),
    ],
)
def test_the_command_writes_one_whole_file(tmp_path, backend, kernels):
    done = run_command(tmp_path, "--backend", backend, "-t", "2")
    [file] = tmp_path.iterdir()
    assert done.returncode == 0 and file.name in done.stdout.splitlines()[-1], done.stdout + done.stderr
    assert_whole(file.read_text(), *kernels)
    assert re.search(r"^\| 1 .*\n\| 2 ", file.read_text(), re.MULTILINE)


def test_ctrl_c_is_the_parents_even_while_a_job_starts():
    with Job(partial(range, 2)) as job:
        os.kill(job._process.pid, signal.SIGINT)
        assert list(job.results(time.monotonic() + 60, 60)) == [0, 1]


def test_an_interrupted_report_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report_command, "Report", lambda subject: Mock(write=Mock(side_effect=KeyboardInterrupt)))
    with pytest.raises(KeyboardInterrupt):
        report_command.main([])
    assert "Interrupted" in next(tmp_path.iterdir()).read_text()


@pytest.mark.cuda
def test_it_runs_on_the_emulator():
    file = io.StringIO()
    Report(Subject(emulated_target, 1, QUICK)).write(Document(file))
    assert_whole(file.getvalue(), r"mat\w+ Q4_K", r"mat\w+ Q6_K", "attend")
    assert "emulated GPU, sm_80, driver 0" in file.getvalue() and "Host ms" in file.getvalue()


@pytest.mark.slow
def test_a_device_that_is_not_there_is_refused_and_leaves_no_file(tmp_path):
    done = run_command(tmp_path, "--device", "CUDA7")
    assert done.returncode == 1 and "no device named 'CUDA7'" in done.stderr and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_crash_or_an_error_hides_no_other_case():
    outcomes = run_cases(faulty_cases, range(5), 1, time.monotonic() + 200)
    assert outcomes[0] == outcomes[2] == outcomes[4] == Outcome(0.5)
    assert outcomes[1].failure == "its process was ended by SIGKILL"
    assert outcomes[3].failure.startswith("RuntimeError: illegal address (at faulty_jobs.py:")
    document = Document(file := io.StringIO())
    write_outcomes(document, {number: ("group", f"case-{number}") for number in range(7)}, outcomes)
    assert (document.failures, document.unfinished) == (2, 1)
    assert "3 of 5" in file.getvalue() and "FAILED: case-1" in file.getvalue() and "2 of 7 cases" in file.getvalue()


@pytest.mark.slow
def test_a_job_that_hangs_or_is_late_is_ended():
    with Job(partial(sleeper, 600)) as job:
        pid = next(job.results(time.monotonic() + 200, 200))
        with pytest.raises(JobError, match="hung"):
            next(job.results(time.monotonic() + 200, 0.01))
        with pytest.raises(OutOfTimeError):
            next(job.results(time.monotonic(), 200))
    with pytest.raises(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("case", EXACTNESS_CASES, ids=lambda case: case.name)
def test_the_exactness_cases_hold_on_the_cpu(case):
    assert case.run(CpuBackend(), None, 150, is_exact=True) == 0


class SeesTheBatch(CpuBackend):
    """One bit of its logits depends on the batch."""

    def compile(self, graph, options):
        runner = super().compile(graph, options)

        def start(batch, real=runner.start):
            step = real(batch)
            step.result.scores[0].all_logits.view("u4")[0] ^= len(batch.spans) > 1
            return step

        runner.start = start
        return runner


def test_one_bit_that_depends_on_the_batch_is_found():
    with pytest.raises(MismatchError, match="from token 1 on"):
        EXACTNESS_CASES[0].run(SeesTheBatch(), None, 20, is_exact=True)
    assert EXACTNESS_CASES[0].run(SeesTheBatch(), None, 20, is_exact=False) == 0


@pytest.mark.parametrize(
    ("shape", "billions", "active"), [(shapes.DENSE, 8.2, 7.6), (shapes.MOE, 30.5, 3.0), (shapes.HYBRID, 34.7, 2.9)]
)
def test_the_shapes_have_their_models_parameters(shape, billions, active):
    """The active ones leave out the embedding table, of which a token reads one row."""

    def counts(layers):
        graph, decode = shapes.graph_of(shape, layers), speed.Work("decode", 1, 1, 0)
        products, _ = speed.least_seconds(graph, decode, Ceilings(1e30, {"int8": 1e9}))
        return sum(weight.rows * weight.columns for weight in graph.weights()) / 1e9, products

    periods = shape.layers // shape.period
    whole = [ends + (one - ends) * periods for ends, one in zip(counts(0), counts(shape.period), strict=True)]
    assert whole == pytest.approx([billions, active], abs=0.06)


@pytest.mark.parametrize(
    ("gigabytes", "seconds", "layers"), [(80, 30, [36]), (4, 30, range(12, 20)), (1, 30, [0]), (80, 0, [2])]
)
def test_a_shape_is_cut_to_the_memory_and_the_time(gigabytes, seconds, layers):
    gpus, limits = PretendGpus(gigabytes << 30), Ceilings(3e12, {"int8": 3e14})
    target, prompt = Target(gpus, gpus.devices()[0]), speed.works(512)[0]
    assert speed.affordable_layers(shapes.DENSE, target, 1, limits, prompt, seconds) in layers
