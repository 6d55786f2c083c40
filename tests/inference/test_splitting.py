"""Inference that would pass the budget runs in parts, with stock's results. A call that fits is unchanged."""

import pytest
import torch
import transformers as T

import mpsfix
import mpssim
import support
from support import MIB

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]


def prompt(left_padding=0, config=None, **options):
    model = support.language_model(intermediate_size=4096, initializer_range=0.1, **config or {}).to("mps").eval()
    ids = support.tokens(2, 1500).to("mps")
    mask = torch.ones_like(ids)
    mask[1, :left_padding] = 0
    options |= dict(max_new_tokens=3, do_sample=False, return_dict_in_generate=True, output_logits=True)
    return torch.stack(model.generate(ids, attention_mask=mask, **options).logits)


def texts(extra=(), **options):
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(50)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained("embedder")
    support.classifier(intermediate_size=4096, num_hidden_layers=1).bert.save_pretrained("embedder")
    passages = [" ".join(f"w{word}" for word in support.tokens(300 + row).tolist()) for row in range(16)]
    return SentenceTransformer("embedder", device="mps").encode([*passages, *extra], convert_to_tensor=True, **options)


@torch.no_grad()
def images(hooked=None):
    import diffusers

    torch.manual_seed(0)
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 3, up_block_types=["UpDecoderBlock2D"] * 3)
    autoencoder = diffusers.AutoencoderKL(**blocks, block_out_channels=[32] * 3).to("mps").eval()
    if hooked is not None:
        autoencoder.get_submodule(hooked).register_forward_hook(lambda _, __, output: output - output.mean())
    decoded = autoencoder.decode(torch.randn(32, 4, 24, 24).to("mps")).sample
    assert not autoencoder.use_slicing
    return decoded


def stock_and_limited(run, limit="128MB"):
    return support.stock_and_fixed(lambda: (run().cpu(), mpssim.stats().peak_live), memory_limit=limit)


@pytest.mark.parametrize("run", [prompt, lambda: prompt(left_padding=700), texts, images])
def test_it_fits_the_limit_with_the_same_results(run):
    (expected, stock_peak), (found, peak) = stock_and_limited(run)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert peak < 100 * MIB < 128 * MIB < stock_peak and mpsfix.status()["splitting"].figures


@pytest.mark.parametrize("run", [prompt, texts])
def test_a_call_that_fits_is_not_split(run):
    mpsfix.enable()
    run()
    assert not mpsfix.status()["splitting"].figures


DYNAMIC = dict(rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}, max_position_embeddings=99)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(output_hidden_states=True), "output_hidden_states"),
        (dict(use_cache=False), "empty cache"),
        (dict(config=DYNAMIC), "depend on the length"),
    ],
)
def test_a_prompt_stays_whole_where_parts_would_differ(options, reason, monkeypatch):
    monkeypatch.setattr("mpsfix.device.budget.live_ceiling", lambda _: 64 * MIB)
    torch.testing.assert_close(*support.stock_and_fixed(lambda: prompt(**options)), rtol=1e-4, atol=1e-4)
    assert reason in support.notes("splitting")


@pytest.mark.parametrize(
    ("options", "reason"),
    [(dict(extra=[""]), "blank"), (dict(processing_kwargs={"text": {"padding_side": "left"}}), "processing_kwargs")],
)
def test_texts_stay_together_where_parts_would_differ(options, reason, monkeypatch):
    monkeypatch.setattr("mpsfix.device.budget.live_ceiling", lambda _: 64 * MIB)
    torch.testing.assert_close(*support.stock_and_fixed(lambda: texts(**options)), rtol=1e-3, atol=1e-4)
    assert reason in support.notes("splitting")


@pytest.mark.parametrize(("hooked", "is_split"), [("", True), ("decoder", False)])
def test_images_stay_together_only_for_a_hook_that_would_see_the_parts(hooked, is_split, monkeypatch):
    monkeypatch.setattr("mpsfix.device.budget.live_ceiling", lambda _: 64 * MIB)
    torch.testing.assert_close(*support.stock_and_fixed(lambda: images(hooked)), rtol=1e-3, atol=1e-4)
    assert bool(mpsfix.status()["splitting"].figures) == is_split
