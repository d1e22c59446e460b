"""llmsrv as its users get it: installed by pip into an empty venv, with the source gone and no compiler on the path."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import pytest

from tests import tiny

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("LLMSRV_TEST_PYTHON", sys.executable)
# The pins are for the Python that the project is developed with. Another gets what its users would.
PINS = ("--constraint", ROOT / "constraints.txt") if sys.executable == PYTHON else ()
# pip's build environments inherit constraints only this way. A build folder inside the source lets ccache hit.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))} | {
    "PIP_BUILD_CONSTRAINT": (ROOT / "constraints.txt").as_uri(),
    "SKBUILD_BUILD_DIR": "build/host",
}


def run(*command, cwd=None, **variables):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments, **variables):
    return run(sys.executable, "-m", "pip", *arguments, **variables)


def source_files():
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    return [name for name in names if (ROOT / name).is_file()]


@contextmanager
def repository(folder):
    """A git repository of the working tree, uncommitted changes included."""
    for name in source_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", "--all", cwd=folder)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    run("git", *settings, "commit", "--no-verify", "--message=Snapshot", cwd=folder)
    yield folder
    shutil.rmtree(folder)


def install(requirement, venv):
    run(PYTHON, "-m", "venv", "--without-pip", venv)
    pip("--python", venv, "install", "--no-compile", "--only-binary=:all:", *PINS, requirement, PATH=str(venv / "bin"))
    return venv / "bin" / "llmsrv"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with repository(folder / "source") as source:
        pip("--python", PYTHON, "wheel", "--no-deps", "--wheel-dir", folder, source)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def program(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("venv"))


@pytest.fixture
def server(program, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    model = tiny.write_gguf(tmp_path / "tiny.gguf", weight_type="Q8_0")
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", str(port)]
    with (
        subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT | {"PATH": str(program.parent)}) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            wait_until_ready(process, client)
            yield client
        finally:
            process.kill()


def wait_until_ready(process, client):
    for _ in range(1200):
        assert process.poll() is None, "the server exited"
        with suppress(httpx.TransportError):
            if client.get("/health").status_code == 200:
                return
        time.sleep(0.1)
    pytest.fail("the server never became ready")


def test_it_serves_a_chat_and_the_web_page(server):
    chat = openai.OpenAI(base_url=str(server.base_url.join("/v1")), api_key="none", http_client=server).chat.completions
    request = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 12}
    request["extra_body"] = {"ignore_eos": True}
    whole = chat.create(**request)
    assert whole.usage.completion_tokens == 12
    pieces = [choice.delta.content or "" for chunk in chat.create(**request, stream=True) for choice in chunk.choices]
    assert "".join(pieces) == whole.choices[0].message.content != ""

    page = server.get("/")
    assert page.headers["content-type"].startswith("text/html")
    assert page.content == (ROOT / "webui" / "index.html").read_bytes()
    for link in re.findall(r'(?:src|href)="([^":]+\.(?:js|css))"', page.text):
        assert server.get(link).status_code == 200, link


def test_completion_knows_every_command_without_any_extra(program, tmp_path):
    assert "--join" in run(program, "completion", "bash", cwd=tmp_path)


def test_the_wheel_holds_every_package_and_nothing_else(wheel):
    expected = set()
    for name in source_files():
        if name.startswith("backends/") and "/native/" not in name:
            expected.add(name.removeprefix("backends/"))
        elif name.startswith(("llmsrv/", "webui/")):
            expected.add(name if name.startswith("llmsrv/") else f"llmsrv/{name}")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    (extension,) = (name for name in names if name.endswith(".so"))
    is_stable = run(PYTHON, "-c", "import sys; print(sys.version_info >= (3, 12))").strip() == "True"
    assert extension.startswith("llmsrv_cpu/_native.abi3." if is_stable else "llmsrv_cpu/_native.cpython-311")
    assert ("-cp312-abi3-" if is_stable else "-cp311-cp311-") in wheel.name
    assert names - {extension} == expected


@pytest.mark.parametrize("builder", ["make", "cmake"])
def test_without_a_compiler_a_build_stops_with_the_command_that_installs_one(builder, tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("sh", "find", "sort", "cksum", "cut"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    arguments = {"make": ["run", f"VENV={tmp_path / 'venv'}"], "cmake": ["-S", ".", "-B", tmp_path / "build"]}
    command = [shutil.which(builder), *arguments[builder]]
    done = subprocess.run(command, cwd=ROOT, env={"PATH": str(tmp_path / "bin")}, capture_output=True, text=True)
    assert done.returncode and not (tmp_path / "venv").exists()
    assert re.search(r"apt-get install g\+\+|xcode-select --install", done.stdout + done.stderr)


def test_without_a_compiler_pip_stops_before_it_downloads_the_dependencies(tmp_path):
    command = [sys.executable, "-m", "pip", "wheel", "--wheel-dir", tmp_path, ROOT]
    done = subprocess.run(command, env=ENVIRONMENT | {"CXX": "missing"}, capture_output=True, text=True)
    assert done.returncode and "Install one with" in done.stderr and "numpy" not in done.stdout
