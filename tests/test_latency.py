"""`report --latency` and `load(accelerate=True)`. No test here depends on how fast the machine is."""

import time

import pytest
import torch
from oracles import Net, holds, save
from test_channels import Wired
from torch import nn

import prunecli
from prunecli.deploy.sparse_kernels import accelerate, obstacles
from prunecli.deploy.timing import time_in_turns
from prunecli.models.inputs import Inputs

MODEL = ("--model", "oracles:Net", "--input-shape", "1,3,8,8")


def test_models_are_timed_in_turns_after_a_warm_up():
    calls = []
    quick, slow = time_in_turns([lambda: calls.append("a"), lambda: calls.append("b") or time.sleep(0.002)], 0)
    assert "".join(calls) == "aabb" + "ab" * quick.runs
    assert quick.low <= quick.median <= quick.high and slow.low >= 2


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_latency_beside_a_baseline_and_the_gate(cli, runtime):
    save(Net().state_dict())
    cli.json("sparsify", "model.pt")
    call = ("report", "model.sparse.pt", *MODEL, "--runtime", runtime, "-b", 3, "--threads", 2)
    report = cli.json(*call, "--baseline", "model.pt", "--max-latency", 1e6)
    timed = report["latency"]
    assert (timed["runtime"], timed["batch_size"], timed["threads"]) == (runtime, 3, 2) and torch.get_num_threads() == 1
    assert 0 < timed["low"] <= timed["milliseconds"] <= timed["high"] and timed["baseline_milliseconds"] > 0
    assert "nothing faster" in report["notes"][0]
    result = cli(*call, "--max-latency", 0)
    assert result.code == 1 and "FAIL max_latency" in result.out
    cli.fails(*call, saying="--latency")
    cli.fails("report", "model.pt", "--latency", saying="--model")


def test_which_layers_may_use_sparse_kernels():
    layers = {name: nn.Linear(32, 16) for name in ("good", "dense", "wide", "tied", "twin")} | {"odd": nn.Linear(32, 8)}
    model = nn.ModuleDict(layers).half()
    model.twin.weight = model.tied.weight
    model.wide.float()
    prunecli.sparsify(model, exclude="dense")
    reasons = obstacles(model)
    assert reasons.pop("good") is None
    words = {"dense": "not 2:4", "wide": "float16", "tied": "shared", "twin": "shared", "odd": "multiples"}
    assert all(word in reasons[name] for name, word in words.items())


class Slow(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        time.sleep(0.02 * (func is nn.functional.linear))
        return super().__torch_function__(func, types, args, kwargs)


def refuse(weight):
    raise RuntimeError("unsupported")


@pytest.mark.parametrize(
    ("dense_type", "convert", "reason"),
    [
        (Slow, lambda weight: weight.as_subclass(torch.Tensor).clone(), None),
        (torch.Tensor, lambda weight: weight.as_subclass(Slow), "no faster"),
        (Slow, lambda weight: weight.as_subclass(torch.Tensor) * 2, "other results"),
        (torch.Tensor, refuse, "refuses"),
    ],
)
def test_a_layer_is_converted_only_if_that_is_right_and_faster(dense_type, convert, reason):
    model = Wired(lambda m, x: m.a(x) @ m.b.weight, a=nn.Linear(32, 16), b=nn.Linear(16, 16)).bfloat16()
    prunecli.sparsify(model)
    before = model.a.weight = nn.Parameter(model.a.weight.detach().as_subclass(dense_type), False)
    reasons = accelerate(model, Inputs((torch.randn(4, 32).bfloat16(),)), convert)
    assert "directly" in reasons["b"] and (model.a.weight is before) == bool(reason)
    assert reason in reasons["a"] if reason else reasons["a"] is None


def test_without_a_gpu_the_model_stays_dense_and_says_so():
    save(Net().state_dict())
    with pytest.warns(UserWarning, match="without a CUDA GPU"):
        model = prunecli.load(prunecli.sparsify("model.pt").output, model=Net(), accelerate=True, device="cpu")
    assert holds(model.fc.weight)
