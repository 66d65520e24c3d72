"""A vision-language checkpoint runs on text, as its language model."""

import re
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

# Only a saving: a part with another name stays in memory, unused.
OTHER_SENSES = re.compile("vision|visual|image|video|audio|projector|connector|merger|vqmodel")


def auto_class(config: Any, whole: bool = False) -> Any:
    """The causal LM where transformers has one, and else, or if it is wanted `whole`, the wrapper."""
    own_code = AutoModelForCausalLM.__name__ in (getattr(config, "auto_map", None) or {})
    causal = own_code or type(config) in AutoModelForCausalLM._model_mapping
    wrapped = type(config) in AutoModelForImageTextToText._model_mapping and not config.is_encoder_decoder
    return AutoModelForImageTextToText if wrapped and (whole or not causal) else AutoModelForCausalLM


def keep_language_model(module: Any) -> tuple[str, ...]:
    """Removes the encoders beside the decoder, before they are placed or packed. Returns their prefixes."""
    if module.config.get_text_config() is module.config:
        return ()
    decoder = module.get_decoder()
    route = next(name for name, layer in module.named_modules() if layer is decoder).split(".")
    removed = []
    for depth, step in enumerate(route):
        parent = module.get_submodule(".".join(route[:depth]))
        for name in [name for name, _ in parent.named_children() if name != step]:
            if OTHER_SENSES.search(name):
                setattr(parent, name, None)
                removed.append(".".join([*route[:depth], name, ""]))
    return tuple(removed)


def text_only_notes(config: Any, path: str) -> list[str]:
    """`config` is the checkpoint's own, of which a module may keep only the text part."""
    senses = [sense for sense in ("vision", "audio") if getattr(config, f"{sense}_config", None)]
    if not senses or config.get_text_config() is config:
        return []
    return [
        f"{path} runs on text only: its language model is loaded without the {' and '.join(senses)} weights."
    ]
