"""The graphs engine, on a simulated card whose graphs freeze what a real one's would."""

import copy
import itertools
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import covey
from covey._engines.graphs import batching, captures, chunks, program, replay, update
from covey._engines.graphs.binding import Binding
from covey._routing.contest import Contest
from own_steps import gan, gan_data, gan_optimizers, gan_step, plain_step
from parity import (
    Around,
    Untouched,
    assert_parity,
    labelled,
    make_fleet,
    perceptron,
    sgd,
    state_of,
)
from simulated_card import SimulatedCard, SimulatedGraph, SimulatedLane, deal
from step_parity import assert_step_parity, eager_steps

SHORT = ((1, 1e-3, 1e-2), (6, 2e-3, 1e-2))


@pytest.fixture(autouse=True)
def card(monkeypatch):
    deal(monkeypatch, card := SimulatedCard())
    return card


def adam(model):
    return optim.AdamW(model.parameters(), 0.01, eps=1e-4)


def normalised():
    return perceptron(6, 3, nn.BatchNorm1d(10), nn.Dropout(0.3))


def assert_like_loop(train, build=perceptron, runs_on="graphs", **options):
    """`train` takes the fleet, its models and its optimizers."""
    found = []
    for engine in ("loop", "graphs"):
        torch.manual_seed(0)
        fleet, models, optimizers = make_fleet(build, 2, engine=engine, **options)
        found.append((train(fleet, models, optimizers), list(map(state_of, models, optimizers))))
    torch.testing.assert_close(found[1], found[0], rtol=2e-4, atol=2e-5)
    assert fleet.engines == [runs_on] * 2
    return fleet


@pytest.mark.slow
def test_each_member_draws_and_trains_as_it_would_on_loop():
    def train(fleet, *_):
        history = fleet.fit(data, epochs=2, batch_size=8, validation=data)
        return history.loss, history.validation, fleet.step(*data), fleet.predict(data[0])

    data = labelled(35)
    fleet = assert_like_loop(train, normalised, optimizer=adam, seed=covey.each([3, 4]))
    assert fleet.explain().count("as a CUDA graph of its own on one of 2 streams") == 3


@pytest.mark.parametrize(
    ("kind", "options", "is_fused"),
    [
        (optim.SGD, {"weight_decay": 0.1, "maximize": True}, True),
        (optim.SGD, {"momentum": 0.9, "nesterov": True}, True),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "eps": 1e-4}, True),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.5}, False),
        (optim.NAdam, {"eps": 1e-4}, False),
        (optim.Adafactor, {}, False),
    ],
)
def test_optimizers_follow_their_own_schedules(kind, options, is_fused, count_calls):
    counted, rates = count_calls(fused=(update.FusedUpdate, "apply")), itertools.cycle([0.01, 0.03])
    assert_parity(
        perceptron,
        labelled(48),
        optimizer=lambda model: kind(model.parameters(), next(rates), **options),
        scheduler=lambda optimizer: optim.lr_scheduler.ExponentialLR(optimizer, 0.7),
        clip_norm=covey.each([0.2, 0.5]),
        members=2,
        engine="graphs",
        rule=SHORT,
    )
    assert bool(counted["fused"]) == is_fused


def test_a_schedule_may_move_more_than_the_rate():
    assert_parity(
        perceptron,
        labelled(48),
        optimizer=adam,
        scheduler=lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 9),
        members=2,
        engine="graphs",
        rule=SHORT,
    )


def test_an_option_that_keeps_changing_stops_costing_captures(card):
    def train(fleet, _, optimizers):
        for step in range(8):
            optimizers[0].param_groups[0]["momentum"] = 0.1 * (step + 1)
            fleet.step(*data)
            counts.append(len(card.events("capture")))

    data, counts = labelled(8), []
    assert_like_loop(train)
    assert counts[-1] == counts[-5] > 0


