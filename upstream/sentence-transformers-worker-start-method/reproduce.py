"""sentence-transformers cannot start data loader workers while its model is on MPS.

Fails with: only available on CPU
"""

import multiprocessing
import tempfile
import unittest

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from tokenizers import Tokenizer, models


class WorkerTest(unittest.TestCase):
    def test_two_workers_deliver_batches(self):
        self.addCleanup(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        multiprocessing.set_start_method("spawn", force=True)  # macOS's default

        words = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
        model = SentenceTransformer(modules=[StaticEmbedding(words, embedding_dim=4)], device="mps")
        rows = Dataset.from_dict({"first": ["word"], "second": ["word"], "score": [0.5]})
        with tempfile.TemporaryDirectory() as folder:
            args = SentenceTransformerTrainingArguments(folder, dataloader_num_workers=2, report_to=[])
            loader = SentenceTransformerTrainer(model, args, train_dataset=rows).get_train_dataloader()
            self.assertEqual([batch["label"].item() for batch in loader], [0.5])


if __name__ == "__main__":
    unittest.main()
