"""Inference that would pass the budget runs in parts, through the library's own option."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from mpsfix import log
from mpsfix.device import budget, execution, mps
from mpsfix.features import guards
from mpsfix.features.fit.too_large import budget_in_words
from mpsfix.features.inference import needs
from mpsfix.models import coverage, origin
from mpsfix.models.backbone import checked_backbones, checked_entry, find_backbones, limits_of, options_of
from mpsfix.models.class_lists import NOT_TESTED
from mpsfix.models.survey import Survey
from mpsfix.patching import probes
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, NotNeeded, patch
from mpsfix.sizes import power_of_two_within

#: A prompt is never cut into fewer tokens than this, since each part reads all the weights.
_SHORTEST_CHUNK = 64
#: Earlier releases of transformers have the option too, but have not been checked with it.
_PREFILL_CHECKED_FROM = (5, 20)
_CACHES = ("cache", "past_key_values")
_PLAIN_PREFILL = (*_CACHES, "attention_mask", "position_ids", "use_cache", "logits_to_keep")
_AUTOENCODERS = {"autoencoder_kl": "AutoencoderKL", "autoencoder_kl_flux2": "AutoencoderKLFlux2"}
_OWN_CODE = "your own code runs in the model"


class Splitting(Fix):
    @patch("transformers.generation.utils")
    def patch_generation(self, module: ModuleType) -> None:
        if probes.version_of("transformers") < _PREFILL_CHECKED_FROM:
            raise NotNeeded("mpsfix splits prompts from transformers 5.20")
        self.patcher.wrap(module, "GenerationMixin._prefill", self._prefill)

    @patch("sentence_transformers.sentence_transformer.model", optional=True)
    def patch_sentence_transformers(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "SentenceTransformer.encode", self._encode)

    @patch("diffusers.models.autoencoders.autoencoder_kl", optional=True)
    @patch("diffusers.models.autoencoders.autoencoder_kl_flux2", optional=True)
    def patch_autoencoder(self, module: ModuleType) -> None:
        self.patcher.wrap(module, f"{_AUTOENCODERS[module.__name__.rpartition('.')[2]]}.decode", self._decode)

    def _room(self) -> int:
        return budget.live_ceiling(self.settings.memory_limit) - mps.live_bytes()

    def _prefill(self, call: Call) -> object:
        model, ids, options = call.instance, call.get("input_ids"), call.get("generation_config")
        if (
            not ids.is_mps
            or ids.dim() != 2
            or ids.shape[1] <= _SHORTEST_CHUNK
            or options.prefill_chunk_size is not None
        ):
            return call.proceed()
        if (backbone := _only_backbone(model)) is None:
            return call.proceed()
        rows, length = ids.shape
        room = self._room() - ids.numel() * needs.cache_bytes_per_token(backbone)
        if (per_position := rows * needs.bytes_per_token(backbone, length)) * length <= room:
            return call.proceed()
        if reason := _why_prompt_is_whole(model, backbone, call.get("model_kwargs"), length):
            self.stand_aside("a long prompt is not split", reason)
            return call.proceed()
        # The other half of the room is for the masks, and for the copies that the cache makes as it grows.
        options.prefill_chunk_size = max(_SHORTEST_CHUNK, power_of_two_within(room // 2 // per_position))
        self._tell("prompts", f"running a long prompt in parts of {options.prefill_chunk_size:,} tokens")
        try:
            return call.proceed()
        finally:
            options.prefill_chunk_size = None

    def _encode(self, call: Call) -> object:
        model, texts, size = call.instance, call.get("inputs", call.get("sentences")), call.get("batch_size", 32)
        is_plain = isinstance(texts, list | tuple) and type(size) is int and (size := min(size, len(texts))) > 1
        if not (is_plain and call.get("pool") is None and mps.is_device(call.get("device") or model.device)):
            return call.proceed()
        if (backbone := _only_backbone(model)) is None or type(length := model.max_seq_length) is not int:
            return call.proceed()
        if size * length * needs.bytes_per_token(backbone, length) <= (room := self._room()):
            return call.proceed()
        if reason := _why_batches_are_whole(model, backbone, call, texts):
            self.stand_aside("batches of texts are not split", reason)
            return call.proceed()
        # The longest texts make the first batch.
        longest = model.preprocess(heapq.nlargest(size, texts, key=len), prompt=call.get("prompt"))
        length = longest["input_ids"].shape[-1]
        if (fitting := max(1, room // (length * needs.bytes_per_token(backbone, length)))) < size:
            call.set("batch_size", power_of_two_within(fitting))
            self._tell("encodings", f"encoding {call.get('batch_size')} texts at a time")
        return call.proceed()

    def _decode(self, call: Call) -> object:
        autoencoder, latents = call.instance, call.get("z")
        if not (type(latents) is Tensor and latents.is_mps and latents.dim() == 4 and len(latents) > 1):
            return call.proceed()
        if torch.is_grad_enabled() or execution.is_transformed() or autoencoder.use_slicing or autoencoder.training:
            return call.proceed()
        if type(decoder := autoencoder.decoder).__module__ != "diffusers.models.autoencoders.vae":
            return call.proceed()
        if len(latents) * needs.bytes_per_image(decoder, latents) <= self._room():
            return call.proceed()
        if reason := guards.why_calls_are_watched() or (_has_hooks_inside(autoencoder) and "it has a hook"):
            self.stand_aside("a batch of images is not split", reason)
            return call.proceed()
        self._tell("decodings", "decoding one image at a time")
        autoencoder.use_slicing = True
        try:
            return call.proceed()
        finally:
            autoencoder.use_slicing = False

    def _tell(self, kind: str, what: str) -> None:
        self.figures.add(f"{kind}_split")
        self.note(kind, text := f"{what}, to fit {budget_in_words(self.settings.memory_limit)}")
        log.once(f"splitting {kind}", f"{text}. The results are the same.", logging.INFO)


def _has_hooks_inside(autoencoder: nn.Module) -> bool:
    """A hook on the autoencoder itself, such as accelerate's for offloading, still sees the whole batch."""
    return any(module is not autoencoder for module in Survey(autoencoder).altered)


