"""`python -m lazyshard`."""

import copy
import functools
import importlib
import inspect
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import sim
import torch
import torch.distributed as dist
from integrations.common import all_sharded, as_under_torchrun, assert_near
from launch import ROOT
from ranks import Ranks, rank_device
from torch import nn

import lazyshard
from ddp.programs import PROGRAMS
from lazyshard._launcher import command
from lazyshard._launcher.job import Job

IN_CI_ONLY = {"trl_sft_lora", "trl_dpo_lora", "trl_grpo_lora"}


def install(folder, shards_on_load):
    Job({}, None, shards_on_load, [], Path(folder, "report")).install()


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """`launched(...)` is two ranks with the launcher's changes, which cannot be undone."""
    pools = {}

    def ranks_for(device="cpu", shards_on_load=False):
        ranks = pools.setdefault((device, shards_on_load), Ranks(2, device))
        if not ranks.processes:
            ranks.run(install, str(tmp_path_factory.mktemp("launcher")), shards_on_load)
        return ranks

    yield ranks_for
    for ranks in pools.values():
        ranks.stop()


def run_program(name, folder, is_launched):
    with as_under_torchrun():
        numbers, models = PROGRAMS[name](Path(folder))
    assert all(all_sharded(model.parameters()) == is_launched for model in models)
    with lazyshard.collective():
        assert all(lazyshard.stats(model).private_bytes == 0 for model in models)
    return numbers


@pytest.mark.parametrize(
    ("name", "shards_on_load"),
    [
        *(pytest.param(n, False, marks=[pytest.mark.extra] * (n in IN_CI_ONLY)) for n in PROGRAMS),
        ("trl_dpo", True),
        pytest.param("trl_grpo_lora", True, marks=pytest.mark.extra),
    ],
)
def test_a_stock_program_gives_ddps_numbers(world, launched, name, shards_on_load):
    results = []
    for ranks in world(2), launched(shards_on_load=shards_on_load):
        with tempfile.TemporaryDirectory() as folder:
            results.append(
                ranks.run(
                    run_program, name, folder, ranks is not world(2), transport="shm", seconds=240
                )
            )
    assert_near(*results)


def train_large(folder, limit):
    """Each model takes 51 MB."""
    device, rank = rank_device(), dist.get_rank()
    make = lambda: nn.Sequential(*(nn.Linear(448, 448) for _ in range(64)))
    model, teacher = make(), make().requires_grad_(False)
    with sim.size(limit), as_under_torchrun():
        model.to(device), teacher.to(device)
        assert model[0].weight.device == device and model(torch.ones(448, device=device)).any()
        optimizer = torch.optim.SGD(model[:2].parameters(), lr=0.1, momentum=0.5)
        model[2:].requires_grad_(False)
        model = nn.parallel.DistributedDataParallel(model, device_ids=[device])
        for step in range(2):
            x = torch.full((2, 448), 1.0 + rank + step, device=device)
            (model(x) - teacher(x)).square().sum().backward()
            optimizer.step()
        torch.save([model.state_dict(), optimizer.state_dict()], Path(folder, f"{rank}.pt"))
        saved = torch.load(Path(folder, f"{rank}.pt"), map_location="cpu")
        model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
    places = []
    torch.load(Path(folder, f"{rank}.pt"), map_location=lambda s, place: places.append(place) or s)
    assert {torch.device(place).type for place in places} == {device.type}
    return saved[0], saved[1]["state"]


@pytest.mark.simulated
@pytest.mark.parametrize("transport", ["c10d", "peer"])
def test_a_model_that_is_larger_than_the_device(world, launched, tmp_path, transport):
    expected = world(2, "sim").run(train_large, tmp_path, 1 << 30)
    assert_near(
        launched("sim").run(train_large, tmp_path, 50_000_000, transport=transport), expected
    )


def park_unevenly():
    device = rank_device()
    make = lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
    model, encoder = make(), make()
    with sim.size(10_000_000 if dist.get_rank() == 0 else 1 << 30):
        model.to(device), encoder.to(device)
    assert lazyshard.is_sharded(model[0].weight) == (dist.get_rank() == 0)
    assert encoder.to("cpu")[0].weight.is_cpu and not lazyshard.is_sharded(encoder[0].weight)
    model = nn.parallel.DistributedDataParallel(model)
    model(torch.ones(256, device=device)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert lazyshard.stats(model).shard_bytes == sum(p.nbytes for p in model.parameters()) // 2


@pytest.mark.simulated
def test_or_one_that_is_large_for_one_rank_alone(launched):
    launched("sim").run(park_unevenly, transport="peer")


def prepare_large(folder):
    from unittest import mock

    import accelerate
    import transformers

    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=64, n_layer=12, n_head=2)
    plain = transformers.GPT2LMHeadModel(config).eval()
    ids = torch.arange(8)[None]
    if dist.get_rank() == 0:
        plain.save_pretrained(folder)
    dist.barrier()
    device = property(lambda _: rank_device())  # Accelerate does not know the simulator.
    for model in copy.deepcopy(plain), transformers.AutoModelForCausalLM.from_pretrained(folder):
        with as_under_torchrun(), mock.patch.object(accelerate.Accelerator, "device", device):
            accelerator = accelerate.Accelerator(cpu=True)
            with sim.size(whole := sum(p.nbytes for p in plain.parameters())):
                model = accelerator.prepare_model(model, evaluation_mode=True)
                with torch.no_grad():
                    assert_near(model(ids.to(rank_device())).logits.cpu(), plain(ids).logits)
        assert lazyshard.stats(model).shard_bytes == whole // 2 and model.device == rank_device()


