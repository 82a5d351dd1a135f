"""A PEFT adapter's folder: it is merged into its base model in scratch space, and that is the checkpoint."""

import json
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from prunecli.checkpoint import hub
from prunecli.checkpoint.formats.folder import PREFERRED, holds_weights, is_foreign
from prunecli.errors import InputError
from prunecli.usercode import blame, require_package

_CONFIG = "adapter_config.json"
_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def is_adapter(path: Path) -> bool:
    return (path / _CONFIG).is_file()


def merged(adapter: Path, resources: ExitStack, quiet: bool) -> tuple[Path, Path]:
    """The folder of the merged model, and that of the base."""
    transformers, peft = require_package("transformers", "text"), require_package("peft", "text")
    with blame(f"Reading {adapter / _CONFIG}"):
        config = dict(json.loads((adapter / _CONFIG).read_bytes()))
    if config.get("megatron_config") or config.get("num_virtual_tokens"):
        raise InputError(f"{adapter} is a prompt or names code to import, so it cannot be merged. Give a LoRA adapter.")
    base = _base(adapter, str(config.get("base_model_name_or_path") or ""), config.get("revision"), quiet)
    folder = Path(resources.enter_context(tempfile.TemporaryDirectory()), "merged")
    plain = folder.with_name("base")
    plain.mkdir()
    # transformers would apply an adapter that lies beside the weights by itself.
    for path in base.iterdir() if is_adapter(base) else ():
        if path.is_file() and not path.name.startswith("adapter_"):
            shutil.copyfile(path, plain / path.name)
    source = plain if is_adapter(base) else base
    with blame(f"Merging {adapter} into {base}"), hub.quietly():
        settings = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if getattr(settings, "quantization_config", None) or hub.names_hub_code(settings.to_dict()):
            raise InputError(
                f"{base} is quantized or asks for code from the Hub. Merge the adapter into the plain model."
            )
        _fit_head(settings, peft.utils.load_peft_weights(str(adapter), device="cpu"))
        name = _CLASSES.get(str(config.get("task_type"))) or (settings.architectures or ["AutoModel"])[0]
        model = getattr(transformers, name).from_pretrained(
            source, config=settings, dtype="auto", trust_remote_code=False, ignore_mismatched_sizes=True
        )
        peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload().save_pretrained(folder)
    written = {path.name for path in folder.iterdir()}
    for home in (base, adapter):  # the adapter's tokenizer wins
        for path in (path for path in home.rglob("*") if path.is_file()):
            name = path.relative_to(home).as_posix()
            is_weights = holds_weights(name) or is_foreign(name) or path.suffix in (".bin", ".pt", ".pth")
            is_own = "/" not in name or name[0].isdigit()  # a sentence embedder's parts, but no earlier checkpoint
            if is_own and not (name in written or is_weights or name.startswith((".", "adapter_"))):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)
    return folder, base


def _base(adapter: Path, name: str, revision: Any, quiet: bool) -> Path:
    if any((adapter / own).exists() for own in PREFERRED):
        return adapter
    if local := next(
        (own for own in (Path(name), adapter.parent / name) if name and (own / "config.json").is_file()), None
    ):
        return local
    if not name or name.count("/") > 1 or name.startswith((".", "/")):
        raise InputError(
            f"{adapter} is an adapter, and its base model '{name}' is not there. "
            f"Set base_model_name_or_path in its {_CONFIG}."
        )
    return hub.download(f"{hub.SCHEME}{name}" + f"@{revision}" * bool(revision), quiet)[0]


def _fit_head(settings: Any, weights: dict[str, Any]) -> None:
    """The adapter may bring a classifier of its own, and its config does not say for how many classes."""
    for key, weight in weights.items():
        if key.endswith((".classifier.weight", ".score.weight", ".classifier.out_proj.weight")):
            settings.num_labels = len(weight)
