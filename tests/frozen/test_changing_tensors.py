"""Freezing leaves Tensors as it found them, and a frozen model follows them or says why not."""

import numpy as np
import pytest
from tinygrad import Context, Tensor, UOp, Variable, dtypes, function, nn
from tinygrad.nn.state import get_state_dict, load_state_dict, safe_load

import uopd
from uopd import UopdError

pytestmark = pytest.mark.usefixtures("on_cpu")
X = np.float32([[1, 2]])
W = np.float32([[1, 2], [3, 4]])


def layer_of(values):
    layer = nn.Linear(2, 2, bias=False)
    layer.weight = Tensor(values)
    return layer


# ---- Freezing takes no step ----

TOTALS = {
    "realized": lambda: Tensor([[5.0, 5.0]]).realize(),
    "on the host": lambda: Tensor([[5.0, 5.0]]),
    "filled": lambda: Tensor.full((1, 2), 5.0),
    "computed": lambda: Tensor([[1.0, 1.0]]) * 5,
    "a constant": lambda: Tensor.eye(1, 2) * 0 + 5,
    "assigned": lambda: Tensor.zeros(1, 2).realize().assign(5),
}


@pytest.mark.parametrize("kind", TOTALS)
def test_freezing_leaves_state_as_it_found_it(cpu, tmp_path, kind):
    total = TOTALS[kind]()
    step = uopd.freeze(lambda x: total.assign(total + x), x=X)
    step.save(tmp_path / "m.json")
    assert total.tolist() == [[5, 5]]
    assert (
        step(x=X).tolist() == uopd.load(tmp_path / "m.json", cpu.socket)(x=X).tolist() == [[6, 7]]
    )


def test_state_that_the_first_call_makes_starts_as_it_was_made():
    kept = {}

    def add(x):
        if not kept:
            kept.update(total=Tensor.ones(1, 2), table=Tensor.zeros(1, 2).realize())
            kept["table"].assign(10).realize()
        return kept["total"].assign(kept["total"] + x) + kept["table"]

    assert uopd.freeze(add, x=X)(x=X).tolist() == [[12, 13]]


@pytest.mark.parametrize("precompile", [False, True])
def test_a_cache_that_a_function_stores_to_is_left_alone(precompile):
    cache = Tensor.ones(4)

    @function(precompile=precompile, allow_implicit=True)
    def store(x: Tensor, at: UOp) -> Tensor:
        return Tensor(cache.uop.after(cache[at : at + 1].uop.store(x.uop))).sum()

    step = uopd.freeze(lambda x, at: store(x, at), x=[9.0], at=Variable("at", 0, 3).bind(2))
    assert cache.tolist() == [1, 1, 1, 1]
    assert [step(x=[5.0], at=at) for at in (0, 1)] == [8, 12]


def test_frozen_training_starts_from_the_first_step_with_the_first_random_numbers():
    def make_trainer():
        Tensor.manual_seed(0)
        layers = [nn.Linear(2, 2, bias=False) for _ in range(2)]
        optimizer = nn.optim.SGD(nn.state.get_parameters(layers), 0.1, momentum=0.9)

        @Context(TRAINING=1)
        def train(x):
            optimizer.zero_grad()
            loss = (x.sequential(layers) + Tensor.rand(2)).square().sum().backward()
            return loss.realize(*optimizer.schedule_step())

        return train

    plain = make_trainer()
    expected = [plain(Tensor(X)).item() for _ in range(3)]
    step = uopd.freeze(make_trainer(), x=7 * X)
    np.testing.assert_allclose([step(x=X) for _ in range(3)], expected, rtol=1e-5)


def test_a_freeze_that_fails_leaves_state_as_it_found_it():
    total = Tensor([[5.0, 5.0]]).realize()
    with pytest.raises(UopdError, match="on the host"):
        uopd.freeze(lambda x: total.assign(total + x).realize() * x.sum().item(), x=X)
    assert total.tolist() == [[5, 5]]


# ---- Changes after freezing ----


@pytest.mark.parametrize("realize", [False, True])
def test_weights_that_are_loaded_after_freezing_are_used_and_saved(cpu, tmp_path, realize):
    layer = layer_of(W)
    step, other = (uopd.freeze(lambda x: layer(x), x=X) for _ in range(2))
    for scale in 10, 20:
        load_state_dict(layer, {"weight": Tensor(W * scale)}, verbose=False, realize=realize)
        assert step(x=X).tolist() == other(x=X).tolist() == (X @ W.T * scale).tolist()
    load_state_dict(layer, {"weight": Tensor(W * 30)}, verbose=False, realize=realize)
    uopd.bundle(main=step).name(get_state_dict(layer)).save(tmp_path / "m.json")
    saved = uopd.load(tmp_path / "m.json", cpu.socket)
    assert {name: each.tolist() for name, each in saved.state.items()} == {
        "weight": (W * 30).tolist()
    }
    assert saved(x=X).tolist() == (X @ W.T * 30).tolist()


def test_a_replaced_tensor_goes_on_seeing_the_steps_and_leaves_others_their_values():
    total = Tensor(X).realize()
    twin = Tensor(total.uop)
    step = uopd.freeze(lambda x: total.assign(total + x), x=X)
    doubled, loaded = total * 2, Tensor(10 * X).realize()
    total.replace(loaded)
    assert step(x=X).tolist() == total.tolist() == (11 * X).tolist()
    assert [each.tolist() for each in (twin, doubled, loaded)] == [
        (n * X).tolist() for n in (1, 2, 10)
    ]


