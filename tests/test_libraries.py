"""Models as other libraries save them, judged by those libraries."""

from pathlib import Path

import diffusers
import numpy as np
import onnxruntime
import peft
import pytest
import scipy.stats
import torch
import transformers
from oracles import Net, holds, randomised
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from texts import SIZES, save_bert, save_llama, save_tokenizer, sentences, write_table

import prunecli

LIGHTNING = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, widths, activation="ReLU", lr=0.1, code="safe"):
        assert code == "safe"
        super().__init__(nn.Linear(*widths[:2]), getattr(nn, activation)(), nn.Linear(*widths[1:]))
"""


def test_lightnings_hyper_parameters_build_the_model():
    Path("net.py").write_text(LIGHTNING)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
    saved = {"widths": [16, 32, 4], "activation": "Tanh", "code": "os.system('x')", "epochs": 3, "path": Path("a")}
    torch.save({"state_dict": model.state_dict(), "hyper_parameters": saved}, "last.ckpt")
    x = torch.randn(2, 16)
    assert torch.equal(prunecli.load("last.ckpt", model="net.py:Net")(x), model(x))
    prunecli.slim("last.ckpt", model="net.py:Net", input_shape=(1, 16), keep=0.5)
    slimmed = prunecli.load("last.slim.ckpt", model="net.py:Net", model_arg={"activation": "GELU"})
    assert slimmed[0].out_features == 16 and type(slimmed[1]) is torch.nn.GELU


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_an_adapter_is_merged_into_its_base(cli, task):
    (save_llama if task == "CAUSAL_LM" else save_bert)(*["Model"] * (task == "SEQ_CLS"), "base")
    kind = transformers.AutoModelForCausalLM if task == "CAUSAL_LM" else transformers.AutoModelForSequenceClassification
    base = kind.from_pretrained("base", **{"num_labels": 5} if task == "SEQ_CLS" else {})
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type=task, init_lora_weights=False)).eval()
    adapted.save_pretrained("adapter")
    tokens = torch.randint(3, 9, (2, 7))
    torch.testing.assert_close(prunecli.load("adapter")(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=1e-4)
    assert cli.json("sparsify", "adapter")["output"] == "adapter.sparse"
    assert not list(Path("adapter.sparse").glob("adapter*")) and transformers.AutoTokenizer.from_pretrained(
        "adapter.sparse"
    )
    name = next(name for name, _ in kind.from_pretrained("adapter.sparse").named_parameters() if "q" in name[-14:])
    assert holds(load_file("adapter.sparse/model.safetensors")[name])
    for output in ("base", "adapter/inside"):
        cli.fails("sparsify", "adapter", "-o", output, "--force", saying="input")


@pytest.mark.parametrize("mode", ["mean", "cls", "max", "weightedmean", "lasttoken"])
def test_a_sentence_embedder_is_scored_with_its_pooling(mode):
    save_bert("Model", "bert")
    parts = [modules.Transformer("bert"), modules.Pooling(32, mode), modules.Dense(32, 16), modules.Normalize()]
    (dense := SentenceTransformer(modules=parts)).save("model", create_model_card=False)
    first, second, scores = sentences(20), sentences(20, 1), np.arange(20) % 6
    write_table("pairs.csv", sentence1=first, sentence2=second, score=scores)
    wanted = scipy.stats.spearmanr((dense.encode(first) * dense.encode(second)).sum(1), scores).statistic
    assert prunecli.report("model", val="pairs.csv").metrics == {"spearman": pytest.approx(100 * wanted, abs=0.01)}
    if mode != "mean":
        return
    Path("lines.txt").write_text("\n".join(first))
    cosine = prunecli.sparsify("model", val="lines.txt").metrics["cosine"]
    embeddings = SentenceTransformer("model.sparse").encode(first)
    assert cosine == pytest.approx(100 * (embeddings * dense.encode(first)).sum(1).mean(), abs=0.01)
    taught = prunecli.finetune("model.sparse", train="lines.txt", val="lines.txt", teacher="model", lr=0.003)
    assert taught.metrics["cosine"] > taught.metrics_before["cosine"] == pytest.approx(cosine, abs=0.01)
    report = prunecli.finetune("model", train="pairs.csv", val="pairs.csv", lr=0.003)
    assert report.metrics["spearman"] > report.metrics_before["spearman"] + 10
    prunecli.export("model.sparse", output="model.onnx")
    feed = dict(dense.tokenizer(first, padding=True, return_tensors="np"))
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(["sentence_embedding"], feed)
    np.testing.assert_allclose(exported, embeddings, atol=1e-4)


def test_a_multimodal_language_model_on_text(cli):
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=1, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.LlamaConfig(**SIZES | {"intermediate_size": 64}),
        image_token_index=13,
    )
    (model := transformers.LlavaForConditionalGeneration(config).eval()).save_pretrained("model")
    tokenizer = save_tokenizer("model")
    Path("text.txt").write_text(text := " ".join(sentences(8)))
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :-1]
    flags = ("--val", "text.txt", "--calibration", "text.txt", "--effort", "fast")
    for job in (("sparsify",), ("slim", "--keep", 0.5)):
        report = cli.json(*job, "model", *flags)
        for scores, own in (
            (report["metrics_before"], model),
            (report["metrics"], type(model).from_pretrained(report["output"])),
        ):
            assert scores["loss"] == pytest.approx(own(tokens, labels=tokens).loss.item(), rel=1e-3)


def test_a_component_of_a_diffusers_pipeline(cli):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [16]}
    sizes = {"layers_per_block": 1, "cross_attention_dim": 16, "norm_num_groups": 4, "attention_head_dim": 2}
    (dense := diffusers.UNet2DConditionModel(8, **blocks, **sizes).eval()).save_pretrained("pipe/unet")
    inputs = {
        "sample": torch.randn(12, 4, 8, 8),
        "timestep": torch.arange(12) * 80,
        "encoder_hidden_states": torch.randn(12, 5, 16),
    }
    torch.save(inputs, "inputs.pt")
    report = cli.json("sparsify", "pipe/unet", "--calibration", "inputs.pt", "--val", "inputs.pt", "--effort", "fast")
    wanted, actual = (own(**inputs).sample for own in (dense, type(dense).from_pretrained("pipe/unet.sparse")))
    kept = 100 - 100 * ((actual - wanted).square().mean() / wanted.var(correction=0)).item()
    assert report["metrics"] == {"r2": pytest.approx(kept, abs=0.01)} and 50 < kept < 100
    report = cli.json("slim", "pipe/unet", "--params", 0.9)
    assert prunecli.load(report["output"])(**inputs).sample.shape == wanted.shape


def test_torchscript_is_scored_and_timed_only_when_trusted(cli):
    model, x = randomised(Net()), torch.randn(40, 3, 6, 6)
    torch.jit.trace(model, x).save("script.pt")
    np.savez("val.npz", x=x, y=(y := torch.arange(40) % 2))
    flags = ("--val", "val.npz", "--input-shape", "1,3,6,6")
    cli.fails("report", "script.pt", *flags, saying="--trust-pickle")
    report = cli.json("sparsify", "script.pt", *flags, "--trust-pickle")
    for scores, own in ((report["metrics_before"], model), (report["metrics"], torch.jit.load("script.sparse.pt"))):
        assert scores["loss"] == pytest.approx(torch.nn.functional.cross_entropy(own(x), y).item(), rel=1e-4)
    timed = cli.json("report", "script.sparse.pt", *flags, "--trust-pickle", "--latency", "--baseline", "script.pt")
    assert timed["latency"]["baseline_milliseconds"] > 0 and timed["metrics"] == report["metrics"]
    cli.fails("slim", "script.pt", *flags, "--trust-pickle", "--keep", 0.5, saying="not rebuilt")
