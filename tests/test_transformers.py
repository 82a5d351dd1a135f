"""Slimming Hugging Face models, judged by plain `from_pretrained` wherever their config can describe the result."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers as hf

import prunecli

TEXT = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 160}
GROUPED = {**TEXT, "num_key_value_heads": 2}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED, tie_word_embeddings=True)),
    "sliding": lambda: hf.Qwen3ForCausalLM(
        hf.Qwen3Config(**GROUPED, head_dim=16, use_sliding_window=True, sliding_window=4, max_window_layers=1)
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=96, n_embd=64, n_layer=3, n_head=4)),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=96, d_model=64, d_kv=16, d_ff=128, num_layers=3, num_heads=4, decoder_start_token_id=0)
    ),
    "qwen_moe": lambda: hf.Qwen2MoeForCausalLM(
        hf.Qwen2MoeConfig(
            **GROUPED,
            shared_expert_intermediate_size=96,
            moe_intermediate_size=48,
            num_experts=12,
            num_experts_per_tok=2,
        )
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**GROUPED, num_local_experts=6)),
}
TOKENS = torch.randint(3, 96, (2, 12), generator=torch.Generator().manual_seed(0))


def saved(name, change=None, **options):
    model = MODELS[name]().eval()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    if change:
        change(model)
    model.save_pretrained("dense", **options)
    return model


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}).logits


def reloaded(dense, report):
    model, loading = type(dense).from_pretrained(report.output, output_loading_info=True)
    assert not any(loading.values()) and not any("cannot describe" in note for note in report.notes)
    assert model.num_parameters() == report.totals.parameters
    return model


def generates_with_its_cache(model):
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    return torch.equal(*(model.generate(TOKENS, use_cache=use, **options) for use in (True, False)))


def windows(count=48):
    return torch.utils.data.TensorDataset(torch.randint(3, 96, (count, 32)))


@pytest.mark.parametrize(
    ("name", "cut", "key"),
    [
        ("llama", "heads", "num_key_value_heads"),
        ("llama", "hidden", "hidden_size"),
        ("llama", "channels", "intermediate_size"),
        ("t5", "heads", "num_heads"),
        ("t5", "blocks", "num_decoder_layers"),
        ("bert", "heads,hidden", "num_attention_heads"),
        ("gpt2", "blocks", "n_layer"),
        ("qwen_moe", "experts", "num_experts"),
        ("qwen_moe", "channels", "moe_intermediate_size"),
        ("mixtral", "experts,channels,heads", "num_local_experts"),
    ],
)
def test_the_config_describes_the_cut(name, cut, key):
    dense = saved(name)
    live, options = copy.deepcopy(dense), {"params": 0.9 if name == "llama" else 0.8, "cut": cut}
    model = reloaded(dense, prunecli.slim("dense", **options))
    prunecli.slim(live, **options)
    assert getattr(model.config, key) == getattr(live.config, key) < getattr(dense.config, key)
    torch.testing.assert_close(logits(model), logits(live))
    assert not model.can_generate() or (generates_with_its_cache(model) and generates_with_its_cache(live))


def test_later_blocks_move_up_with_their_layer_types():
    def idle(model):
        for layer in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
            layer.weight.data *= 0

    dense = saved("sliding", idle, max_shard_size="60KB")
    report = prunecli.slim("dense", params=0.8, cut="blocks")
    model = reloaded(dense, report)
    assert report.removed == ("model.layers.0",) and model.config.layer_types == dense.config.layer_types[1:]
    torch.testing.assert_close(logits(model), logits(dense))
    with pytest.raises(prunecli.InputError, match=r"layers\.2.*missing from the checkpoint"):
        prunecli.load(report.output, model=dense)


def test_a_bare_state_dict_keeps_its_keys_when_a_block_goes():
    torch.save((dense := saved("bert")).state_dict(), "bare.pt")
    report = prunecli.slim("bare.pt", model=dense, macs=0.7, cut="blocks")
    prunecli.slim(live := copy.deepcopy(dense), macs=0.7, cut="blocks", scope="global")
    torch.testing.assert_close(logits(prunecli.load(report.output, model=dense)), logits(live))


def test_whisper_loses_the_alignment_heads_that_no_longer_hold():
    sizes = {"d_model": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 8}
    dense = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sizes, encoder_ffn_dim=32, decoder_ffn_dim=32))
    dense.generation_config.alignment_heads = [[3, 1]]
    dense.save_pretrained("dense")
    model = reloaded(dense, prunecli.slim("dense", params=0.98, cut="blocks"))
    assert model.config.encoder_layers + model.config.decoder_layers < 8
    assert not hasattr(model.generation_config, "alignment_heads")


def test_blocks_stay_where_a_constant_follows_their_position():
    hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=64, n_layer=3, n_head=4, vocab_size=96, scale_attn_by_inverse_layer_idx=True)
    ).save_pretrained("dense")
    assert prunecli.slim("dense", params=0.9, cut="blocks", input_shape=(1, 8)).removed == ("transformer.h.2",)


def test_experts_that_no_token_takes_go_without_a_change():
    def unused(model):
        model.model.embed_tokens.weight.data[:, 0] = 50
        for index, layer in enumerate(model.model.layers):
            layer.mlp.gate.weight.data[:, 0] = 0
            layer.mlp.gate.weight.data[index : index + 2, 0] = -20

    dense = saved("mixtral", unused)
    model = reloaded(dense, prunecli.slim("dense", params=0.75, cut="experts", calibration=windows(), effort="fast"))
    assert model.config.num_local_experts == 4
    torch.testing.assert_close(logits(model), logits(dense), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["llama", "qwen_moe"])
def test_a_streamed_model_is_repaired_as_a_loaded_one_is(name):
    dense, data = saved(name), windows()
    options = {"macs": 0.6, "cut": "channels", "calibration": data, "val": data, "effort": "fast"}
    live, report = copy.deepcopy(dense), prunecli.slim("dense", **options)
    assert prunecli.slim(live, **options).metrics == pytest.approx(report.metrics, rel=1e-3)
    model, plain = reloaded(dense, report), reloaded(dense, prunecli.slim("dense", macs=0.6, output="plain"))
    torch.testing.assert_close(logits(model), logits(live), atol=1e-3, rtol=1e-3)
    assert torch.dist(logits(model), logits(dense)) < torch.dist(logits(plain), logits(dense))


def test_a_language_models_widths_suit_llama_cpp():
    dense = saved("llama")
    assert reloaded(dense, prunecli.slim("dense", params=0.9)).config.intermediate_size == 128


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bert"])
def test_a_global_cut_loads_generates_and_goes_on_to_other_commands(name):
    live, options = saved(name), {"macs": 0.45, "cut": "channels,heads,blocks", "scope": "global"}
    report = prunecli.slim("dense", **options)
    prunecli.slim(live, **options)
    model = prunecli.load(report.output)
    assert report.heads and report.removed
    torch.testing.assert_close(logits(model), logits(live))
    assert not model.can_generate() or generates_with_its_cache(model)
    again = prunecli.slim(report.output, **options | {"macs": 0.8}).output
    assert logits(prunecli.load(prunecli.sparsify(again).output)).isfinite().all()


def test_heads_that_the_config_cannot_count_need_a_global_scope(cli):
    saved("bert")
    cli.fails("slim", "dense", "--macs", "0.9", "--cut", "heads", saying="add --scope global")


def test_a_nested_config_is_updated():
    tower = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    dense = hf.CLIPModel(
        hf.CLIPConfig(text_config=TEXT, vision_config={**tower, "image_size": 16, "patch_size": 8})
    ).eval()
    dense.save_pretrained("dense")
    inputs = {"input_ids": TOKENS, "pixel_values": torch.randn(2, 3, 16, 16)}
    report = prunecli.slim("dense", params=0.6, cut="channels,blocks", example_inputs=inputs)
    text = json.loads(Path(report.output, "config.json").read_text())["text_config"]
    assert text["intermediate_size"] < 160
    model = reloaded(dense, report)
    prunecli.slim(dense, params=0.6, cut="channels,blocks", example_inputs=inputs)
    torch.testing.assert_close(model(**inputs).logits_per_text, dense(**inputs).logits_per_text)
