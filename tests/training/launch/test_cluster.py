"""An existing cluster: two Ray nodes on the loopback."""

import json
import os
import subprocess
import sys
import time

import pytest

from rubric_rm.runs.history import read_metrics
from rubric_rm.training.launch.process_tree import process_tree
from rubric_rm.training.launch.ray_head import local_head
from tests.training.launch.test_real_runs import SHORT, planned_and_taken, weights_differ

pytestmark = pytest.mark.slow

# Stands for a user's own file, which only the launching machine has. It notes where its run's actors are.
REWARD = """
import json, os, ray
from rubric_rm.rewards import make_reward_func

judge = make_reward_func()

def reward_func(queries, prompts, labels):
    if ray.is_initialized():
        actors = ray._private.state.actors().values()
        nodes = [actor["Address"]["NodeID"] for actor in actors if actor["ActorClassName"] == "PolicyModelActor"]
        import rubric_rm
        with open({notes!r}, "a") as file:
            file.write(json.dumps([len(set(nodes)), __file__, rubric_rm.__file__]) + "\\n")
    return judge(queries, prompts, labels)
"""
# `ray start` joins a cluster only on the machine's network address. This does what ray.cluster_utils does.
NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = dict(dashboard_agent_listen_port=0, min_worker_port=0, max_worker_port=0)
sizes = dict(num_gpus=2, num_cpus=3, object_store_memory=200_000_000)
# In one shared folder, this node would unpack the job's files again under the running driver.
places = dict(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", runtime_env_dir_name="second_node")
node = Node(RayParams(**places, **sizes, **ports), head=False)
signal.pause()
"""


def gpus_at(address):
    """In a new process, since Ray reads its token once, and an earlier test may have imported it here."""
    program = f"from rubric_rm.training.machine import cluster_gpus; print(cluster_gpus({address!r}))"
    return int(subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True).stdout.split()[-1])


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    """The head has one logical GPU, and the other node two."""
    with local_head("cpu", workers=1) as head:
        for name, value in head.client_environment.items():
            monkeypatch.setenv(name, value)
        with process_tree([sys.executable, "-c", NODE, head.gcs_address], os.environ, tmp_path / "node.log") as node:
            deadline = time.monotonic() + 120
            while gpus_at(head.dashboard_url) < 3:
                assert node.poll() is None and time.monotonic() < deadline, (tmp_path / "node.log").read_text()
                time.sleep(1)
            yield head.dashboard_url


def test_two_actor_ranks_train_on_two_nodes(two_nodes, cold_start, greetings, tmp_path, rubric_rm):
    out, notes = tmp_path / "run", tmp_path / "notes.jsonl"
    (tmp_path / "my_reward.py").write_text(REWARD.format(notes=str(notes)))
    options = ["--model", cold_start / "model", "--data", greetings, "--out", out, "--address", two_nodes, *SHORT]
    options += ["--actor.num_nodes", "2", "--data.max_samples", "11", "--remote_rm_url", tmp_path / "my_reward.py"]

    elsewhere = {"RAY_ADDRESS": two_nodes, "LD_LIBRARY_PATH": "/opt/other-cuda/lib64"}
    assert (
        "LD_LIBRARY_PATH  failed: '/opt/other-cuda/lib64' here" in rubric_rm("doctor", ok=False, env=elsewhere).stdout
    )
    assert "3 GPUs" in rubric_rm("doctor", env={"RAY_ADDRESS": two_nodes}).stdout

    refusal = rubric_rm("train", "grpo_kl_1e-3", *options, ok=False).stderr
    assert "needs 4 GPUs (2 actor + 1 vllm + 1 ref)" in refusal and "has 3" in refusal

    done = rubric_rm("train", "grpo_kl_free", *options, "--actor.adam.lr", "1e-3")
    assert "Leaving out the last 1 rows" in done.stderr
    assert [step["samples"] for step in read_metrics(out)] == [16, 16, 8] and planned_and_taken(out) == (3, 2)
    assert weights_differ(cold_start / "model", out / "model")
    actor_nodes, reward_file, package = json.loads(notes.read_text().splitlines()[-1])
    assert actor_nodes == 2
    assert str(tmp_path) not in reward_file and "working_dir_files" in package
