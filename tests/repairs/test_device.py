import os
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator

import mpsfix
import support
from support import TRANSFORMERS, USE_CPU, tokens

pytestmark = pytest.mark.every_stack
DEFAULT_DEVICE = {"use_mps_device": False} if support.USE_MPS else {}


def devices(run):
    run.train()
    return {run.args.device.type, run.accelerator.device.type, run.model.device.type}


def classify(model=None, **options):
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\n")
    tokenizer = transformers.BertTokenizer("vocab.txt")
    pipe = transformers.pipeline(
        "text-classification", model=model or support.classifier(), tokenizer=tokenizer, **options
    )
    assert pipe("hello")[0]["label"].startswith("LABEL")
    return {pipe.device.type, pipe.model.device.type}


@pytest.mark.skipif(TRANSFORMERS >= (4, 31), reason="fixed upstream")
def test_stock_puts_the_model_and_the_batch_on_different_devices():
    with pytest.raises(RuntimeError, match=r"MPS|mps"):
        support.trainer(**DEFAULT_DEVICE).train()


@pytest.mark.skipif(TRANSFORMERS < (4, 44), reason="broken later")
def test_stock_arguments_ignore_the_cpu_variable():
    os.environ["ACCELERATE_USE_CPU"] = "true"
    run = support.trainer()
    assert (run.args.device.type, run.accelerator.device.type) == ("mps", "cpu")


def test_default_arguments_train_on_mps():
    mpsfix.enable()
    assert devices(support.trainer(**DEFAULT_DEVICE)) == {"mps"}


@pytest.mark.parametrize("way", ["MPSFIX_DEVICE= CPU ", "ACCELERATE_USE_CPU=true", "argument"])
def test_each_way_keeps_everything_on_the_cpu(way):
    os.environ.update([way.split("=")] if "=" in way else [])
    mpsfix.enable()
    before = torch.mps.current_allocated_memory()
    run = support.trainer(**({} if "=" in way else USE_CPU))
    assert devices(run) | classify(run.model) == {"cpu"}
    assert torch.mps.current_allocated_memory() == before


def test_the_cpu_setting_outranks_the_script():
    mpsfix.configure(device="cpu")
    mpsfix.enable()
    support.classifier().save_pretrained("saved")
    loaded = transformers.BertForSequenceClassification.from_pretrained("saved", device_map="auto")
    assert classify(device="mps") | {Accelerator().device.type, loaded.device.type} == {"cpu"}


def test_two_trainers_keep_their_own_devices():
    mpsfix.enable()
    on_cpu, on_gpu = support.trainer(**USE_CPU), support.trainer()
    assert (devices(on_cpu), devices(on_gpu)) == ({"cpu"}, {"mps"})


def test_mps_can_be_forced():
    mpsfix.configure(device="mps")
    mpsfix.enable()
    assert devices(support.trainer(**DEFAULT_DEVICE)) | classify() == {"mps"}
    with pytest.raises(mpsfix.MpsfixError, match=r"MPSFIX_DEVICE=mps.*use_cpu"):
        support.trainer(**USE_CPU)


def test_a_pipeline_follows_a_model_that_is_on_mps_and_takes_a_cuda_index():
    mpsfix.enable()
    assert classify(support.classifier().to("mps")) | classify(device=0) == {"mps"}


def test_a_cpu_batch_is_moved_with_one_notice(said):
    model, ids = support.language_model().to("mps").eval(), tokens(2, 8)
    logits, continued = model(ids.to("mps")).logits, model.generate(ids.to("mps"), max_new_tokens=3)
    with pytest.raises(RuntimeError):
        model(ids)

    mpsfix.enable()
    assert torch.equal(model(ids).logits, logits)
    assert model(input_ids=ids.to("mps"), labels=ids).loss.isfinite()
    assert torch.equal(model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3), continued)
    assert len(said("moved")) == 1
    assert ids.is_cpu


def test_a_model_with_its_own_generate_and_its_own_cpu_argument():
    mpsfix.enable()

    class Custom(transformers.BertForSequenceClassification):
        def forward(self, input_ids, lengths):
            return lengths.device.type

        def generate(self, input_ids):
            return input_ids.device.type

    model = Custom(support.classifier().config).to("mps")
    assert model.generate(tokens(1, 4)) == "mps"
    assert model(tokens(1, 4).to("mps"), lengths=torch.tensor([4])) == "cpu"


def test_an_own_model_gets_its_tensors_moved_only_where_an_operation_refuses_them():
    class Packing(transformers.BertForSequenceClassification):
        def forward(self, input_ids, lengths, scale):
            hidden = self.bert(input_ids.to(self.device))[0] * scale
            return torch.nn.utils.rnn.pack_padded_sequence(hidden, lengths, batch_first=True).data, lengths.device.type

    model = Packing(support.classifier().config).eval()
    inputs = {"input_ids": tokens(2, 4), "lengths": torch.tensor([4, 2]), "scale": torch.arange(16.0)}
    expected = model(**inputs)[0]
    with pytest.raises(RuntimeError):
        model.to("mps")(**inputs)
    mpsfix.enable()
    packed, lengths_are_on = model(**inputs)
    assert (packed.device.type, lengths_are_on) == ("mps", "cpu")
    torch.testing.assert_close(packed.cpu(), expected)


def test_a_write_to_a_cpu_tensor_is_not_lost_in_a_moved_copy():
    class Summing(transformers.BertForSequenceClassification):
        def forward(self, total):
            total += self.classifier.bias + 1

    mpsfix.enable()
    with pytest.raises(RuntimeError):
        Summing(support.classifier().config).to("mps")(torch.zeros(2))