def test_it_works_on_the_users_own_tensors_and_captures_once(card):
    fleet, models, optimizers = make_fleet(engine="graphs", optimizer=adam)
    groups, data = [dict(own.param_groups[0]) for own in optimizers], labelled(40)
    fleet.fit(data, batch_size=8)
    state, captured = optimizers[0].state[models[0][0].weight], len(card.events("capture"))
    weight, mean = models[0][0].weight.data, state["exp_avg"]
    before = weight.clone(), mean.clone()
    optimizers[1].param_groups[0]["lr"] = groups[1]["lr"] = 0.5
    seen = []
    replayed = SimulatedLane.select
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimulatedLane, "select", lambda s: seen.append(mean.clone()) or replayed(s))
        fleet.fit(data, batch_size=8)
    assert not torch.equal(seen[-1], before[1]), "it changes during the call, so it is no copy"
    assert state["exp_avg"] is mean
    assert not torch.equal(weight, before[0])
    assert len(card.events("capture")) == captured
    assert [own.param_groups[0] for own in optimizers] == groups
    assert state["step"] == 10


def test_a_steady_call_finds_no_route_and_binds_no_tensor(count_calls):
    fleet, data = make_fleet(engine="graphs", optimizer=adam)[0], labelled(16)
    for _ in range(2):
        fleet.fit(data, batch_size=8)
    counted = count_calls(routes=(Contest, "decide"), bound=(Binding, "__init__"))
    fleet.fit(data, batch_size=8, epochs=2)
    assert not counted


def test_no_step_waits_and_the_data_goes_to_the_card_once(card):
    fleet, data = make_fleet(members=2, engine="graphs")[0], labelled(200)
    fleet.step(*labelled(2))
    card.log.clear()
    fleet.fit(data, batch_size=2)
    events = [event for _, event, _ in card.log if event in ("replay", "wait")]
    assert events[:200] == ["replay"] * 200
    assert card.events("upload").count((200, 6)) == 1


def _load_state(models, optimizers):
    optimizers[0].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))
    models[0].load_state_dict(copy.deepcopy(models[1].state_dict()), assign=False)


def _move(models, _):
    models[1].double().float()


def _rewind(_, optimizers):
    for state in optimizers[0].state.values():
        state["step"].fill_(1)


def _clear(_, optimizers):
    optimizers[1].state.clear()


def _replace_buffer(models, _):
    models[0][2].running_var = torch.full((10,), 3.0)


@pytest.mark.parametrize("change", [_load_state, _move, _rewind, _clear, _replace_buffer])
def test_tensors_that_are_replaced_between_calls_are_followed(change):
    def train(fleet, *objects):
        for _ in range(2):  # the first makes the optimizers' state
            fleet.fit(data, batch_size=8)
        change(*objects)
        return fleet.fit(data, batch_size=8).loss

    data = labelled(16)
    assert_like_loop(train, normalised, optimizer=adam)


@pytest.mark.parametrize("shape", [(), (3,)], ids=["on the host", "on the card"])
def test_a_tensor_that_is_new_in_each_call_is_never_stale(card, shape):
    class Tempered(nn.Linear):
        def forward(self, x):
            return super().forward(x) / self.heat

    def train(fleet, models, _):
        kept = []
        for step in range(6):
            models[0].heat = models[1].heat = torch.full(shape, step + 1.0)
            kept.append((models[0].heat, fleet.step(*data)))
            counts.append(len(card.events("capture")))
        return kept

    data, counts = labelled(8), []
    assert_like_loop(train, lambda: Tempered(6, 3))
    assert counts[-1] == counts[-3]


def test_pbt_copies_and_perturbs_members_as_on_loop():
    def train(fleet, *_):
        space = {"lr": covey.loguniform(1e-3, 0.1), "weight_decay": covey.uniform(0, 0.5)}
        policy = covey.PBT(space, metric="loss", mode="min")
        return fleet.fit(data, epochs=3, batch_size=8, policy=policy).loss

    data = labelled(16)
    assert_like_loop(train, optimizer=adam)


