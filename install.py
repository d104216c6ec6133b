"""Installs what the node pack needs, and harms nothing that is there. ComfyUI Manager runs it by itself."""

import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

PACK = Path(__file__).resolve().parent
TRY_TORCHAO = "import sys; sys.path.insert(0, sys.argv[1]); import torchao.quantization"


def main() -> int:
    sys.path.insert(0, str(PACK))  # the portable build's Python does not look beside its script
    from wansprint.util import libraries, versions
    from wansprint.util.errors import WanSprintError

    installer = [*libraries.python_command(), "-m", "pip", "install"]
    if find_spec("pip") is None and (uv := shutil.which("uv")):  # its environments have no pip
        installer = [uv, "pip", "install", "--python", sys.executable]
    wanted = versions.to_install()
    # A torchao that fails at import takes diffusers with it, so a new one is first tried in a folder of its own.
    if versions.TORCHAO in wanted:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            if status := subprocess.call([*installer, "--quiet", "--no-deps", "--target", folder, versions.TORCHAO]):
                return status
            command = [*libraries.python_command(), "-c", TRY_TORCHAO, folder]
            trial = subprocess.run(command, capture_output=True, errors="replace")
        if trial.returncode:
            cause = trial.stderr.strip().rpartition("\n")[2]
            print(f"torchao is left out, since it cannot be imported here ({cause}). INT8 works without it.")
            wanted = []
    if status := subprocess.call([*installer, "-r", str(PACK / "requirements.txt"), *wanted]):
        return status
    try:
        versions.check_torch()
        if versions.version_of("torchao") and not wanted:  # one that was there already
            libraries.torchao("quantization")
    except WanSprintError as error:
        print(f"WanSprint is installed, and one step is left. {error}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
