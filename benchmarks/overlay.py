"""Installs tierctl into a virtual environment that also sees this interpreter's packages, such as torch."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path


def python_in(folder: Path) -> Path:
    return folder / "bin" / "python"


def install(folder: Path, source: Path, *, tools: Sequence[str] = (), wheels: Path | None = None) -> None:
    """Installs `source` and `tools` into a new environment in `folder`, and changes nothing outside it.

    Only packages that this interpreter lacks are installed. With `wheels`, they come from that folder alone.
    """
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder, "platbase": folder}))
    # List plain paths, so that an editable tierctl's import hook does not run in the new environment.
    inherited = [path for path in sys.path if os.path.basename(path).endswith("-packages")]
    (packages / "inherited.pth").write_text("\n".join(inherited))

    pip = [python_in(folder), "-m", "pip", "install", "--disable-pip-version-check", "--no-compile"]
    pip += ["--no-index", "--find-links", wheels] if wheels else []
    path = os.pathsep.join([str(folder / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path}
    builders = ["scikit-build-core", "nanobind"] + ([] if shutil.which("cmake", path=path) else ["cmake"])
    subprocess.run([*pip, *builders, *tools], env=environment, check=True)
    subprocess.run([*pip, "--no-build-isolation", source], env=environment, check=True)