def masking(x):
    x = x.masked_fill(x > 1, x.mean())
    x[:, x[0, :, 0] > 0] = 0.5
    return x


class Recurrent(nn.Module):
    def __init__(self, kind=nn.GRU, **options):
        super().__init__()
        self.layers = kind(2, 4, 2, batch_first=True, bidirectional=True, **options)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.layers(x.view(-1, 3, 2))[0][:, -1])


@pytest.mark.parametrize(
    "build",
    [
        lambda: Recurrent(nn.RNN),
        lambda: Recurrent(dropout=0.5),
        lambda: Around(lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)),
        lambda: Around(lambda x: x + torch.poisson(x.detach().abs()).sinc()),
        lambda: Around(masking),
    ],
    ids=["rnn", "gru with dropout", "fused attention", "ops that others lack", "masks"],
)
@pytest.mark.slow
def test_pytorchs_own_kernels(build):
    data = labelled(24)
    assert_like_loop(lambda fleet, *_: fleet.fit(data, batch_size=8).loss, build)


@pytest.mark.slow
def test_a_step_of_the_users_own_with_several_optimizers():
    def step(model, optimizers, batch):
        model.count += 1
        return gan_step(model, optimizers, batch) | {"warmth": min(1.0, model.count / 4)}

    def build():
        model = gan()
        model.count = 0
        return model

    found, data = [], gan_data(24)
    for engine in ("loop", "graphs"):
        torch.manual_seed(0)
        models = [build(), build()]
        optimizers = list(map(gan_optimizers, models))
        fleet = covey.Fleet(models, optimizers, step=step, engine=engine, seed=0)
        history = fleet.fit(data, epochs=2, batch_size=8)
        gradients = [p.grad for p in models[1].parameters()]
        found.append((history.training, models[1].state_dict(), gradients, models[1].count))
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-4)
    assert fleet.engines == ["graphs"] * 2


def scaling():
    model = perceptron()
    model.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=2)
    return model


def scaled_step(model, optimizer, batch):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(batch[0]), batch[1])
    model.scaler.scale(loss).backward()
    model.scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    model.scaler.step(optimizer)
    model.scaler.update()
    optimizer.zero_grad()
    return {"loss": loss, "scale": model.scaler.get_scale()}


@pytest.mark.parametrize("optimize", [adam, lambda model: optim.RMSprop(model.parameters())])
@pytest.mark.slow
def test_a_grad_scaler_skips_the_steps_that_overflow(optimize):
    found, data = [], labelled(80)
    for engine in ("loop", "graphs"):
        torch.manual_seed(0)
        model = scaling()
        fleet = covey.Fleet([model], [own := optimize(model)], step=scaled_step, engine=engine)
        scales = [fleet.step(*(c[i : i + 8] for c in data))["scale"] for i in (0, 8)]
        has_state = bool(own.state)
        history = fleet.fit(data, batch_size=8, shuffle=False)
        found.append((scales, has_state, history.training, state_of(model, own)))
    torch.testing.assert_close(found[1], found[0], rtol=5e-3, atol=1e-3)
    assert 0 < found[1][3]["step"][0] < 10
    assert fleet.engines == ["graphs"]
    assert eager_steps(fleet) == [1]


def test_casts_clipping_and_counters_take_few_kernels(monkeypatch):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
        optimizer.step()
        return loss

    def noting(tape):
        names.extend(op.name for op in batching.batched_ops(tape))
        return batching.batched_ops(tape)

    names, build = [], lambda: perceptron(6, 3, nn.BatchNorm1d(10), nn.BatchNorm1d(10))
    monkeypatch.setattr(replay, "batched_ops", noting)
    assert_step_parity(step, build, sgd, engine="graphs", rule=SHORT)
    assert names.count("joined") == 4 * names.count("cast") > 0
    assert not {"add_", "mul_", "copy_"} & set(names)