@pytest.mark.simulated
def test_so_is_a_reference_model(launched, tmp_path):
    launched("sim", shards_on_load=True).run(prepare_large, tmp_path, transport="peer")


SCRIPT = """
import os, sys, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

def train(rank=None, store=None):
    where = dict(init_method=store, rank=rank, world_size=2) if store else {}
    dist.init_process_group("gloo", **where)
    model = DDP(torch.nn.Linear(1023, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(1023)).sum().backward()
    optimizer.step()
    kind, dtype = type(model.module.weight).__name__, model(torch.ones(1023)).dtype
    sys.stdout.write(f"{kind} {sys.argv[1:]} {dtype}\\n")
    dist.destroy_process_group()

if __name__ == "__main__":
    if "RANK" in os.environ:
        train()
    else:
        torch.multiprocessing.spawn(train, (f"file://{os.getcwd()}/store",), nprocs=2)
"""
LIGHTNING = f"""
import sys
sys.path.append({str(ROOT / "tests")!r})
from integrations import lit
lit.fit(model := lit.Model(), "ddp", epochs=1)
kind = type(model.net[0].weight).__name__
sys.stdout.write(f"{{kind}} {{sys.argv[1:]}} {{model.dtypes.pop()}}\\n")
"""
TORCHRUN = [
    "torch.distributed.run",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
    "2",
]
ACCELERATE = [
    "accelerate.commands.launch",
    "--multi_gpu",
    "--num_processes",
    "2",
    "--main_process_port",
    "0",
]
REPORT = (
    "lazyshard: sharded Linear (262,144 parameters) over 2 ranks. Each held 1.5 MB of parameters, "
    "gradients and optimizer state in place of 3 MB, which saved 1.5 MB"
)


@pytest.mark.parametrize(
    ("launcher", "program", "source"),
    [
        pytest.param(
            [*TORCHRUN, "-m"], ["my script.py"], SCRIPT, id="torchrun", marks=pytest.mark.core
        ),
        pytest.param([], ["my script.py"], SCRIPT, id="spawn"),
        pytest.param([], ["-m", "program"], SCRIPT, id="spawn-module", marks=pytest.mark.extra),
        pytest.param(
            [*ACCELERATE, "-m"], ["-m", "program"], SCRIPT, id="accelerate", marks=pytest.mark.extra
        ),
        pytest.param([], ["my script.py"], LIGHTNING, id="lightning", marks=pytest.mark.extra),
    ],
)
def test_the_command_line(tmp_path, launcher, program, source):
    for name in "my script.py", "program.py":
        (tmp_path / name).write_text(source)
    if "--main_process_port" in launcher:
        with socket.create_server(("127.0.0.1", 0)) as server:
            launcher = [*launcher[:-2], str(server.getsockname()[1]), "-m"]
    own = ["--strategy", "its own", "$x"]
    words = [*launcher, "lazyshard", "--mixed-precision", "BF16", *program, *own]
    done = subprocess.run(
        [sys.executable, "-m", *words], capture_output=True, text=True, cwd=tmp_path, timeout=180
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [f"ShardedTensor {own} torch.bfloat16"] * 2
    (line,) = re.findall("lazyshard: .*", done.stderr)
    assert line.startswith(REPORT if source is SCRIPT else "lazyshard: sharded Model (55 param")


def test_it_warns_if_nothing_was_sharded_and_keeps_the_status(tmp_path):
    (script := tmp_path / "idle.py").write_text("import sys; print(sys.argv[1:]); sys.exit()")
    done = subprocess.run(
        [sys.executable, "-m", "lazyshard", script, "--", "-x"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "['--', '-x']\n")
    assert "warning: nothing was sharded" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--strategy", "zero3", __file__], "strategy must be 'full_shard'"),
        (["--transport", "ib", __file__], "transport must be"),
        (["--shard-size", "0", __file__], "--shard-size must be 1 or more"),
        (["--timeout", "-1", __file__], "timeout must be positive"),
        (["missing.py"], "there is no script 'missing.py'"),
        (["-m", "missing.module"], "there is no module 'missing.module'"),
    ],
)
def test_a_mistake_is_found_before_the_program_starts(monkeypatch, capsys, words, message):
    monkeypatch.setattr(sys, "argv", ["lazyshard", *words])
    with pytest.raises(SystemExit):
        command.main()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "patch",
    Job({}, None, True, [], Path()).patches(),
    ids=lambda patch: f"{patch.module}.{patch.target}",
)
def test_what_it_patches_is_there_and_in_the_manual(world, patch):
    is_listed = f"`{patch.target}`" in (ROOT / "docs/patches.md").read_text()
    assert is_listed
    world(1).run(check_target, patch.module, patch.target, patch.parameters)


def check_target(module, target, parameters):
    found = functools.reduce(getattr, target.split("."), importlib.import_module(module))
    assert tuple(inspect.signature(found).parameters)[: len(parameters)] == parameters
