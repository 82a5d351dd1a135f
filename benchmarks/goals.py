"""`slim --speedup`, `--max-drop` and `export --int8`, on pretrained models.

Usage: python benchmarks/goals.py WORK_FOLDER DATA CASE...

DATA is as for `slim_transformers.py`. A case is one of these, with a model's name from there and then any flags:

  speed NAME X FLAGS    slim with no samples, and time the result in a new process
  slim NAME FLAGS       slim with samples, and score the result
  by-macs NAME FLAGS    the same, but the allocation counts MACs, as `--macs` would for the same measured speed
  int8 NAME FLAGS       export the dense model, and the last `slim` of it if there is one, in float and int8

Everything is timed on one thread.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from harness import PRUNECLI, print_machine, print_row, remove, script
from slim_transformers import MODELS, samples_for

TEXT = ("minilm", "distilbert")


def run(*words):
    """The command's report, and its seconds."""
    start = time.perf_counter()
    result = subprocess.run([*map(str, words), "--json", "-q"], stdout=subprocess.PIPE, check=False)
    if (report := json.loads(result.stdout))["error"]:
        raise SystemExit(f"failed: {words}")
    return report, f"{time.perf_counter() - start:.0f} s"


def speedup(report):
    return f"{report['latency']['baseline_milliseconds'] / report['latency']['milliseconds']:.2f}×"


def macs(report):
    return f"{report['totals']['macs'] / report['before']['macs']:.0%} of the MACs"


def score(name, source, work, data):
    return subprocess.check_output(script("task_scores.py", name, source, work, data), text=True).strip()


def speed(name, work, data, wanted, *flags):
    remove(output := work / "timed")
    source, flags = f"hf://{MODELS[name]}", [*flags, "--threads", 1]
    kinds = ["--cut", "channels,heads", "--scope", "global"] * (name in (*TEXT, "deit-s"))
    found, seconds = run(PRUNECLI, "slim", source, "--speedup", wanted, *kinds, *flags, "-o", output)
    checked, _ = run(PRUNECLI, "report", output, "--baseline", source, "--latency", *flags)
    return macs(found), speedup(found), speedup(checked), seconds


def slim(name, work, data, *flags, program=(PRUNECLI,), tag="slim"):
    remove(output := work / f"{name}.{tag}")
    flags = [flag.replace("DATA", str(data)) for flag in flags]
    flags += ["--calibration", samples_for(name, work, data), "-c", work / "spec.yaml"]
    flags += ["--threads", 1] * {"--macs", "--params"}.isdisjoint(flags)
    found, seconds = run(*program, "slim", f"hf://{MODELS[name]}", *flags, "-o", output)
    return macs(found), speedup(found) if found["latency"] else "", score(name, output, work, data), seconds


def by_macs(name, work, data, *flags):
    return slim(name, work, data, *flags, program=script("goals.py", "counting-macs"), tag="macs")


def counting_macs(arguments):
    from dataclasses import replace

    from prunecli import cli
    from prunecli.search import timed_cuts
    from prunecli.slimming.cost import cost_function

    class Macs(timed_cuts.TimeModel):
        def __call__(self, groups):
            cost = cost_function(self.graph, groups, "macs")
            return replace(cost, rates=cost.rates / cost.dense, fixed=cost.fixed / cost.dense, dense=1.0)

        def fitted(self, *measured):
            return self

    timed_cuts.TimeModel = Macs
    sys.exit(cli.run(arguments))


def int8(name, work, data, *flags):
    """The peer is ONNX Runtime's quantizer on the dense float file, with its own defaults."""
    sources = {"dense": f"hf://{MODELS[name]}", "slimmed": work / f"{name}.slim"}
    files, flags = {}, [*flags, "-c", work / "spec.yaml", "--force"]
    for label, source in sources.items() if sources["slimmed"].exists() else list(sources.items())[:1]:
        for kind, more in (("float", ()), ("int8", ("--int8", "--calibration", samples_for(name, work, data)))):
            path = work / f"{label}-{kind}.onnx"
            seconds = run(PRUNECLI, "export", source, *more, *flags, "-o", path)[1]
            files[f"{label} {kind}"] = path, seconds
    files["dense, ONNX Runtime's int8"] = work / "peer.onnx", ""
    subprocess.run(script("goals.py", "peer", work / "dense-float.onnx", work / "peer.onnx", name, data), check=True)
    for label, (path, seconds) in list(files.items())[1:]:
        timing = ("--baseline", work / "dense-float.onnx", "--latency", "--threads", 1)
        scores = score(name, path, work, data) if "int8" in label else ""
        size = f"{path.stat().st_size / 1e6:.0f} MB"
        print_row(f"{name}, {label}", speedup(run(PRUNECLI, "report", path, *timing)[0]), size, scores, seconds)
    return ()


def peer(source, target, name, data):
    import logging

    import onnx
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    if name in (*TEXT, "deit-s"):
        quantization.quantize_dynamic(source, target, ["MatMul", "Gather"])
    else:
        import divergence

        files = sorted(Path(data, "imagenet-sample/calibration").iterdir())[:32]
        batches = divergence.image_batches(MODELS[name], divergence.load(MODELS[name], MODELS[name]), files)
        feeds = ({"input": batch.contiguous().numpy()} for batch in batches)
        reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
        quantization.quantize_static(source, target, reader)
    onnx.checker.check_model(target)


def main(work, data, cases):
    work.mkdir(parents=True, exist_ok=True)
    (work / "spec.yaml").write_text("data: {size: 224, resize: 256}")  # the centre of each image, unscaled
    if not (work / "sst.txt").exists():
        subprocess.run(script("task_scores.py", "prepare", work, data), check=True)
    print_machine()
    for case in cases:
        kind, name, *flags = case.split()
        cells = {"speed": speed, "slim": slim, "by-macs": by_macs, "int8": int8}[kind](name, work, data, *flags)
        if cells:
            print_row(case, *cells)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["counting-macs", *arguments]:
            counting_macs(arguments)
        case ["peer", *arguments]:
            peer(*arguments)
        case [work, data, *cases] if cases:
            main(Path(work), Path(data), cases)
        case _:
            sys.exit(__doc__)