def guarded_step(model, optimizer, batch):
    x, y = batch
    loss = plain_step(model, optimizer, (x, y if (y < 3).all() else y % 3))
    if x[0, 0] > 1:  # after the update, which must then be taken back
        model[0].bias.data.mul_(0.5)
    return loss


@pytest.mark.slow
def test_a_step_whose_branch_goes_another_way_changes_nothing():
    x, y = labelled(160)
    x[::8, 0], x[40, 0], y[90] = 0, 2, 5
    build = lambda: perceptron(6, 3, nn.BatchNorm1d(10))  # noqa: E731
    assert_step_parity(guarded_step, build, sgd, (x, y), engine="graphs")


def branching(model, batch):
    return model(batch[0] if batch[0][0, 0] < 1 else -batch[0]), batch[1]


def test_a_branch_before_the_update_skips_it():
    x, y = labelled(160)
    x[::8, 0], x[72, 0] = 0, 2
    assert_parity(perceptron, (x, y), optimizer=adam, engine="graphs", forward=branching, members=2)


def test_python_that_cannot_be_frozen_is_refused():
    seen = []
    fleet, _, _ = make_fleet(
        engine="graphs", forward=lambda m, b: seen.append(1) or (m(b[0]), b[1])
    )
    with pytest.raises(ValueError, match='engine="graphs" cannot run members 0-2: it changes'):
        fleet.fit(labelled())


def test_it_needs_a_gpu(monkeypatch):
    monkeypatch.undo()
    with pytest.raises(ValueError, match="members 0-2: it is not on a GPU"):
        make_fleet(engine="graphs")[0].fit(labelled())


def test_the_self_check_catches_a_frozen_batch(monkeypatch):
    monkeypatch.setattr(
        program.Program,
        "_current",
        lambda _, steps: vars(_).setdefault(id(steps), steps[0].clone()),
    )
    fleet, *objects = make_fleet(normalised, engine="graphs")
    with Untouched(*objects), pytest.raises(ValueError, match="self-check disagreed"):
        fleet.fit(labelled(), batch_size=8)


@pytest.mark.parametrize("captures_that_work", [0, 3], ids=["in the self-check", "later"])
def test_a_capture_that_fails_falls_back_and_costs_no_step(card, monkeypatch, captures_that_work):
    def failing(lane, step, capture=SimulatedLane.capture):
        found = capture(lane, step)
        if len(card.events("capture")) > captures_that_work:
            raise RuntimeError("operation not permitted when stream is capturing\nmore")
        return found

    monkeypatch.setattr(SimulatedLane, "capture", failing)
    expected, twins, _ = make_fleet(normalised, 2, engine="loop")
    fleet, models, _ = make_fleet(normalised, 2, engine="graphs")
    data = labelled(24)
    with pytest.warns(UserWarning, match="loop engine for .*cannot be captured"):
        losses = fleet.fit(data, batch_size=8).loss
    torch.testing.assert_close(losses, expected.fit(data, batch_size=8).loss)
    torch.testing.assert_close(models[1].state_dict(), twins[1].state_dict())
    assert fleet.engines == ["graphs" if captures_that_work else "loop", "loop"]
    assert "CUDA graph (operation not permitted when stream is capturing)" in fleet.explain()


def test_members_share_fewer_lanes_when_memory_runs_out(card, monkeypatch):
    def cramped(lane, step, capture=SimulatedLane.capture):
        if len({lane, *card.events("capture")[-2:]}) > 2 and len(card.events("capture")) > 3:
            card.log.append((card, "capture", None))
            card.log[:] = [entry for entry in card.log if entry[1] != "capture"]
            raise torch.OutOfMemoryError("CUDA out of memory")
        return capture(lane, step)

    monkeypatch.setattr(SimulatedLane, "capture", cramped)
    fleet = assert_parity(perceptron, labelled(48), members=4, engine="graphs", rule=SHORT)
    assert "one of 2 streams" in fleet.explain()


