"""Calibrating a language model that is larger than the memory it may use.

Usage: python benchmarks/large_model.py WORK_FOLDER TEXT_FILE
"""

import json
import resource
import subprocess
import sys
from pathlib import Path

from harness import PRUNECLI, print_header, print_machine, print_row, remove, run_once, script

CAP = 3_000_000_000  # on all private memory, touched or not
SHAPE = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "vocab_size": 49152}


def make(folder, depth):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    LlamaForCausalLM(LlamaConfig(**SHAPE, num_hidden_layers=depth, tie_word_embeddings=True)).save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)


def main(work, text):
    folders = {depth: work / f"llama-{depth}" for depth in (8, 80)}
    for depth, folder in folders.items():
        if not folder.exists():
            subprocess.run(script("large_model.py", "make", folder, str(depth)), check=True)
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    print_machine()
    print_header("Blocks", "File", "Estimated", "Measured")
    for depth, folder in folders.items():
        output = work / "llama-output"
        command = [PRUNECLI, "sparsify", folder, "-o", output, "--calibration", text, "--no-config", "-q"]
        command += ["--samples", "8", "--seq-len", "128", "--effort", "fast"]
        remove(output)
        guess = json.loads(subprocess.run([*command, "--dry-run", "--json"], stdout=subprocess.PIPE, check=True).stdout)
        timing, done = run_once(command), guess["calibration"]
        run_once([PRUNECLI, "report", output, "--check", "2:4", "--no-config"])
        estimate = f"{done['estimated_seconds']:.0f} s, {done['estimated_bytes'] / 1e6:.0f} MB"
        print_row(depth, f"{guess['before']['bytes'] / 1e9:.2f} GB", estimate, timing)


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(sys.argv[2], int(sys.argv[3]))
    else:
        main(Path(sys.argv[1]), sys.argv[2])
