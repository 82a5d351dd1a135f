"""How many transformers families lose attention heads, reload and train, beside Torch-Pruning.

Usage: python benchmarks/transformer_families.py [--no-peers] [MODEL_TYPE...]

Each is a tiny model with random weights. A result is right if, loaded in turn, it equals the dense model whose output
projections ignore the removed heads; if it generates the same with a cache as without; and if it takes a training step.
"""

import copy
import re
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from harness import print_header, print_machine, print_row
from slim_coverage import too_slow

import prunecli
from prunecli.models.inputs import tensors_in

FAMILIES = {
    "AutoModel": (
        "bert roberta distilbert albert electra deberta-v2 mpnet modernbert roformer mobilebert xlm-roberta esm "
        "vit deit beit dinov2 swin clip_vision_model siglip_vision_model segformer "
        "wav2vec2 hubert wavlm audio-spectrogram-transformer"
    ),
    "AutoModelForCausalLM": (
        "gpt2 gpt_neo gptj gpt_neox gpt_bigcode opt bloom falcon llama mistral qwen2 qwen3 gemma gemma2 "
        "gemma3_text phi phi3 olmo2 stablelm starcoder2 cohere granite smollm3 "
        "mixtral qwen2_moe qwen3_moe olmoe gpt_oss granitemoe"
    ),
    "AutoModelForSeq2SeqLM": "t5 mt5 bart mbart marian pegasus m2m_100 blenderbot",
    "AutoModelForSpeechSeq2Seq": "whisper speech_to_text",
}
PEER_TIME_LIMIT_S = 5
SIZES = {
    r"hidden_size|d_model|n_embd|dim|embedding_size|pooler_hidden_size|word_embed_proj_dim": 64,
    r".*(intermediate_size|ffn_dim)|d_ff|hidden_dim": 128,
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?": 2,
    r"(num_|n_)(attention_)?heads?|(en|de)coder_attention_heads": 4,
    r"num_key_value_heads": 2,
    r"head_dim|d_kv": 16,
    r"num_(local_)?experts": 8,
    r"num_experts_per_tok": 2,
    r"vocab_size": 128,
    r"(pad|bos|eos|decoder_start|cls|sep|mask)_token_id": 1,
    r"image_size": 32,
}
SPECIAL = {
    "gptj": {"rotary_dim": 8},
    "t5": {"decoder_start_token_id": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "esm": {"vocab_size": 128, "pad_token_id": 1},
    "mobilebert": {"intra_bottleneck_size": 32, "true_hidden_size": 32},
    "swin": {"embed_dim": 32, "depths": [1, 1], "num_heads": [2, 4], "window_size": 4},
    "segformer": {"depths": [1] * 4},
    "whisper": {"max_source_positions": 16, "begin_suppress_tokens": None},
    "speech_to_text": {"conv_channels": 32},
    **{name: {"conv_dim": [16] * 7} for name in ("wav2vec2", "hubert", "wavlm")},
    "audio-spectrogram-transformer": {"max_length": 64, "num_mel_bins": 32},
}
SHAPES = {"audio-spectrogram-transformer": (2, 64, 32), "speech_to_text": (2, 40, 80), "whisper": (2, 80, 32)}


def tiny(family):
    """A model and a batch for it."""
    kind = transformers.CONFIG_MAPPING[family]
    sizes = {
        key: size
        for key, value in kind().to_dict().items()
        for names, size in SIZES.items()
        if re.fullmatch(names, key) and (type(value) is int or key == "num_key_value_heads")
    }
    torch.manual_seed(0)
    auto = getattr(transformers, next(name for name, own in FAMILIES.items() if family in own.split()))
    model = auto.from_config(kind(**sizes | SPECIAL.get(family, {}))).eval()
    for weight in model.parameters():  # a fresh model's attention does next to nothing
        weight.data += torch.randn_like(weight) * 0.08
    name = model.main_input_name
    shape = SHAPES.get(family) or {"pixel_values": (2, 3, 32, 32), "input_values": (2, 4000)}.get(name)
    inputs = {name: torch.randn(shape) if shape else torch.randint(2, 128, (2, 12))}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(2, 128, (2, 6))
    return model, inputs


def silenced(dense, folder, report):
    """The dense model as transformers loads it, with zeros in the columns that read a removed head."""
    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    slimmed = load_file(Path(report.output) / "model.safetensors")
    for name in {f"{name}.weight" for group in report.groups if group.kind == "heads" for name in group.consumers}:
        whole, kept = weights[name], slimmed[name]
        axis = int(whole.shape[1] > kept.shape[1])
        stays = torch.isin(whole.movedim(axis, 0)[:, :2], kept).all(1)
        whole.movedim(axis, 0)[~stays] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return type(dense).from_pretrained(folder)


def training_step(model, inputs):
    next(tensors_in(model.train()(**inputs))).float().square().mean().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()


@torch.no_grad()
def require_same(model, expected, inputs):
    torch.testing.assert_close(model(**inputs)[0], expected(**inputs)[0], atol=2e-4, rtol=1e-3)
    if model.can_generate() and "input_ids" in inputs:
        options = {"max_new_tokens": 4, "do_sample": False, "num_beams": 1}
        assert torch.equal(*(own.generate(inputs["input_ids"], **options) for own in (model, expected)))


def with_prunecli(dense, inputs):
    with tempfile.TemporaryDirectory() as work:
        dense.save_pretrained(folder := Path(work, "dense"))
        options = {"cut": "heads", "scope": "global", "example_inputs": {**inputs}, "no_config": True, "quiet": True}
        options["example_inputs"] |= {"use_cache": False} if dense.can_generate() else {}
        try:
            report = prunecli.slim(folder, params=0.9, **options)
        except prunecli.InputError as error:
            if not (least := re.search(r"(0\.\d+) is left", str(error))):
                raise
            report = prunecli.slim(folder, params=float(least[1]) + 0.001, **options)
        model = prunecli.load(report.output)
        require_same(model, silenced(dense, folder, report), inputs)
    training_step(model, inputs)
    return f"{report.heads.prunable} to {report.heads.kept} heads"


def with_torch_pruning(dense, inputs):
    """It has only to run, with outputs of the same shape, and to train."""
    from torch_pruning_recipe import prune

    model = prune(copy.deepcopy(dense), inputs, 0.5, only_heads=True)
    assert model(**inputs)[0].shape == dense(**inputs)[0].shape, "the output changed its shape"
    assert model.num_parameters() < dense.num_parameters(), "nothing was removed"
    training_step(model, inputs)
    return "loses heads"


def attempt(method, *arguments):
    try:
        return True, method(*arguments)
    except prunecli.InputError as error:
        reasons = [line.partition(": ")[2] for line in str(error).splitlines()[1:-1]]
        usual = ("they are a t", "they are the", "they choose", "--cut leaves", "no rule")
        return False, "pinned: " + next((r for r in reasons if not r.startswith(usual)), reasons[0])
    except Exception as error:
        return False, f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:120]}"


def main(words):
    families = [word for word in words if not word.startswith("-")] or " ".join(FAMILIES.values()).split()
    print_header("Family", "prunecli", "Torch-Pruning")
    passed = [0, 0]
    signal.signal(signal.SIGALRM, too_slow)
    for family in families:
        dense, inputs = tiny(family)
        ours = attempt(with_prunecli, dense, inputs)
        signal.alarm(PEER_TIME_LIMIT_S)
        peer = (False, "") if "--no-peers" in words else attempt(with_torch_pruning, dense, inputs)
        signal.alarm(0)
        passed = [count + result[0] for count, result in zip(passed, (ours, peer), strict=True)]
        print_row(family, ours[1], peer[1])
    print(f"\nOf {len(families)} families, {passed[0]} lose heads with prunecli and {passed[1]} with Torch-Pruning.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    print_machine()
    main(sys.argv[1:])
