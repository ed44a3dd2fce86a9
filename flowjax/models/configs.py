"""From a checkpoint's config.json to an `Architecture`, refusing whatever is not understood."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig, GenerationConfig

from flowjax.errors import ModelError
from flowjax.models.architecture import Architecture
from flowjax.models.families import FAMILIES

# Fields that a family's config class does not declare, but which either leave the forward pass
# alone or are older spellings that `transformers` converts.
_HARMLESS = re.compile(
    r"_.*|.*_version|.*_token_id|.*dropout.*|unsloth.*|transformers\.js_config|auto_map"
    r"|torch_dtype|is_llama_config|n_ctx|n_special|task_specific_params|tokenizer_class"
    r"|gradient_checkpointing|pretraining_tp|return_dict|tie_last_hidden_states|name_or_path"
    r"|hidden_act|head_dim|rope_theta|rope_scaling|rope_local_base_freq|partial_rotary_factor"
    r"|sliding_window_size|sliding_window_pattern|original_max_position_embeddings"
    r"|attn_implementation|max_sequence_length|num_labels|output_past|predict_special_tokens"
    # Where these have an effect, the checkpoint has tensors that loading then refuses.
    r"|attention_bias|mlp_bias|lm_head_bias"
)


def parse_config(fields: Mapping[str, Any]) -> Architecture:
    """Describe the decoder that these config.json fields stand for."""
    _refuse_quantised(fields)
    if fields.get("model_type") == "gemma3":
        tied = {key: fields[key] for key in ["tie_word_embeddings"] if key in fields}
        return parse_config({**fields.get("text_config", {}), **tied, "model_type": "gemma3_text"})

    model_type = fields.get("model_type")
    if model_type not in FAMILIES:
        raise ModelError(
            f"Architecture {model_type!r} is not supported. Supported: {', '.join(FAMILIES)}."
        )
    for name in fields.get("architectures") or []:
        if not name.endswith(("ForCausalLM", "LMHeadModel")):
            raise ModelError(f"Architecture {name!r} is not a causal language model.")
    _refuse_unknown(fields)
    try:
        return FAMILIES[model_type].describe(AutoConfig.for_model(**copy.deepcopy(dict(fields))))
    except ModelError:
        raise
    except Exception as error:  # the config classes validate with errors of many kinds
        raise ModelError(f"config.json is not a valid {model_type} config: {error}") from error


def _refuse_quantised(fields: Mapping[str, Any]) -> None:
    for name in ("quantization_config", "quantization"):
        if fields.get(name) is not None:
            raise ModelError(
                f"Quantised checkpoints are not supported (config.json has {name}: "
                f"{fields[name]}). Use the model's bfloat16 or float32 checkpoint."
            )


def _refuse_unknown(fields: Mapping[str, Any]) -> None:
    model_type = fields["model_type"]
    fixed = {"is_causal": True, **FAMILIES[model_type].fixed}
    known = AutoConfig.for_model(model_type).to_dict().keys() | GenerationConfig().to_dict().keys()
    for name, value in fields.items():
        if name in fixed:
            understood = value in (None, fixed[name])
        else:
            understood = (
                value is None or value is False or name in known or bool(_HARMLESS.fullmatch(name))
            )
        if not understood:
            raise ModelError(
                f"config.json sets {name} = {value!r}, which flowjax does not implement for "
                f"{model_type}. If it has no effect on the forward pass, remove it in a copy of "
                "the model's folder."
            )
