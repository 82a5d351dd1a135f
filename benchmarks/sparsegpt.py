"""SparseGPT as llmcompressor has it, for calibration.py. It pins transformers, so it runs in a venv of its own.

Usage: python benchmarks/sparsegpt.py MODEL WINDOWS.npz DTYPE OUTPUT
"""

import os
import sys
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.pruning import SparseGPTModifier
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

name, windows, dtype, output = sys.argv[1:]
tokens = np.load(windows)["x"]
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
oneshot(
    model=model,
    processor=AutoTokenizer.from_pretrained(name),
    dataset=Dataset.from_dict({"input_ids": tokens.tolist(), "attention_mask": np.ones_like(tokens).tolist()}),
    recipe=SparseGPTModifier(sparsity=0.5, mask_structure="2:4", targets=["Linear"], ignore=["re:.*lm_head"]),
    num_calibration_samples=len(tokens),
    max_seq_length=tokens.shape[1],
)
model.config.save_pretrained(output)
save_model(model, Path(output, "model.safetensors"), {"format": "pt"})
