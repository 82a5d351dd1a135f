"""Tiny Hugging Face models with a tokenizer of eight letters."""

import csv
from pathlib import Path

import numpy as np
import tokenizers
import transformers

VOCABULARY = ["<pad>", "<s>", "</s>", *"abcdefgh", "##a", "user", "assistant"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
SIZES |= {"vocab_size": len(VOCABULARY), "initializer_range": 0.3, "max_position_embeddings": 64}


def save_tokenizer(folder, names=("input_ids", "attention_mask"), **options):
    pieces = tokenizers.models.WordPiece({word: i for i, word in enumerate(VOCABULARY)}, unk_token="<pad>")
    backend = tokenizers.Tokenizer(pieces)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 2)]
    )
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "model_input_names": list(names)}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special, **options)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_bert(kind="ForSequenceClassification", folder="model", **options):
    model = getattr(transformers, f"Bert{kind}")(transformers.BertConfig(**SIZES, **options)).eval()
    model.save_pretrained(folder)
    tokenizer = save_tokenizer(folder, ("input_ids", "token_type_ids", "attention_mask"))
    return model, lambda *texts, **more: tokenizer(*texts, padding=True, return_tensors="pt", **more)


def save_llama(folder="model", **options):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval()
    model.save_pretrained(folder)
    return model, save_tokenizer(folder, **options)


def sentences(count, seed=0):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(list("abcdefgh"), generator.integers(2, 9))) for _ in range(count)]


def write_table(name, delimiter=",", **columns):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([list(columns), *zip(*columns.values(), strict=True)])
