"""A user's program, drawn from a seed: a model, a caller, a dtype, a budget and a few habits."""

import contextlib
import random
from dataclasses import dataclass

import accelerate
import torch
import transformers as T

import hybrids
import support
from differential.habits import HABITS, WORDS

SIZES = dict(vocab_size=WORDS, hidden_size=32, num_hidden_layers=3, num_attention_heads=4, intermediate_size=96)
DECODER = dict(SIZES, num_key_value_heads=2, head_dim=8, pad_token_id=0, use_cache=False, initializer_range=0.1)
NO_DROPOUT = dict(attention_probs_dropout_prob=0, hidden_dropout_prob=0)
GPT2 = dict(vocab_size=WORDS, n_embd=32, n_layer=3, n_head=4, bos_token_id=1, eos_token_id=1, use_cache=False)
T5 = dict(vocab_size=WORDS, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0)
MODELS = {
    "llama": lambda: T.LlamaForCausalLM(T.LlamaConfig(**DECODER)),
    "qwen3": lambda: T.Qwen3ForCausalLM(T.Qwen3Config(**DECODER, tie_word_embeddings=True)),
    "gemma2": lambda: T.Gemma2ForCausalLM(T.Gemma2Config(**DECODER, attn_logit_softcapping=None)),
    "gemma3": lambda: T.Gemma3ForCausalLM(T.Gemma3TextConfig(**DECODER, sliding_window=24)),
    "phi3": lambda: T.Phi3ForCausalLM(T.Phi3Config(**DECODER)),
    "qwen3.5": lambda: hybrids.build("qwen3.5", vocab_size=WORDS),
    "lfm2": lambda: hybrids.build("lfm2", vocab_size=WORDS),
    "gpt2": lambda: T.GPT2LMHeadModel(T.GPT2Config(**GPT2, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)),
    "bert": lambda: T.BertForMaskedLM(T.BertConfig(**SIZES, **NO_DROPOUT)),
    "t5": lambda: T.T5ForConditionalGeneration(T.T5Config(**T5, dropout_rate=0, use_cache=False)),
}
#: The longest comes first, so that the others are padded.
LENGTHS = 112, 99, 83
ROWS = 3


@dataclass(frozen=True)
class Program:
    model: str
    tuning: str
    caller: str
    dtype: str
    release: str
    #: The share of stock's peak that may be live.
    budget: float
    habits: tuple[str, ...]
    #: How much shorter each row of a batch is than the one before.
    raggedness: int = 5
    #: How many batches make one of Trainer's steps.
    accumulation: int = 1

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        return cls(
            draw.choice(list(MODELS)),
            draw.choice(["full", "full", "lora", "frozen layers"]),
            draw.choice(["loop", "loop", "accelerate", "trainer", "evaluation", "plain_trainer", "plain_trainer"]),
            draw.choice(["float32", "float32", "bfloat16", "autocast"]),
            draw.choice(["2.4", "2.13", "2.14", "2.16", "2.16"]),
            draw.choice([0, 0, 0.3, 0.6, 10, 30]),
            tuple(draw.sample(sorted(HABITS), draw.randrange(4))),
            draw.choice([5, 35, 35]),
            draw.choice([1, 3]),
        )

    def run(self):
        """What the program would see, by name: its losses, its gradients, and whatever its habits kept."""
        T.set_seed(0)
        model = self._build()
        habits = [HABITS[name](model) for name in self.habits]
        run = self._run_of(model, habits, self.dtype == "autocast", self.raggedness)
        run.accumulation = self.accumulation
        getattr(run, self.caller)()
        kept = {
            f"{name} {at}": value
            for name, one in zip(self.habits, habits, strict=True)
            for at, value in enumerate(one.kept)
        }
        return {name: value.detach().cpu() for name, value in (run.seen | kept).items()}

    def _build(self):
        model = self._make().to("mps", torch.bfloat16 if self.dtype == "bfloat16" else torch.float32)
        if self.tuning == "frozen layers":
            model.requires_grad_(False).get_input_embeddings().requires_grad_()
        return (self._add_lora(model) if self.tuning == "lora" else model).train()

    def _run_of(self, *parts):
        return Run(*parts)

    def _make(self):
        return MODELS[self.model]()

    def _add_lora(self, model):
        import peft

        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)


class Run:
    accumulation = 1

    def __init__(self, model, habits, autocast, raggedness):
        self.model, self.habits, self.autocast = model, habits, autocast
        self.seen = {}
        self.rows = [
            {"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < min(20, len(ids) // 2), -100)}
            for length in LENGTHS
            for ids in (torch.randint(3, WORDS, (length - raggedness * row,)) for row in range(ROWS))
        ]

    def batches(self):
        return (support.on_mps(support.collate(self.rows[at : at + ROWS])) for at in range(0, len(self.rows), ROWS))

    def loss(self, batch):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast("mps", torch.bfloat16, enabled=self.autocast))
            for habit in self.habits:
                stack.enter_context(habit.around_forward())
            outputs = self.model(**batch)
            loss = outputs.loss
            for habit in self.habits:
                loss = habit.after_forward(batch, outputs, loss)
        self.see("loss", loss.detach())
        return loss

    def see(self, name, value):
        self.seen[f"{name} {len(self.seen)}"] = value

    def see_gradients(self):
        gradients = [weight.grad.flatten().cpu() for weight in self.model.parameters() if weight.grad is not None]
        self.see("gradients", torch.cat(gradients))

    def loop(self, backward=torch.Tensor.backward):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001)
        for batch in self.batches():
            loss = self.loss(batch)
            for habit in self.habits:
                habit.before_backward(loss)
            backward(loss)
            self.see_gradients()
            optimizer.step()
            optimizer.zero_grad()

    def accelerate(self):
        accelerator = accelerate.Accelerator()
        self.model = accelerator.prepare(self.model)
        self.loop(accelerator.backward)

    def evaluation(self):
        self.model.eval()
        with torch.no_grad():
            for batch in self.batches():
                self.loss(batch)

    def plain_trainer(self):
        """With its own loss, so that only the habits which change the model take part. It evaluates too."""
        trainer = self.trainer(has_own_loss=True)
        self.see("loss", torch.tensor(trainer.evaluate()["eval_loss"]))

    def trainer(self, has_own_loss=False):
        run = self

        class Watching(T.TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                run.see_gradients()

        settings = dict(optim="sgd", learning_rate=0.001, per_device_train_batch_size=ROWS, max_steps=len(LENGTHS))
        settings |= dict(per_device_eval_batch_size=ROWS, bf16=self.autocast and has_own_loss)
        settings |= dict(gradient_accumulation_steps=self.accumulation)
        trainer = support.trainer(self.model, self.rows, **settings, with_trainer={"callbacks": [Watching()]})
        if (self.habits or self.autocast) and not has_own_loss:
            trainer.compute_loss = lambda model, inputs, **_: self.loss(inputs)
        trainer.remove_callback(T.PrinterCallback)
        self.see("loss", torch.tensor(trainer.train().training_loss))
        return trainer
