"""sentence-transformers' trainer: whether a step reads anything but the pooled embeddings of real tokens."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import nn

from mpsfix.models import origin
from mpsfix.models.trainer import announced
from mpsfix.patching.call import Call
from mpsfix.patching.patcher import Patcher

#: These losses read only pooled embeddings. The list leaves out the cached losses, which embed each batch again in
#: backward, and those that read single layers.
_LOSSES = (
    "AnglELoss BatchAllTripletLoss BatchHardSoftMarginTripletLoss BatchHardTripletLoss BatchSemiHardTripletLoss "
    "CoSENTLoss ContrastiveLoss CosineSimilarityLoss DistillKLDivLoss GISTEmbedLoss MSELoss MarginMSELoss "
    "MatryoshkaLoss MultipleNegativesRankingLoss MultipleNegativesSymmetricRankingLoss OnlineContrastiveLoss "
    "SoftmaxLoss TripletLoss"
)
_AFTER_POOLING = ("Dense", "Normalize")


def patch_trainer(patcher: Patcher, module: ModuleType) -> None:
    patcher.wrap(module, "BaseTrainer.compute_loss", _compute_loss)


def _compute_loss(call: Call) -> object:
    losses = call.instance.loss.values() if isinstance(call.instance.loss, dict) else [call.instance.loss]
    parts = [part for holder in (call.get("model"), *losses) for part in _down_to_models(holder)]
    if unchecked := [part for part in parts if not _reads_real_tokens(part)]:
        with announced.within(unchecked_reader=f"this {type(unchecked[0]).__name__}"):
            return call.proceed()
    with announced.within(pooled=frozenset(id(part[0].auto_model) for part in parts if _is_model(part))):
        return call.proceed()


def _down_to_models(module: Any) -> Iterator[Any]:
    yield module
    if not _is_model(module):
        for child in getattr(module, "_modules", {}).values():
            yield from _down_to_models(child)


def _is_model(module: object) -> bool:
    return _is_stock(module, "SentenceTransformer")


def _reads_real_tokens(module: nn.Module) -> bool:
    if _is_model(module):
        return _pools_real_tokens(module)
    is_loss = _is_stock(module, *_LOSSES.split()) and ".sentence_transformer.losses." in type(module).__module__
    return (is_loss or type(module).__module__.startswith("torch.nn.")) and origin.only_libraries_touch([module])


def _pools_real_tokens(model: nn.Module) -> bool:
    stages: list[Any] = list(model.children())
    if len(stages) < 2 or not (_is_stock(stages[0], "Transformer") and _is_stock(stages[1], "Pooling")):
        return False
    outputs = {way["method_output_name"] for way in stages[0].modality_config.values() if way["method"] == "forward"}
    rest = [part for stage in stages[2:] for part in stage.modules()]
    return (
        outputs == {"last_hidden_state"}
        and stages[0].module_output_name == "token_embeddings"
        and all(_is_stock(one, *_AFTER_POOLING) and one.module_input_name == "sentence_embedding" for one in stages[2:])
        and origin.only_libraries_touch([model, *stages[:2], *rest])
    )


def _is_stock(module: object, *names: str) -> bool:
    return type(module).__name__ in names and type(module).__module__.startswith("sentence_transformers.")
