"""The files of a Hugging Face checkpoint, from a folder or the hub."""

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open

from flowjax.errors import ModelError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    _INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
]
_PREFIX = re.compile(r"^(?:model\.|language_model\.|transformer\.)+")
# Buffers that old checkpoints stored, and the vision half of Gemma 3.
_UNUSED = re.compile(
    r"(?:vision_tower|multi_modal_projector)\..*|.*\.attn\.(?:masked_)?bias|.*rotary_emb\.inv_freq"
)


class Checkpoint:
    """A model's folder. Weights are downloaded on first use, after the config has been accepted."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        path = Path(name_or_folder).expanduser()
        self._local = path.is_dir()
        # Absolute, so that a detector finds a local model again from another working folder.
        self.name = str(path.absolute()) if self._local else os.fspath(name_or_folder)
        self.folder = path if self._local else self._download(_SMALL_FILES)
        self.config = self.read_json("config.json")
        if not self.config:
            raise ModelError(f"{self.name} has no config.json; name a Hugging Face model folder.")

    def read_json(self, name: str) -> dict[str, Any]:
        """One of the folder's JSON files, or an empty dict if it has none of that name."""
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise self._damaged(name, error) from error

    @cached_property
    def tensors(self) -> dict[str, tuple[str, str, tuple[int, ...]]]:
        """Tensor name without its prefix -> (file, stored name, shape)."""
        weight_map = self.read_json(_INDEX).get("weight_map", {})
        files = sorted(set(weight_map.values())) or [_SINGLE]
        if not self._local:
            self.folder = self._download(files)
        found = {}
        for file in files:
            with self._open(file) as stored:
                for key in stored.keys():  # noqa: SIM118  (not a dict)
                    name, tensor = _PREFIX.sub("", key), stored.get_slice(key)
                    if _UNUSED.fullmatch(name) or weight_map.get(key, file) != file:
                        continue
                    if tensor.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                        raise ModelError(
                            f"{self.name} stores {key} as {tensor.get_dtype()}. Quantised "
                            "checkpoints are not supported; use the bfloat16 or float32 one."
                        )
                    found[name] = (file, key, tuple(tensor.get_shape()))
        return found

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """Some rows of a tensor. The file is unmapped again, or its pages would stay resident."""
        file, key, _ = self.tensors[name]
        with self._open(file) as stored:
            return stored.get_slice(key)[rows]

    def _open(self, file: str) -> Any:
        try:
            return safe_open(self.folder / file, framework="numpy")
        except FileNotFoundError as error:
            raise ModelError(
                f"{self.name} has no {file}. If a download was cut short, download the model "
                "again; weights in other formats must be converted to safetensors."
            ) from error
        except SafetensorError as error:
            raise self._damaged(file, error) from error

    def _damaged(self, file: str, error: Exception) -> ModelError:
        return ModelError(
            f"{self.folder / file} is damaged or half downloaded ({error}). "
            "Delete it and download the model again."
        )

    def _download(self, files: list[str]) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(self.name, allow_patterns=files))
        except hub_errors.GatedRepoError as error:
            raise ModelError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise ModelError(
                f"{self.name} is neither a folder nor a model on the Hugging Face hub. Check the "
                "spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            ) from error
        except Exception as error:  # the hub's transport errors share no base class
            raise ModelError(
                f"Could not download {self.name}: {error}\nCheck the name, the connection and the "
                "free disk space, and run again; or name a folder that holds the model."
            ) from error
