"""Exported graphs take what the model takes, and an ONNX file's weights are found wherever they lie."""

import shlex

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnx import helper, numpy_helper
from oracles import holds, save
from test_channels import Wired
from test_keeping import llama
from test_samples import reranker, sentences
from torch import nn

import prunecli


def test_a_reranker_takes_all_that_its_tokenizer_makes(cli):
    model, tokenizer = reranker()
    words = shlex.split(cli.json("export", "model", "-o", "x.onnx")["export"]["trtexec"])
    pairs = tokenizer(sentences(5), sentences(5, seed=1), padding=True, return_tensors="pt")
    (scores,) = onnxruntime.InferenceSession("x.onnx").run(None, {key: value.numpy() for key, value in pairs.items()})
    torch.testing.assert_close(torch.from_numpy(scores), model(**pairs).logits, atol=1e-3, rtol=1e-3)
    assert "--fp16" not in words and "token_type_ids:1x1" in words[-3] and "input_ids:32x64" in words[-1]


def test_a_speech_models_decoder_takes_any_length(cli):
    sizes = {
        f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("attention_heads", 2))
    }
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(**sizes, **tokens, d_model=16, vocab_size=32, max_source_positions=10)
    (model := transformers.WhisperForConditionalGeneration(config).eval()).save_pretrained("model")
    assert cli.json("export", "model", "-o", "x.onnx")["export"]["shapes"][1] == ["batch", "sequence"]
    for length in (1, 5, 40):
        given = {"input_features": torch.randn(1, 80, 20), "decoder_input_ids": torch.randint(32, (1, length))}
        logits = onnxruntime.InferenceSession("x.onnx").run(["logits"], {k: v.numpy() for k, v in given.items()})[0]
        torch.testing.assert_close(torch.from_numpy(logits), model(**given).logits, atol=1e-4, rtol=1e-3)


def write_graph(nodes, functions=(), **weights):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    stored = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "graph", [x], [y], stored), functions=functions), "x.onnx")


def stored(path):
    return {own.name: torch.tensor(numpy_helper.to_array(own)) for own in onnx.load(path).graph.initializer}


def test_weights_behind_quantization_and_in_local_functions(cli):
    gemm = helper.make_node("Gemm", ["in", "matrix"], ["out"])
    gemm.attribute.append(onnx.AttributeProto(name="transB", ref_attr_name="turned", type=onnx.AttributeProto.INT))
    function = helper.make_function("own", "Layer", ["in", "matrix"], ["out"], [gemm], [], ["turned"])
    nodes = [
        helper.make_node("QuantizeLinear", ["a", "scale"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "scale"], ["d"]),
        helper.make_node("MatMul", ["x", "d"], ["h"]),
        helper.make_node("Layer", ["h", "b"], ["y"], domain="own", turned=1),
    ]
    weights = {name: np.random.randn(32, 32).astype("f") for name in "ab"}
    write_graph(nodes, [function], **weights, scale=np.float32(0.1))
    cli.json("report", "x.onnx", "--check", "2:4", code=1)
    cli.json("sparsify", "x.onnx")
    assert holds(stored("x.sparse.onnx")["a"], axis=0) and holds(stored("x.sparse.onnx")["b"], axis=1)

    integers = np.random.randint(1, 9, (32, 32), np.int8)
    write_graph(nodes[1:], [function], q=integers, b=stored("x.sparse.onnx")["b"].numpy(), scale=np.float32(0.1))
    assert "1 break it: q" in cli.json("report", "x.onnx", "--check", "2:4", code=1)["checks"][0]["detail"]
    nodes[1].input.append("zero")  # a stored 0 then stands for another value
    write_graph(nodes[1:], [function], q=integers, b=weights["b"], scale=np.float32(0.1), zero=np.int8(3))
    assert "cannot judge q" in cli.json("report", "x.onnx", "--check", "2:4", code=1)["checks"][0]["detail"]


def cosines(size=64):
    return torch.cos(torch.pi / size * (torch.arange(size)[:, None] + 0.5) * torch.arange(size))


def triangles(size=64):
    return (1 - (torch.arange(size)[:, None] - 4 * torch.arange(size // 4)).abs() / 4).clamp_min(0)


@pytest.mark.parametrize("matrix", [cosines(), cosines().T, triangles(), triangles().T])
def test_a_fixed_transform_is_no_weight(cli, matrix):
    nodes = [helper.make_node("MatMul", ["x", "m"], ["h"]), helper.make_node("MatMul", ["h", "w"], ["y"])]
    write_graph(nodes, m=matrix.numpy(), w=np.random.rand(matrix.shape[1], 16).astype("f"))
    cli.json("sparsify", "x.onnx")
    assert torch.equal(stored("x.sparse.onnx")["m"], matrix) and holds(stored("x.sparse.onnx")["w"], axis=0)


def test_our_own_export_agrees_with_its_checkpoint(cli):
    def forward(m, x):
        return m.fc(x @ m.basis @ m.projection.T) * m.router(x).softmax(-1)[..., :1]

    model = Wired(forward, fc=nn.Linear(64, 64), router=nn.Linear(64, 8))
    model.register_buffer("basis", cosines(), persistent=False)
    model.register_buffer("projection", torch.randn(64, 64))
    prunecli.sparsify(model)
    prunecli.export(model, output="x.onnx", input_shape=(1, 5, 64))
    assert cli.json("report", "x.onnx", "--check", "2:4")["coverage"]["tensors"] == 1


def test_latency_names_the_provider_that_ran(cli, monkeypatch):
    prunecli.export(nn.Linear(4, 4), output="x.onnx", input_shape=(1, 4))
    session = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda path, options, providers: session(path, options))
    assert cli.json("report", "x.onnx", "--latency", "--device", "cuda")["latency"]["device"] == "cpu"


def prepared_as_by_asp(model):
    for layer in model.modules():
        if type(layer) in (nn.Linear, nn.Conv2d) and not (layer.weight.shape[0] % 8 or layer.weight.shape[1] % 16):
            layer.register_buffer("__weight_mma_mask", torch.zeros_like(layer.weight).bool())
    return model


def test_apex_masks_are_on_the_layers_that_asp_prepares(cli):
    llama(0).save_pretrained("lm")
    save((decoder := nn.Sequential(nn.Conv2d(16, 32, 1), nn.ConvTranspose2d(32, 16, 2))).state_dict())
    for source, model in (("lm", llama(1)), ("model.pt", decoder)):
        cli.json("export", cli.json("sparsify", source)["output"], "--apex-masks", "-o", "apex.pt", "--force")
        assert not any(prepared_as_by_asp(model).load_state_dict(torch.load("apex.pt")))


def test_an_export_that_was_edited_is_not_replaced(cli):
    call = {"input_shape": (1, 16), "output": "x.onnx", "force": True}
    for _ in range(2):
        prunecli.export(nn.Linear(16, 8), **call)
    graph = onnx.load("x.onnx")
    graph.graph.node.append(helper.make_node("Softmax", ["output"], ["probabilities"]))
    onnx.save(graph, "x.onnx")
    with pytest.raises(prunecli.InputError, match="will not be replaced"):
        prunecli.export(nn.Linear(16, 8), **call)
