"""`llmsrv check` passes a sound device, and names what is wrong with another."""

import re
from types import SimpleNamespace

import pytest

from llmsrv.backend.testing.conformance import CASES
from llmsrv.check.model import check
from llmsrv.models import load_model
from llmsrv.runtime.placement.local import Placement
from llmsrv.system.errors import UnsupportedOpError
from tests.backends.pretend import BackwardRope, Crashing, PretendGpus, install
from tests.tiny import write_gguf


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    model = load_model(write_gguf(tmp_path / "tiny.gguf", weight_type="Q8_0"))
    monkeypatch.setattr("llmsrv.check.model.CASES", [case for case in CASES if case.group in ("norm", "rope")])

    def checked(backend, **wish):
        install(monkeypatch, gpu=backend)
        return check(model.graph, model.tokenizer, Placement("gpu", **wish), 1), capsys.readouterr().out

    return checked


def test_a_sound_device_passes_with_its_accuracy_and_speed(run):
    passed, output = run(PretendGpus(1 << 30), gpu_layers=1)
    assert passed and output.endswith("Passed.\n")
    for line in ("Ops on CPU", "Ops on GPU0", r"rope +3 of 3", "KL divergence", r"prefill at \d", r"decode at \d"):
        assert re.search(line, output), output


def test_a_wrong_op_is_named_and_spoils_the_generation(run):
    passed, output = run(BackwardRope(1 << 30))
    assert not passed and "rope-64-16: it errs by" in output and "FAILED: the worst KL" in output
    assert re.search(r"norm +3 of 3", output)


def test_an_op_that_the_backend_lacks_and_the_model_does_not_use_is_skipped(run, monkeypatch):
    def refuse(*_):
        raise UnsupportedOpError

    monkeypatch.setattr("llmsrv.check.model.CASES", [SimpleNamespace(name="new", group="new", run=refuse)])
    passed, output = run(PretendGpus(1 << 30))
    assert passed and re.search(r"new +the backend lacks its op\n +new: skipped", output)


def test_a_crash_is_a_finding(run):
    passed, output = run(Crashing(1 << 30))
    assert not passed and "norm-8: RuntimeError('illegal address')" in output and "running the model raised" in output
