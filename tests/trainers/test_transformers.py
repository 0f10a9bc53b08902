"""covey.transformers.Callback, with the real Trainer."""

import functools
import os
from pathlib import Path

import pytest
import torch

import covey
from trainer_jobs import run_case, run_jobs, server_that_imports

pytestmark = pytest.mark.slow
_server = server_that_imports("covey.transformers, peft, transformers.models.bert.modeling_bert")
jobs = functools.partial(run_jobs, "transformers_jobs")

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
        "with": "a stream",
        "arguments": BY_STEPS | {"max_steps": 20},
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
        "with": "two sets",
    },
    "a scaler": {"deaths": [12], "last": 14, "arguments": BY_STEPS, "has_scaler": True},
    "the best model": {
        "deaths": [15, "the end"],
        "last": 0,
        "steps": [6, 12, 18],
        "arguments": BEST | {"metric_for_best_model": "loss", "greater_is_better": True},
        "stops": True,
    },
    "peft": {"deaths": [12], "last": 14, "has_adapters": True, "arguments": BY_STEPS},
    "two fits": {"deaths": [15, 39], "last": 36, "fits": 2, "steps": [*range(6, 49, 6)]},
    "its own checkpoints": {
        "deaths": [7, 14],
        "last": 12,
        "steps": [5, 10, 15, 20, 24],
        "resumes_itself": True,
        "with": "no noise",
        "arguments": BY_STEPS | {"save_strategy": "steps", "save_steps": 4},
    },
    "logs that look like the summary": {
        "deaths": [9],
        "last": 18,
        "steps": [6, 12, 18, 24],
        "with": "scores of the training set",
        "arguments": {"include_num_input_tokens_seen": "all"},
    },
    "a weight outside the model": {"deaths": [15], "last": 12, "with": "its own weight"},
}


@pytest.mark.parametrize("name", CASES)
def test_a_killed_job_ends_as_if_it_had_run_through_without_the_callback(name):
    killed, plain, reports = run_case("transformers_jobs", CASES[name])
    assert torch.equal(killed["weights"], plain["weights"])
    assert killed["trained"] == CASES[name]["last"]
    assert killed["scale"] == plain["scale"]
    if name != "its own checkpoints":  # which lack the sums of the loss
        assert killed["ending"] == plain["ending"]
        assert [each["eval_loss"] for each in reports if "eval_loss" in each] == plain["scores"]
    if "steps" in CASES[name]:
        assert [report["step"] for report in reports] == CASES[name]["steps"]
    if name == "by epochs":
        assert [report["epoch"] for report in reports] == [1, 2, 3, 4]
        assert set(reports[0]) == {
            "step",
            "epoch",
            "eval_loss",
            "loss",
            "grad_norm",
            "learning_rate",
        }
        assert reports[-1]["train_loss"] == plain["ending"][1]
    if name == "two sets to evaluate":
        assert {"eval_a_loss", "eval_b_loss"} < set(reports[0])
    if name == "peft":  # whose large frozen base is not saved
        assert any("lora_A" in key for key in killed["saved"])
        assert all("lora_" in key or "classifier" in key for key in killed["saved"])


def test_a_best_checkpoint_that_a_killed_attempt_removed_is_forgotten():
    arguments = BEST | {"metric_for_best_model": "score", "num_train_epochs": 3}
    (best,) = jobs("train_and_load_best", [arguments | {"output_dir": "out"}], retries=1)
    assert best == "out/checkpoint-12"
    assert os.path.isdir(best)


def test_adapters_are_not_put_on_another_base():
    space = {"learning_rate": covey.loguniform(1e-6, 1)}
    policy = covey.PBT(space, metric="learning_rate", mode="max", fraction=0.5)
    items = covey.grid(learning_rate=[0.1, 1e-5])
    results = jobs("train_adapters", items, policy=policy, errors="return")
    assert "set one seed for all jobs" in results[1].message


def test_asha_stops_poor_jobs_and_ranks_no_other_evaluation():
    policy = covey.ASHA(metric="eval_loss", mode="min", grace=3, reduction=2)
    items = covey.grid(learning_rate=[0.03, 1e-6])
    results = jobs("train_between_evaluations", items, policy=policy)
    assert results[0] == 24
    assert [set(each) - {"step"} for each in results.reports[0][4:]] == [
        {"final_eval_loss"},
        {"test_loss"},
    ]
    assert results[1].step == 18
    assert "classifier.weight" in results[1].state["model"]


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
    results = jobs("evolve", items, policy=policy, retries=1)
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
    space = {"warmup_steps": covey.integer(1, 9)}
    policy = covey.PBT(space, metric="learning_rate", mode="max", fraction=0.5)
    items = covey.grid(learning_rate=[0.02, 1e-5], warmup_steps=[2])
    results = jobs("train", items, policy=policy, errors="return")
    assert "PBT changed 'warmup_steps'" in results[1].message


def test_jobs_that_share_an_output_dir_load_only_their_own_checkpoints():
    arguments = BEST | {"output_dir": "out", "num_train_epochs": 2}
    items = [{"arguments": arguments, "resumes_itself": each} for each in (False, False, True)]
    *results, refused = jobs("train_in_shared_folder", items, errors="return")
    assert [os.path.dirname(path) for path, _, _ in results] == ["out", "out/job-1"]
    assert all(torch.equal(best, loaded) for _, best, loaded in results)
    assert not torch.equal(results[0][1], results[1][1])
    assert "is another job's checkpoint" in refused.message


def test_outside_a_job_it_does_nothing():
    results = jobs("train_outside_a_job", [{"output_dir": "out", "max_steps": 2}])
    assert (results, results.reports) == ([2], [[]])
    assert list(Path("out").iterdir()) == []
