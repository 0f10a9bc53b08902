"""The jobs of test_transformers.py."""

import peft
import torch
import transformers
from torch.utils.data import Dataset, IterableDataset
from transformers import BertForSequenceClassification, Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

import covey
from trainer_jobs import die_once_at, has_died, killed_and_plain, outside_a_job, weights_of


class Sentences(Dataset):
    """With `is_noisy`, it replaces a token at random, as a collator that masks does."""

    def __init__(self, size=24, is_noisy=True):
        self.tokens = torch.randint(8, (size, 4), generator=torch.Generator().manual_seed(0))
        self.is_noisy = is_noisy

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens = self.tokens[index].clone()
        if self.is_noisy:
            tokens[-1] = torch.randint(8, ())
        return {"input_ids": tokens, "labels": tokens[0] % 2}


class Stream(IterableDataset):
    def __iter__(self):
        rows = Sentences()
        return (rows[i] for i in torch.randperm(len(rows)))


def bert(dropout=0.1, words=8):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 4}
    config = transformers.BertConfig(
        vocab_size=words,
        num_hidden_layers=1,
        num_attention_heads=1,
        hidden_dropout_prob=dropout,
        initializer_range=0.3,
        **sizes,
    )
    return BertForSequenceClassification(config)


def lora():
    options = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    return peft.get_peft_model(bert(words=2**21), options)


class Watch(TrainerCallback):
    def __init__(self, deaths=(), offset=0):
        self.deaths, self.offset, self.trained = deaths, offset, 0

    def on_step_begin(self, args, state, control, **_):
        die_once_at(self.offset + state.global_step + 1, self.deaths)
        self.trained += 1


def trainer_of(model, callbacks, data=None, held_out=None, kind=Trainer, **arguments):
    defaults = {
        "output_dir": covey.job().dir,
        "num_train_epochs": 4,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.02,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "logging_steps": 4,
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
        "dataloader_pin_memory": False,
    }
    return kind(
        model,
        transformers.TrainingArguments(**defaults | arguments),
        train_dataset=data or Sentences(),
        eval_dataset=held_out or Sentences(8, is_noisy=False),
        callbacks=callbacks,
    )


class ScoringTheTrainingSet(Trainer):
    def evaluate(self, *arguments, **named):
        super().evaluate(Sentences(4), metric_key_prefix="train")
        return super().evaluate(*arguments, **named)


class WithOwnWeight(Trainer):
    def create_optimizer(self, *_):
        self.shift = torch.zeros((), requires_grad=True)
        self.optimizer = torch.optim.AdamW([*self.model.parameters(), self.shift], 0.02)
        return self.optimizer

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs, self.shift.grad = model(**inputs), None
        loss = outputs.loss + (self.shift - 1).square()
        return (loss, outputs) if return_outputs else loss


# What the cases name.
OPTIONS = {
    "a stream": lambda: {"data": Stream()},
    "no noise": lambda: {"data": Sentences(is_noisy=False)},
    "two sets": lambda: {"held_out": {"a": Sentences(4), "b": Sentences(8)}},
    "scores of the training set": lambda: {"kind": ScoringTheTrainingSet},
    "its own weight": lambda: {"kind": WithOwnWeight},
}


def train_case(case, folder, deaths):
    torch.manual_seed(0)
    model, watch, scores = lora() if case.get("has_adapters") else bert(), Watch(deaths), []
    for _ in range(case.get("fits", 1)):
        callbacks = [watch, *[transformers.EarlyStoppingCallback(2, 99)] * ("stops" in case)]
        options = case.get("arguments", {}) | OPTIONS.get(case.get("with"), dict)()
        trainer = trainer_of(model, callbacks, output_dir=folder, **options)
        if deaths:
            trainer.add_callback(covey.transformers.Callback)
        if case.get("has_scaler"):
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        last = get_last_checkpoint(folder)
        output = trainer.train(last if case.get("resumes_itself") else None)
        watch.offset += output.global_step
        scores += [
            log["eval_loss"]
            for log in trainer.state.log_history
            if "eval_loss" in log and log["step"]
        ]
    die_once_at("the end", deaths)
    logs = [(log["step"], log.get("loss"), log["epoch"]) for log in trainer.state.log_history]
    return {
        "weights": torch.cat([p.detach().flatten()[:99] for p in model.parameters()]),
        "trained": watch.trained,
        "ending": (output.global_step, output.training_loss, logs),
        "scale": trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict(),
        "scores": scores,
        "saved": sorted(covey.job().fetch(covey.job().index).state["model"]),
    }


def compare(case):
    return killed_and_plain(train_case, case)


def train_adapters(config):
    trainer_of(lora(), [covey.transformers.Callback()], **config, num_train_epochs=2).train()


def train_between_evaluations(config):
    torch.manual_seed(0)
    trainer = trainer_of(bert(), [covey.transformers.Callback()], **config)
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    trainer.predict(Sentences(4))
    return trainer.state.global_step


class Witness(TrainerCallback):
    """Notes what each step begins and ends with, in a file, since a paused job ends."""

    def note(self, when, args, state, model, optimizer, **_):
        contents = {
            "weights": weights_of(model.state_dict()),
            "moments": [each["exp_avg"].sum() for each in optimizer.state.values()],
            "rates": [group["lr"] for group in optimizer.param_groups],
            "decays": [group["weight_decay"] for group in optimizer.param_groups],
            "dropout": (model.bert.embeddings.dropout.p, model.config.hidden_dropout_prob),
            "arguments": (args.learning_rate, args.weight_decay, args.max_grad_norm),
        }
        torch.save(contents, f"{covey.job().index} {when} {state.global_step}")

    def on_step_begin(self, args, state, control, **objects):
        self.note("begins", args, state, **objects)

    def on_step_end(self, args, state, control, **objects):
        self.note("ends", args, state, **objects)


def evolve(config):
    callbacks = [covey.transformers.Callback(), Witness(), Watch([13])]
    torch.manual_seed(0)
    by_steps = {"eval_strategy": "steps", "eval_steps": 5}
    trainer_of(bert(config["dropout"]), callbacks, **config["arguments"], **by_steps).train()


def train(config):
    torch.manual_seed(0)
    trainer_of(bert(), [covey.transformers.Callback()], **config).train()


def train_in_shared_folder(config):
    trainer = trainer_of(bert(), [covey.transformers.Callback()], **config["arguments"])
    trainer.train(get_last_checkpoint("out") if config["resumes_itself"] else None)
    path = trainer.state.best_model_checkpoint
    best = BertForSequenceClassification.from_pretrained(path)
    return path, weights_of(best.state_dict()), weights_of(trainer.model.state_dict())


class DyingAfterSaving(TrainerCallback):
    def on_save(self, args, state, control, **_):
        die_once_at(state.global_step, [12])


def train_and_load_best(arguments):
    """As on a GPU, it scores otherwise when it trains again."""
    trainer = trainer_of(bert(), [covey.transformers.Callback(), DyingAfterSaving()], **arguments)
    scores = {6: 1, 12: 0.5 if has_died() else 2, 18: 0}
    trainer.compute_metrics = lambda _: {"score": scores[trainer.state.global_step]}
    trainer.train()
    return trainer.state.best_model_checkpoint


def train_outside_a_job(config):
    with outside_a_job():
        trainer = trainer_of(bert(), [covey.transformers.Callback()], **config)
        return trainer.train().global_step
