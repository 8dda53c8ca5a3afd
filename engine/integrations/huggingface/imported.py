"""Loads a plain Trainer's checkpoint that was imported into the run.

The Trainer's own resume skips whatever is absent or has another name, so this checks the folder first, and
loads the weights itself. It never opens training_args.bin.
"""

import copy
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from tierctl.engine.integrations.pretrained.descriptions import kind_of
from tierctl.engine.integrations.pretrained.models import own_class
from tierctl.engine.integrations.restricted_loading import restricted_loading
from tierctl.engine.state.flatten.wrappers import uncompiled
from tierctl.engine.state.restore.mismatches import first_few
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.sources.contents import SourceTensor, mapped
from tierctl.engine.state.sources.files import LocalFiles
from tierctl.engine.state.sources.model_folder import WEIGHTS, read_weights
from tierctl.engine.state.sources.reading import read_box
from tierctl.errors import Mismatch, Unsupported
from tierctl.tiers.util.log import log

_WHOLE_WEIGHTS = tuple(name for name in WEIGHTS if "fsdp" not in name)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_USE_THE_FOLDER = "if you trust it, pass the original folder as resume_from_checkpoint in a new run"


def load_training_state(trainer: Any, folder: Path) -> dict[str, Any]:
    """Loads the weights, the optimizer, the scheduler and the scaler. Returns the TrainerState's fields."""
    state = _find(folder, (TRAINER_STATE_NAME,), "so it is not a Trainer's checkpoint")
    fields: dict[str, Any] = vars(TrainerState.load_from_json(state))
    if best := fields["best_model_checkpoint"]:  # The Trainer would load whatever this stored path names.
        is_own = Path(best).resolve().parent == Path(trainer.args.output_dir).resolve()
        fields["best_model_checkpoint"] = best if is_own else None
    _require_no_deepspeed(trainer, folder)
    optimizer = _fsdp_name(trainer, "optimizer") if trainer.is_fsdp_enabled else "optimizer.pt"
    why = "so training could not go on exactly; it was saved with save_only_model, or with other sharding"
    needed = [_find(folder, (name,), why) for name in (optimizer, "scheduler.pt")]
    with restricted_loading(*needed, *folder.glob("scaler.pt")):
        load_weights(trainer, folder)
        trainer._load_optimizer_and_scheduler(str(folder))
        if getattr(trainer.accelerator, "scaler", None):
            trainer._load_scaler(str(folder))
    return fields


def load_rng_state(args: Any, folder: Path, load: Callable[[str], None]) -> bool:
    """Has the Trainer's `load` set this rank's generators. Returns False if the folder lacks them."""
    path = folder / (f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth")
    if not path.exists():
        log.warning("the imported checkpoint has no %s, so the random numbers will differ", path.name)
        return False
    with restricted_loading(path):
        load(str(folder))
    return True


def load_weights(trainer: Any, folder: Path) -> None:
    _require_no_deepspeed(trainer, folder)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if trainer.is_fsdp_enabled:
        why = "so it was not saved under FSDP with this state_dict_type"
        with restricted_loading(_find(folder, (_fsdp_name(trainer, "pytorch_model_fsdp"),), why)):
            trainer._load_from_checkpoint(str(folder), trainer.model_wrapped)
    elif kind_of(model) == "adapter":
        _load_adapters(model, folder)
    else:
        _load_model(model, _read(_find(folder, _WHOLE_WEIGHTS, "which this model needs")))


def _require_no_deepspeed(trainer: Any, folder: Path) -> None:
    if trainer.is_deepspeed_enabled or any(folder.glob("global_step*")):
        raise Unsupported(f"DeepSpeed loads its checkpoints with an unrestricted pickle; {_USE_THE_FOLDER}")


def _fsdp_name(trainer: Any, stem: str) -> str:
    is_whole = "FULL_STATE_DICT" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
    return f"{stem}.bin" if is_whole else f"{stem}_0"


def _find(folder: Path, names: tuple[str, ...], consequence: str) -> Path:
    if found := next((folder / name for name in names if (folder / name).exists()), None):
        return found
    raise Mismatch(f"it has no {names[0]}, {consequence}")


def _read(path: Path) -> dict[str, Any]:
    files = LocalFiles(str(path.parent))

    def read(value: Any) -> Any:
        return read_box(files, value, Box.whole(value.shape)) if isinstance(value, SourceTensor) else value

    entries = mapped(read_weights(files, path.name).entries, read)
    return {uncompiled(key): value for key, value in entries.items()}


def _load_model(model: Any, saved: dict[str, Any]) -> None:
    live = model.state_dict(keep_vars=True)
    keys = {uncompiled(key): key for key in live}
    shapes = {name: getattr(live[key], "shape", None) for name, key in keys.items()}
    differs = any(name not in keys or shapes[name] != getattr(t, "shape", None) for name, t in saved.items())
    if differs and isinstance(model, PreTrainedModel):
        saved = _converted(model, saved)
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    filled = {id(live[key]) for name, key in keys.items() if name in saved or name in ignored}
    missing = [name for name, key in keys.items() if id(live[key]) not in filled]  # A tie is saved once.
    _require_fit(missing, sorted(saved.keys() - keys.keys()))
    model.load_state_dict({keys[name]: value for name, value in saved.items()}, strict=False)


def _converted(model: Any, saved: dict[str, Tensor]) -> dict[str, Any]:
    """Undoes the renaming and splitting of `save_pretrained`, by loading a second model on the host."""
    dtype = reduce(torch.promote_types, {t.dtype for t in model.parameters() if t.is_floating_point()})
    config = copy.deepcopy(model.config)
    second, report = own_class(model).from_pretrained(
        None,
        config=config,
        state_dict=saved,
        dtype=dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if reshaped := sorted(key for key, *_ in report["mismatched_keys"]):
        raise Mismatch(f"it has other shapes than the model in {first_few(reshaped)}")
    _require_fit(sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))
    return dict(second.state_dict())


def _load_adapters(model: Any, folder: Path) -> None:
    """Loads each of the model's adapters. `load_adapter` would also create others, from stored configs."""
    from peft import set_peft_model_state_dict

    unfilled = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name in model.peft_config:
        is_only = len(model.peft_config) == 1 and not (folder / name).is_dir()
        own = folder if name == "default" or is_only else folder / name
        saved = _read(_find(own, _ADAPTER_WEIGHTS, f'which the adapter "{name}" needs'))
        report: Any = set_peft_model_state_dict(model, saved, name)
        _require_fit([], [key for key in report.unexpected_keys if key != "prompt_embeddings"])
        unfilled &= {*report.missing_keys} - {f"prompt_encoder.{name}.embedding.weight"}
    _require_fit(sorted(unfilled), [])


def _require_fit(missing: list[str], unexpected: list[str]) -> None:
    problems = [f"it lacks {first_few(missing)}"] if missing else []
    problems += [f"the model lacks {first_few(unexpected)}"] if unexpected else []
    if problems:
        raise Mismatch(", and ".join(problems))