def test_two_weights_may_change_places():
    first, second = Tensor(X).realize(), Tensor(3 * X).realize()
    step = uopd.freeze(lambda x: first * 10 + second + x, x=X)
    held = Tensor(first.uop)
    first.replace(second), second.replace(held)
    assert step(x=0 * X).tolist() == (31 * X).tolist()


def test_replacing_a_tensor_that_the_step_does_not_read_changes_nothing():
    weight, elsewhere = Tensor(W).realize(), Tensor(0.5)
    average = Tensor(weight.uop)
    step = uopd.freeze(lambda x: x @ weight * 0.5, x=X)
    average.replace(Tensor(9 * W)), elsewhere.assign(elsewhere + 1)
    assert step(x=X).tolist() == (X @ W / 2).tolist()


@pytest.mark.parametrize("change", ["assign", "replace"])
@pytest.mark.parametrize(
    "make", [lambda: Tensor.eye(2), lambda: Tensor(np.uint8(W)).float()], ids=["eye", "quantised"]
)
def test_changing_a_weight_that_is_built_into_the_programs_is_an_error(make, change):
    weight = make()
    step = uopd.freeze(lambda x: x @ weight, x=X)
    step(x=X)
    getattr(weight, change)(Tensor(9 * W))
    for _ in range(2):
        with pytest.raises(UopdError, match=r"\(float \[2, 2\]\) was changed after freezing"):
            step(x=X)


def test_gradients_that_no_optimiser_has_may_grow_after_freezing():
    fixed, trained = layer_of(W), layer_of(W)
    optimizer = nn.optim.SGD([trained.weight], 0.001)

    @Context(TRAINING=1)
    def train(x):
        optimizer.zero_grad()
        return trained(fixed(x)).sum().backward().realize(*optimizer.schedule_step())

    steps = [uopd.freeze(train, x=X) for _ in range(2)]
    assert train(Tensor(X)).item() > steps[0](x=X) > steps[1](x=X)


def test_a_change_that_cannot_be_followed_names_the_tensor(tmp_path):
    layer = layer_of(W)
    step = uopd.freeze(lambda x: layer(x), x=X).name(get_state_dict(layer))
    layer.weight.replace(layer.weight.cast(dtypes.half))
    with pytest.raises(UopdError, match=r'"weight" .* is now half'):
        step.save(tmp_path / "m.json")
    weight = Tensor(W).realize()
    cached = weight.T
    step = uopd.freeze(lambda x: x @ weight @ cached, x=X)
    weight.replace(Tensor(2 * W))
    with pytest.raises(UopdError, match="shared its memory"):
        step(x=X)


@pytest.mark.parametrize(
    "view",
    [lambda row: row.expand(2, 2), lambda row: row.pad((0, 0, 0, 1))],
    ids=["expand", "pad"],
)
def test_a_view_that_is_replaced_by_another_of_the_same_memory_is_an_error(view):
    whole = Tensor(W).realize()
    weight = view(whole[:1])
    step = uopd.freeze(lambda x: x @ weight, x=X)
    weight.replace(view(whole[1:]))
    with pytest.raises(UopdError, match="was a view that cannot be assigned to"):
        step(x=X)


def test_an_assignment_through_a_view_in_another_dtype_is_followed():
    weight = Tensor(W.view(np.int32)).realize().bitcast("float32")
    step = uopd.freeze(lambda x: x @ weight, x=X)
    weight.assign(Tensor(2 * W))
    assert step(x=X).tolist() == (X @ W * 2).tolist()


# ---- Names ----

VIEWS = {
    "transposed": lambda whole: whole.T,
    "columns": lambda whole: whole[:, 1:3],
    "flipped": lambda whole: whole.flip(0)[1:],
    "heads": lambda whole: whole.T.reshape(2, 2, 3),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_weight_that_is_a_view_has_its_name_and_shape(cpu, tmp_path, view):
    weight = VIEWS[view](Tensor(np.arange(12, dtype=np.float32).reshape(3, 4)).realize())
    values = weight.numpy()
    step = uopd.freeze(lambda x: x * weight, x=1.0).name({"weight": weight})
    step.save(tmp_path / "m.json")
    assert safe_load(tmp_path / "m.safetensors")["weight"].tolist() == values.tolist()
    loaded = uopd.load(tmp_path / "m.json", cpu.socket)
    loaded.state["weight"] = -values
    assert loaded(x=1.0).tolist() == loaded.state["weight"].tolist() == (-values).tolist()
    weight.replace(Tensor(2 * values))
    assert step(x=1.0).tolist() == (2 * values).tolist()


def test_a_name_is_never_dropped_or_without_effect_in_silence():
    quantised, eye, unused = Tensor(np.uint8(W)).float(), Tensor.eye(2), Tensor(W) * 2
    step = uopd.freeze(lambda x: x @ quantised @ eye, x=X)
    with pytest.warns(UserWarning, match='does not keep "quantised"'):
        step.name({"quantised": quantised, "eye": eye, "unused": unused})
    step.state["eye"] = step.state["eye"]
    with pytest.raises(UopdError, match='"eye" was a constant'):
        step.state["eye"] = W
    unused.replace(Tensor(W))
    assert step.state["unused"].tolist() == W.tolist()


def test_seed_restarts_the_streams_of_steps_on_either_side_of_a_manual_seed():
    first = uopd.freeze(lambda: Tensor.rand(2))
    Tensor.manual_seed(1)
    model = uopd.bundle(first=first, second=uopd.freeze(lambda: Tensor.rand(2)))
    Tensor.manual_seed(2)
    model.name({})
    draws = []
    for _ in range(2):
        model.seed(5)
        draws.append([model[entry]().tolist() for entry in model])
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]
