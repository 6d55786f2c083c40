"""Trainer's default collator gives the model a new shape for every length, and no argument bounds that.

Fails with: too many shapes
"""

import tempfile
import unittest

from tokenizers import Tokenizer, models
from transformers import BertConfig, BertForSequenceClassification, PreTrainedTokenizerFast, Trainer, TrainingArguments


class ShapesTest(unittest.TestCase):
    def test_few_lengths_reach_the_model(self):
        words = Tokenizer(models.WordLevel({"[PAD]": 0, "word": 1}, unk_token="word"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
        config = BertConfig(vocab_size=2, hidden_size=12, intermediate_size=12, num_hidden_layers=1)
        model = BertForSequenceClassification(config)
        lengths = set()
        model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: lengths.add(inputs[0].shape[1]))
        option = {"pad_to_multiple_of": 16} if hasattr(TrainingArguments, "pad_to_multiple_of") else {}
        with tempfile.TemporaryDirectory() as folder:
            args = TrainingArguments(folder, per_device_train_batch_size=1, num_train_epochs=1, report_to=[], **option)
            rows = [{"input_ids": [1] * length, "label": 0} for length in range(33, 65)]
            Trainer(model, args, train_dataset=rows, processing_class=tokenizer).train()
        self.assertLessEqual(len(lengths), 8, "too many shapes")


if __name__ == "__main__":
    unittest.main()
