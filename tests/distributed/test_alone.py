"""Without a launcher, the world has one member and nothing changes."""

import shutil
import tempfile
from pathlib import Path

import briki
from briki import distributed as dist
from briki import nn
from briki.utils.data import DistributedSampler
from tests.distributed import ranks
from tests.distributed.launch import ROOT
from tests.support import tap
from tests.support.device import run_python


def test_the_world_has_one_member():
    dist.init_process_group()
    assert dist.is_initialized()
    assert (dist.get_rank(), dist.get_world_size(), dist.get_node_local_rank()) == (0, 1, 0)
    ranks.collectives()
    ranks.gradients()
    ranks.joined_batch("eager")
    assert "libmpi" not in Path("/proc/self/maps").read_text()


def test_a_launcher_without_the_plug_in_is_an_error():
    script = """
        import briki
        try:
            briki.distributed.init_process_group()
        except briki.Error as error:
            print(error)
    """
    with tempfile.TemporaryDirectory() as folder:
        lonely = shutil.copy(ROOT / "build/lib/libbriki.so", folder)
        output = run_python(script, BRIKI_LIBRARY=lonely, OMPI_COMM_WORLD_SIZE="2")
    assert "libbriki_mpi.so" in output and "libopenmpi-dev" in output, output


JOINING = """
    import briki
    from briki.utils.data import DistributedSampler
    for attempt in (briki.distributed.init_process_group, briki.distributed.get_rank, lambda: DistributedSampler([1])):
        try:
            attempt()
        except briki.Unsupported as error:
            print(error)
"""
FOREIGN_LAUNCHERS = {
    "torchrun": {"WORLD_SIZE": "2", "RANK": "0"},
    "torchrun under srun": {"WORLD_SIZE": "2", "RANK": "0", "TORCHELASTIC_RUN_ID": "a", "PMIX_RANK": "0"},
    "srun": {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"},
    "MVAPICH": {"MV2_COMM_WORLD_SIZE": "2", "MV2_COMM_WORLD_RANK": "1"},
    "aprun": {"ALPS_APP_PE": "1"},
}


@tap.each(FOREIGN_LAUNCHERS)
def test_no_process_is_silently_alone_under(variables):
    output = run_python(JOINING, **variables)
    assert output.count(f"unset {next(iter(variables))}") == 3, output


def test_a_launcher_of_one_process_is_no_error():
    assert not run_python(JOINING, WORLD_SIZE="1", RANK="0", SLURM_STEP_NUM_TASKS="1", SLURM_PROCID="0")
    assert not run_python(JOINING, SLURM_NTASKS="4", SLURM_PROCID="0", WORLD_SIZE="4")  # as in a batch script


@tap.each({f"{count} {drop}": (count, drop) for count in (0, 1, 8, 10) for drop in (False, True)})
def test_samplers_deal_like_pytorch(case):
    (count, drop_last), peer = case, tap.peer("torch.utils.data").DistributedSampler
    for rank in range(4):
        ours, theirs = (kind(range(count), 4, rank, False, drop_last=drop_last) for kind in (DistributedSampler, peer))
        assert (list(ours), len(ours)) == (list(theirs), len(theirs))


def test_shuffled_shares_cover_the_data():
    samplers = [DistributedSampler(range(40), 4, rank, seed=3) for rank in range(4)]
    before = list(samplers[0])
    assert sorted(index for sampler in samplers for index in sampler) == list(range(40))
    samplers[0].set_epoch(1)
    assert list(samplers[0]) != before != sorted(before)


def test_what_is_not_supported_raises():
    with tap.raises(briki.Unsupported, "async_op"):
        dist.all_reduce(briki.ones(1), async_op=True)
    with tap.raises(briki.Unsupported, "group"):
        nn.parallel.DistributedDataParallel(nn.ReLU(), process_group="half")
    with tap.raises(ValueError, "device_ids"):
        nn.parallel.DistributedDataParallel(nn.Linear(1, 1), device_ids=["reference"])
    with tap.raises(ValueError, "rank 4"):
        DistributedSampler(range(4), 4, 4)


if __name__ == "__main__":
    tap.main()