def test_lanes_fit_the_free_memory_and_large_graphs_end_with_their_call(monkeypatch):
    deal(monkeypatch, card := SimulatedCard(room=5 * captures._WORKSPACE_BYTES))
    fleet, data = make_fleet(members=5, engine="graphs")[0], labelled(8)
    fleet.fit(data)
    assert "one of 2 streams" in fleet.explain()
    card.log.clear()
    fleet.fit(data)
    assert len(card.events("capture")) == 5


@pytest.mark.parametrize("during", ["warm-up", "steps"])
def test_ctrl_c_leaves_whole_steps(card, monkeypatch, during):
    fleet, models, optimizers = make_fleet(normalised, 2, adam, engine="graphs")
    expected, *twins = make_fleet(normalised, 2, adam, engine="loop")
    owner, name = (captures.Captures, "capture") if during == "warm-up" else (chunks.Chunk, "queue")
    real, (x, y) = getattr(owner, name), labelled(200)
    monkeypatch.setattr(owner, name, lambda *a: signal.raise_signal(signal.SIGINT) or real(*a))
    with pytest.raises(KeyboardInterrupt):
        fleet.fit((x, y), batch_size=2, shuffle=False)
    steps = fleet._members[0].steps
    assert steps == (0 if during == "warm-up" else 32)
    if steps:
        expected.fit((x[: 2 * steps], y[: 2 * steps]), batch_size=2, shuffle=False)
    found = list(map(state_of, models, optimizers))
    torch.testing.assert_close(found, list(map(state_of, *twins)), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    ("forward", "turns_at", "fault", "expected"),
    [
        (None, 0, KeyboardInterrupt, [12, 12]),
        (None, 0, ValueError, [7, 6]),
        (branching, 11, ValueError, [7, 6]),
        (branching, 6, ValueError, [6, 6]),
    ],
)
def test_steps_before_a_failed_replay_are_counted(monkeypatch, forward, turns_at, fault, expected):
    def fleet_on(engine):
        models = make_fleet(members=2)[1]
        optimizers = list(map(adam, models))
        schedulers = [optim.lr_scheduler.ExponentialLR(own, 0.9) for own in optimizers]
        options = {"schedulers": schedulers, "schedule": "step", "forward": forward}
        fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss(), engine=engine, **options)
        fleet.step(x[:2], y[:2])
        return fleet, models, optimizers

    def failing(graph, real=SimulatedGraph.replay):
        if next(replays) == 13:
            if fault is ValueError:
                raise RuntimeError("launch failed")
            signal.raise_signal(signal.SIGINT)
        real(graph)

    (x, y), replays = labelled(24), itertools.count()
    x[::2, 0] = 0
    x[2 * turns_at, 0] = 2
    (fleet, *found), (plain, *twins) = fleet_on("graphs"), fleet_on("loop")
    monkeypatch.setattr(SimulatedGraph, "replay", failing)
    with pytest.raises(fault, match="launch failed" if fault is ValueError else None):
        fleet.fit((x, y), batch_size=2, shuffle=False)
    assert [member.steps - 1 for member in fleet._members] == expected
    for n, steps in enumerate(expected):
        plain[n : n + 1].fit((x[: 2 * steps], y[: 2 * steps]), batch_size=2, shuffle=False)
        assert found[1][n].param_groups[0]["lr"] == twins[1][n].param_groups[0]["lr"]
    found, twins = list(map(state_of, *found)), list(map(state_of, *twins))
    torch.testing.assert_close(found, twins, rtol=2e-4, atol=2e-5)


def test_a_failed_check_keeps_indices_in_range(monkeypatch):
    calls = []
    real = replay._with_safe_indices
    monkeypatch.setattr(replay, "_with_safe_indices", lambda *a: calls.append(1) or real(*a))
    x, y = labelled(48)
    y[30] = 5
    forward = lambda m, b: (m(b[0]), b[1] * 1 if (b[1] < 3).all() else b[1] % 3)  # noqa: E731
    assert_parity(perceptron, (x, y), engine="graphs", forward=forward, members=2, rule=SHORT)
    assert calls
