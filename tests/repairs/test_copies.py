import pytest
import torch
import transformers
from accelerate.utils import send_to_device, set_module_tensor_to_device

import mpssim
import support
from support import stock_and_fixed

pytestmark = pytest.mark.simulated


def test_weights_reach_mps_from_the_calling_thread():
    support.classifier().to(torch.bfloat16).save_pretrained("saved")

    def load():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            "saved", dtype=torch.float32, device_map="mps"
        )
        return mpssim.stats().copies_off_main_thread, support.weights(model)

    (stock_copies, stock_weights), (copies, weights) = stock_and_fixed(load)
    assert stock_copies > 0 == copies
    assert support.same_training(weights, stock_weights)


def prefetch_a_cache():
    layer = transformers.cache_utils.DynamicLayer()
    layer.update(*torch.ones(2, 1, 1, 2, 2, device="mps"))
    layer.offload()
    layer.prefetch()


def fill_a_video_models_cache():
    from transformers.models.sam2_video.modeling_sam2_video import Sam2VideoInferenceCache

    Sam2VideoInferenceCache("mps", "mps").cache_vision_features(0, {"features": torch.ones(2)})


@pytest.mark.parametrize(
    "copy",
    [
        lambda: support.trainer(accelerator_config={"non_blocking": True}).train(),
        lambda: send_to_device({"x": [torch.ones(2)]}, "mps", True),
        lambda: transformers.BatchEncoding({"x": torch.ones(2)}).to("mps", non_blocking=True),
        lambda: transformers.BatchFeature({"x": torch.ones(2)}).to("mps", non_blocking=True),
        lambda: set_module_tensor_to_device(torch.nn.Linear(2, 2), "weight", "mps", non_blocking=True),
        prefetch_a_cache,
        fill_a_video_models_cache,
    ],
    ids=["trainer", "accelerate", "tokenizer", "processor", "weights", "cache", "model"],
)
@pytest.mark.parametrize(("release", "blocks"), [("2.12", True), ("2.13", False)])
def test_a_copy_to_mps_blocks_only_where_torch_would_not_keep_its_source(copy, release, blocks):
    mpssim.reset(release)
    stock, fixed = stock_and_fixed(lambda: (copy(), mpssim.stats().non_blocking_copies)[1])
    assert stock > 0
    assert fixed == (0 if blocks else stock)
