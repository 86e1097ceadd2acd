"""Jobs of several processes under mpirun. The scenarios are in ranks.py."""

import os
import sys
import tempfile
from pathlib import Path

import briki
from tests.distributed.launch import ROOT, mpirun
from tests.support import tap
from tests.support.device import run_python

MODES = ["eager", "compiled"]


def start(ranks, *scenario, **settings):
    return mpirun(ranks, sys.executable, ROOT / "tests/distributed/ranks.py", *scenario, **settings)


def passes(ranks, *scenario, **settings):
    status, output = start(ranks, *scenario, **settings)
    assert (status, output.count("passed")) == (0, ranks), f"status {status}: {output[-3000:]}"
    return output


@tap.each([1, 3])
def test_collectives_by_ranks(ranks):
    passes(ranks, "collectives")


@tap.each([1, 2])
def test_compiled_collectives_by_ranks(ranks):
    passes(ranks, "captured_collectives")


def test_collectives_over_tcp():
    passes(2, "collectives", OMPI_MCA_btl="self,tcp")


def test_barrier():
    with tempfile.TemporaryDirectory() as folder:
        passes(3, "barrier", folder)


@tap.each({f"{ranks} {mode}": (ranks, mode) for ranks in (1, 2, 4) for mode in MODES})
def test_ranks_equal_one_process_on_the_joined_batch(case):
    passes(case[0], "joined_batch", case[1])


IN_EVERY_MODE = "plain_batch_norm", "accumulation", "chosen_inputs"


@tap.each({f"{name} {mode}": (name, mode) for name in IN_EVERY_MODE for mode in MODES})
def test_two_ranks(scenario):
    passes(2, *scenario)


@tap.each(["gradients", "uneven_statistics", "unused_parameters", "failed_backward", "mismatches"])
def test_three_ranks(scenario):
    passes(3, scenario)


def test_a_stuck_rank_times_out():
    status, output = start(2, "stuck_rank", timeout=60)
    assert status != 0 and "rank 0 has waited 0.5 seconds" in output, output


DEATHS = {"signal": "signal 9", "exception": "ZeroDivisionError", "exit": "rank 1 has left the job"}


@tap.each(MODES)
def test_a_dead_rank_ends_the_job_and_a_restart_resumes(mode):
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, "whole.safetensors")
        passes(2, "checkpoints", whole, mode)
        for death, message in DEATHS.items():
            path = Path(folder, f"{death}.safetensors")
            status, output = start(2, "checkpoints", path, mode, death, timeout=60)
            assert status != 0 and message in output, output
            done = briki.load(path)["done"]
            assert done in (2, 3), done  # rank 0 may have been saving
            assert f"resumed after {done}" in passes(2, "checkpoints", path, mode)
            for key, value in briki.load(whole)["model"].items():
                tap.equal(briki.load(path)["model"][key], value, key)


@tap.each(["first", "second", "without threads"])
def test_mpi4py_comes(order):
    tap.peer("mpi4py")
    passes(2, "beside_mpi4py", order)


@tap.each(MODES)
def test_the_demo_runs_unchanged(mode):
    tap.peer("PIL")
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        tap.skip("dataset-fashion-mnist is not installed")
    with tempfile.TemporaryDirectory() as folder:
        options = ["--device=cpu", "--limit=2001", "--epochs=2", f"--output={folder}/curve.png"]
        options += ["--eager"] * (mode == "eager")
        status, output = mpirun(2, sys.executable, ROOT / "python/examples/fashion_mnist.py", *options)
    assert status == 0 and output.count("test accuracy") == 1, output
    assert float(output.split()[-1].rstrip("%")) > 65, output


def test_each_rank_has_loader_workers():
    passes(2, "loader_workers")


def test_ranks_share_the_cores():
    cores = int(run_python("import briki; print(briki.get_num_threads())", BRIKI_NUM_THREADS=""))
    passes(1, "threads", cores, BRIKI_NUM_THREADS=None)
    passes(2, "threads", max(cores // 2, 1), BRIKI_NUM_THREADS=None)
    passes(1, "threads", 1, options=["--bind-to", "hwthread"], BRIKI_NUM_THREADS=None)
    passes(1, "threads", 1, options=["--cpu-set", min(os.sched_getaffinity(0))], BRIKI_NUM_THREADS=None)


def test_a_rank_behind_a_script_gets_the_cores_too():
    cores = run_python("import briki; print(briki.get_num_threads())", BRIKI_NUM_THREADS="").strip()
    rank = sys.executable, ROOT / "tests/distributed/ranks.py", "threads", cores
    status, output = mpirun(1, "sh", "-c", '"$@"; exit $?', "sh", *rank, BRIKI_NUM_THREADS=None)
    assert status == 0 and "passed" in output, output


def test_mpirun_inside_another_launcher():
    passes(2, "collectives", SLURM_STEP_NUM_TASKS="4", SLURM_PROCID="0", WORLD_SIZE="2", RANK="0")
    status, output = start(1, "collectives", WORLD_SIZE="2", RANK="0")
    assert status != 0 and "WORLD_SIZE=2" in output, output


if __name__ == "__main__":
    tap.main()
