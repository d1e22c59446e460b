"""Builds with scikit-build-core, but stops a hopeless build before pip downloads CMake and the dependencies."""

import subprocess
import sys
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def get_requires_for_build_wheel(  # type: ignore[no-redef]
    config_settings: dict[str, str | list[str]] | None = None,
) -> list[str]:
    if sys.platform == "win32":
        sys.exit("On Windows, llmsrv runs under WSL2. Run `wsl --install`, and install llmsrv in there.")
    if subprocess.run(["/bin/sh", Path(__file__).with_name("check_compiler.sh")], check=False).returncode:
        sys.exit(1)
    return build.get_requires_for_build_wheel(config_settings)
