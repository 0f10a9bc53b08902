"""covey.transformers.Callback, with the real Trainer."""

import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.utils.data import Dataset, IterableDataset
from transformers import BertForSequenceClassification, Trainer, TrainerCallback

import covey
from trainer_jobs import die_once_at, run_cases, server_that_runs, unpack, weights_of

pytestmark = pytest.mark.slow
_server = server_that_runs(
    "import covey.transformers, peft, transformers.models.bert.modeling_bert"
)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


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


def lora(words=8):
    options = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    return peft.get_peft_model(bert(words=words), options)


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


BY_STEPS = {"eval_strategy": "steps", "eval_steps": 5}
BEST = {"save_strategy": "epoch", "load_best_model_at_end": True, "save_total_limit": 1}
# An epoch has 6 batches. `last` counts the steps that the last attempt has to take.
CASES = {
    "by epochs": {"deaths": [3, 15], "last": 12, "steps": [6, 12, 18, 24]},
    "by steps": {
        "deaths": [7, 17],
        "last": 9,
        "steps": [5, 10, 15, 20, 24],
        "arguments": BY_STEPS | {"eval_on_start": True, "warmup_steps": 8},
    },
    "no evaluation": {
        "deaths": [10],
        "last": 16,
        "steps": [4, 8, 12, 16, 20, 24],
        "arguments": {"eval_strategy": "no"},
    },
    "accumulation": {
        "deaths": [6],
        "last": 3,
        "arguments": {"eval_strategy": "steps", "eval_steps": 1, "gradient_accumulation_steps": 4},
    },
    "a stream": {
        "deaths": [17],
        "last": 5,
        "arguments": BY_STEPS | {"data": Stream(), "max_steps": 20},
    },
    "grouped by length": {
        "deaths": [12],
        "last": 14,
        "arguments": BY_STEPS | {"train_sampling_strategy": "group_by_length"},
    },
    "a plateau": {
        "deaths": [15],
        "last": 12,
        "arguments": {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
        },
    },
    "two sets to evaluate": {
        "deaths": [15],
        "last": 12,
        "steps": [6, 12, 18, 24],
        "arguments": {"held_out": {"a": Sentences(4), "b": Sentences(8)}},
    },
    "a scaler": {"deaths": [12], "last": 14, "arguments": BY_STEPS, "has_scaler": True},
    "the best model": {
        "deaths": [15, "the end"],
        "last": 0,
        "steps": [6, 12, 18],
        "arguments": BEST | {"metric_for_best_model": "loss", "greater_is_better": True},
        "callbacks": lambda: [transformers.EarlyStoppingCallback(2, 99)],
    },
    "peft": {"deaths": [12], "last": 14, "model": lambda: lora(2**21), "arguments": BY_STEPS},
    "two fits": {"deaths": [15, 39], "last": 36, "fits": 2, "steps": [*range(6, 49, 6)]},
    "its own checkpoints": {
        "deaths": [7, 14],
        "last": 12,
        "steps": [5, 10, 15, 20, 24],
        "resumes_itself": True,
        "arguments": BY_STEPS
        | {"save_strategy": "steps", "save_steps": 4, "data": Sentences(is_noisy=False)},
    },
}


def train_case(case, folder, deaths):
    torch.manual_seed(0)
    model, watch, scores = case.get("model", bert)(), Watch(deaths), []
    for _ in range(case.get("fits", 1)):
        callbacks = [watch, *case.get("callbacks", list)()]
        trainer = trainer_of(model, callbacks, output_dir=folder, **case.get("arguments", {}))
        if deaths:
            trainer.add_callback(covey.transformers.Callback)
        if case.get("has_scaler"):
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        last = transformers.trainer_utils.get_last_checkpoint(folder)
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


@pytest.fixture
def cases(cache={}):  # noqa: B006
    """One run serves all the cases."""
    return cache or cache.update(run_cases(train_case, CASES)) or cache


@pytest.mark.parametrize("name", CASES)
def test_a_killed_job_ends_as_if_it_had_run_through_without_the_callback(cases, name):
    plain, killed, reports = unpack(cases[name])
    assert torch.equal(killed["weights"], plain["weights"])
    assert killed["trained"] == CASES[name]["last"]
    assert killed["scale"] == plain["scale"]
    if name != "its own checkpoints":  # which lack the sums of the loss
        assert killed["ending"] == plain["ending"]
        assert [each["eval_loss"] for each in reports if "eval_loss" in each] == plain["scores"]
    if "steps" in CASES[name]:
        assert [report["step"] for report in reports] == CASES[name]["steps"]


def test_a_report_has_the_evaluation_and_the_last_log(cases):
    plain, _, reports = unpack(cases["by epochs"])
    assert [report["epoch"] for report in reports] == [1, 2, 3, 4]
    assert set(reports[0]) == {"step", "epoch", "eval_loss", "loss", "grad_norm", "learning_rate"}
    assert reports[-1]["train_loss"] == plain["ending"][1]
    assert {"eval_a_loss", "eval_b_loss"} < set(unpack(cases["two sets to evaluate"])[2][0])