def _only_backbone(model: nn.Module) -> Any:
    """Returns the one checked backbone that a call with text would run, if it has the usual sizes in its config."""
    found = [one for one in find_backbones(model, checked_backbones()) if checked_entry(one)]
    sizes = ("hidden_size", "num_attention_heads")
    is_usual = len(found) == 1 and all(type(getattr(found[0].config, name, None)) is int for name in sizes)
    return found[0] if is_usual else None


def _why_length_matters(backbone: Any, inputs: Mapping[str, object], length: int) -> str | None:
    """The sweep has checked that no position of such a call depends on how many others there are."""
    if (checked := checked_entry(backbone)) is None:
        return NOT_TESTED
    options = options_of(backbone)
    if limits_of(options).rescales_after is not None:
        return "its position embeddings depend on the length"
    reason = guards.why_calls_are_watched() or coverage.why_too_long(options, checked, length)
    return reason or coverage.why_not_checked(Survey(backbone), checked, inputs)


def _why_prompt_is_whole(model: Any, backbone: Any, inputs: Mapping[str, Any], length: int) -> str | None:
    if others := [name for name, value in inputs.items() if name not in _PLAIN_PREFILL and _is_given(value)]:
        return f"the call has {others[0]}"
    cache: Any = next((inputs[name] for name in _CACHES if inputs.get(name) is not None), None)
    if type(cache).__name__ != "DynamicCache" or cache.get_seq_length() or getattr(cache, "offloading", False):
        return "it does not begin with an empty cache of the default kind"
    checked = checked_entry(backbone)
    if model.config.is_encoder_decoder or model.training or not (checked and checked.causal):
        return "the model is not a decoder in evaluation mode"
    if getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "prompt_encoder", None) is not None:
        return "the adapter adds a prompt of its own"
    if not (Survey(model).runs_only_library_code and origin.is_library_code(model.prepare_inputs_for_generation)):
        return _OWN_CODE
    return _why_length_matters(backbone, {"attention_mask": (), coverage.CACHE: True}, length)


def _is_given(value: object) -> bool:
    return value is not None and value is not False


def _why_batches_are_whole(model: Any, backbone: Any, call: Call, texts: list[object]) -> str | None:
    # A blank text may have no token, and a batch of only such texts raises an error.
    if not all(type(text) is str and text.strip() for text in texts):
        return "an input is blank, or is not text"
    if call.get("output_value", "") is None or call.get("processing_kwargs"):
        return "the call asks for every output, or has processing_kwargs"
    if not (Survey(model).runs_only_library_code and origin.is_library_code(model.preprocess)):
        return _OWN_CODE
    has_relative_positions = any("rope" in name for name, _ in options_of(backbone))
    if model.tokenizer.padding_side != "right" and not has_relative_positions:
        return "a text's positions depend on the other texts in its batch"
    return _why_length_matters(backbone, {"attention_mask": (), coverage.CACHE: False}, model.max_seq_length)
