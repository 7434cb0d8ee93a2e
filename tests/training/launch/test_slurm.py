"""slurm.sbatch, with scripts in place of Slurm and Ray."""

import shutil
import subprocess

import pytest

from tests.conftest import REPOSITORY
from tests.training.test_machine import script

RAY = """case "$1" in
    start) echo "$*" >> started; /bin/sleep 2;;
    list) [ -f started ] && sed 's/.*/"node_id"/' started;;
esac"""


@pytest.fixture
def submit(tmp_path):
    """As Slurm does, it runs a copy of the script, and nothing has been activated."""
    script(tmp_path / "bin/srun", 'while [ "$1" != ray ]; do shift; done; exec "$@"')
    script(tmp_path / "bin/sleep", "/bin/sleep 0.1")
    script(tmp_path / "run_scripts/run.sh", 'echo "$RAY_ADDRESS"')
    script(tmp_path / ".venv/bin/python", "echo token")
    copy = shutil.copy(REPOSITORY / "run_scripts/slurm.sbatch", tmp_path / "bin/slurm_script")
    environment = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "SLURMD_NODENAME": "first", "SLURM_JOB_NUM_NODES": "2"}
    command = ["bash", copy, "run_scripts/run.sh"]
    return lambda: subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60)


def test_it_finds_the_checkouts_ray_and_starts_the_head_first(submit, tmp_path):
    script(tmp_path / ".venv/bin/ray", RAY)
    done = submit()
    assert done.stdout == "http://127.0.0.1:8265\n", done.stderr
    head, worker = (tmp_path / "started").read_text().splitlines()
    assert "--head" in head and "--address=first:6379" in worker


def test_it_stops_as_soon_as_ray_has_failed(submit, tmp_path):
    script(tmp_path / ".venv/bin/ray", "exit 1")
    done = submit()
    assert done.returncode == 1 and "only 0 of 1 Ray nodes" in done.stderr and not done.stdout