def test_a_large_frozen_base_is_not_saved(cases):
    saved = unpack(cases["peft"])[1]["saved"]
    assert any("lora_A" in name for name in saved)
    assert all("lora_" in name or "classifier" in name for name in saved)


def test_adapters_are_not_put_on_another_base():
    def train(config):
        model = lora(2**21)
        trainer_of(model, [covey.transformers.Callback()], **config, num_train_epochs=2).train()

    space = {"learning_rate": covey.loguniform(1e-6, 1)}
    policy = covey.PBT(space, metric="learning_rate", mode="max", fraction=0.5)
    items = covey.grid(learning_rate=[0.1, 1e-5])
    results = covey.map(train, items, policy=policy, max_jobs=1, errors="return")
    assert "set one seed for all jobs" in results[1].message


def test_asha_stops_poor_jobs_and_ranks_no_other_evaluation():
    def train(config):
        torch.manual_seed(0)
        trainer = trainer_of(bert(), [covey.transformers.Callback()], **config)
        trainer.evaluate()
        trainer.train()
        trainer.evaluate()
        trainer.predict(Sentences(4))
        return trainer.state.global_step

    policy = covey.ASHA(metric="eval_loss", mode="min", grace=3, reduction=2)
    results = covey.map(train, covey.grid(learning_rate=[0.03, 1e-6]), policy=policy, max_jobs=1)
    assert results[0] == 24
    assert [set(each) - {"step"} for each in results.reports[0][4:]] == [
        {"final_eval_loss"},
        {"test_loss"},
    ]
    assert results[1].step == 18
    bert().load_state_dict(results[1].state["model"])


class Witness(TrainerCallback):
    """Notes what each step begins and ends with, in a file, since a paused job ends."""

    def note(self, when, args, state, model, optimizer, **_):
        contents = {
            "weights": weights_of(model),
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
    trainer_of(bert(config["dropout"]), callbacks, **config["arguments"], **BY_STEPS).train()


@pytest.mark.parametrize("synchronous", [False, True])
def test_pbt_copies_the_state_and_puts_new_values_in_force(synchronous):
    ranges = {
        "learning_rate": covey.loguniform(1e-6, 0.1),
        "weight_decay": covey.uniform(0.01, 0.2),
        "max_grad_norm": covey.uniform(0.5, 2),
    }
    space = {"dropout": covey.uniform(0.01, 0.3), "arguments": ranges}
    arguments = {"learning_rate": [0.02, 1e-5], "weight_decay": [0.1], "max_grad_norm": [1.5]}
    items = covey.grid(dropout=[0.1], arguments=arguments)
    options = {"metric": "eval_loss", "mode": "min", "fraction": 0.5, "synchronous": synchronous}
    policy = covey.PBT(space, **options)
    results = covey.map(evolve, items, policy=policy, max_jobs=1, retries=1, seed=0)
    copies = [copy for copy in results.lineage if copy.step < 5]
    assert copies
    for copy in copies:
        rate, decay, norm = (copy.config[f"arguments.{name}"] for name in ranges)
        begun = torch.load(f"{copy.member} begins {5 * copy.step}")
        donors = torch.load(f"{copy.donor} ends {5 * copy.donor_step}")
        assert torch.equal(begun["weights"], donors["weights"])
        assert begun["moments"] == donors["moments"]
        for step in range(4):
            used = torch.load(f"{copy.member} begins {5 * copy.step + step}")
            left = 1 - (5 * copy.donor_step + step) / 24
            assert used["rates"] == pytest.approx([rate * left] * 2)
            assert used["decays"] == [decay, 0]
            assert used["dropout"] == (copy.config["dropout"],) * 2
            assert used["arguments"] == (rate, decay, norm)
    for reports in results.reports:
        assert [report["step"] for report in reports] == [5, 10, 15, 20, 24]


def test_pbt_refuses_an_argument_that_the_trainer_reads_only_once():
    def train(config):
        torch.manual_seed(0)
        trainer_of(bert(), [covey.transformers.Callback()], **config).train()

    space = {"warmup_steps": covey.integer(1, 9)}
    policy = covey.PBT(space, metric="learning_rate", mode="max", fraction=0.5)
    items = covey.grid(learning_rate=[0.02, 1e-5], warmup_steps=[2])
    results = covey.map(train, items, policy=policy, max_jobs=1, errors="return")
    assert "PBT changed 'warmup_steps'" in results[1].message


def test_jobs_that_share_an_output_dir_each_load_their_own_best_model():
    def train(config):
        options = BEST | config | {"output_dir": "out", "num_train_epochs": 2}
        trainer = trainer_of(bert(), [covey.transformers.Callback()], **options)
        trainer.train()
        return trainer.state.best_model_checkpoint, weights_of(trainer.model)

    results = covey.map(train, covey.grid(learning_rate=[0.02, 0.01]), max_jobs=1)
    assert os.path.dirname(results[0][0]) == "out"
    for path, weights in results:
        assert torch.equal(weights_of(BertForSequenceClassification.from_pretrained(path)), weights)


def test_outside_a_job_it_does_nothing():
    trainer = trainer_of(bert(), [covey.transformers.Callback()], output_dir="out", max_steps=2)
    assert trainer.train().global_step == 2
    assert list(Path("out").iterdir()) == []
