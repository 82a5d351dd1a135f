"""What `slim` costs and gains on pretrained models: whole-command time and memory, and CPU latency.

Usage: python benchmarks/slim_model.py WORK_FOLDER
"""

import statistics
import sys
import time
from pathlib import Path

from harness import PRUNECLI, print_header, print_machine, print_row, time_command

RESNET = "hf://timm/resnet50.a1_in1k"
LLAMA_IMPORTS = "import transformers; transformers.LlamaForCausalLM"
MODELS = {  # the target, the size of the weights in MB, and what must be imported to build it at all
    "hf://HuggingFaceTB/SmolLM2-135M-Instruct": (("--keep", 0.7), 269, LLAMA_IMPORTS),
    "hf://google/vit-base-patch16-224": (("--keep", 0.7), 346, "import transformers; transformers.ViTModel"),
    RESNET: (("--macs", 0.5), 102, "import timm"),
}


def costs(output):
    print_header("Model", "Imports alone", "`slim`", "Memory beyond the imports")
    for reference, (target, megabytes, imports) in MODELS.items():
        idle = time_command([sys.executable, "-c", imports], repeats=1)
        own = time_command([PRUNECLI, "slim", reference, *target, "-o", output, "--no-config"], output)
        print_row(reference, idle, own, f"{(own.megabytes - idle.megabytes) / megabytes:.1f}× the model")


def latency(output):
    import torch

    import prunecli

    models = [prunecli.load(RESNET), prunecli.load(output)]
    print_header("ResNet-50, batch", "Dense", "`--macs 0.5`", "Speed-up")
    for batch, repeats in ((1, 40), (16, 6)):
        x, times = torch.randn(batch, 3, 224, 224), ([], [])
        with torch.inference_mode():
            for _ in range(repeats):
                for model, own in zip(models, times, strict=True):
                    start = time.perf_counter()
                    model(x)
                    own.append(time.perf_counter() - start)
        dense, slim = (1000 * statistics.median(own[1:]) for own in times)
        print_row(batch, f"{dense:.1f} ms", f"{slim:.1f} ms", f"{dense / slim:.2f}×")


def allocation():
    """What a search pays for each further target, once the channels are scored."""
    from prunecli.config.resolve import configure
    from prunecli.config.schema import SlimSpec
    from prunecli.graph.groups import slimming_graph
    from prunecli.job import open_job
    from prunecli.models.on_demand import model_of
    from prunecli.slimming.allocation import Target, allocate
    from prunecli.slimming.constraints import find_limits
    from prunecli.slimming.cost import cost_function
    from prunecli.slimming.scoring import priorities, rank_units

    with open_job(configure(SlimSpec, {"checkpoint": RESNET, "keywords": {"no_config": True}})) as job:
        model = model_of(job.checkpoint, job.source, job.model)
        graph = slimming_graph(model, follows_heads=False)
        limits = find_limits(graph, model, job.settings, "bn", ["channels"])
        ranking = rank_units(model, graph, limits, None, 0)
    print_header("ResNet-50, target", "Allocation")
    for measure in ("keep", "macs", "params"):
        start, scores = time.perf_counter(), priorities(ranking, None)
        allocate(cost_function(graph, list(scores), measure), scores, Target(measure, 0.5, limits.counts))
        print_row(f"`--{measure} 0.5`", f"{1000 * (time.perf_counter() - start):.0f} ms")


if __name__ == "__main__":
    print_machine()
    costs(result := Path(sys.argv[1], "slimmed"))
    latency(result)
    allocation()
