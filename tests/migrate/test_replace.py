import contextlib
import copy
import io
import itertools
import time
import types

import pytest
import torch
from torch import nn

import posenc
from posenc.compat import TableMismatchError
from posenc.migrate import Replacement
from tests.migrate import pasted
from tests.migrate.pasted import DIM, LIMIT, PATH, SOUND, Model, Stored, table
from tests.migrate.test_audit import tokens
from tests.oracle import close

DRIFT = 1e-4  # of float32 angles below LIMIT, through one layer


def replaced(model, *example, **options):
    """The model as it was, and the audit of replacing it."""
    original = copy.deepcopy(model)
    audit = posenc.replace(model, example or (tokens(),), **options)
    assert (audit.replaced, type(model.module)) == ((PATH,), Replacement), audit
    return original, audit


def assert_same_model(model, original, example, modes=(False, True)):
    for training in modes:
        results = []
        for one in (model, original):
            torch.manual_seed(1)
            results.append(one.train(training)(example))
        close(*results, DRIFT)


@pytest.mark.parametrize("name", SOUND)
def test_each_kind_is_replaced(name):
    model = SOUND[name]()
    original, audit = replaced(model, save_table=True)
    modes = [False] if name in ("drops in another order", "swaps axes") else [False, True]  # other values are dropped
    assert audit.findings[0].problems == ()
    assert_same_model(model, original, tokens(2, 60), modes)
    model.load_state_dict(original.state_dict())
    original.load_state_dict(model.state_dict())
    assert_same_model(model, original, tokens(1, 1), modes)
    assert model(tokens(1, LIMIT + 9)).isfinite().all()


LEARNED = {
    "parameter": lambda: Model(Stored(torch.randn(LIMIT, DIM), storage="trained", scale=4.0, dropout=0.1)),
    "parameter of zeros": lambda: Model(Stored(torch.zeros(LIMIT, DIM), storage="trained")),
    "lookup": lambda: Model(pasted.Lookup(freeze=False)),
    "bare lookup": lambda: Model(nn.Embedding(LIMIT, DIM), lambda module, ids, x: x + module(torch.arange(x.size(1)))),
}


@pytest.mark.parametrize("make", [*SOUND.values(), *LEARNED.values()], ids=[*SOUND, *LEARNED])
def test_the_line_of_python_has_the_modules_call_and_loads_its_checkpoint(make):
    model, ids = make().eval(), tokens()
    python = posenc.audit(model, (ids,)).findings[0].python
    for weight in model.module.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight)
    rewritten = copy.deepcopy(model)
    rewritten.deep["inner"][0] = eval(python)
    rewritten.eval().load_state_dict(model.state_dict(), strict=True)
    close(rewritten(ids), model(ids), DRIFT)
    rewritten.load_state_dict(rewritten.state_dict(), strict=True)
    x = model.tokens(ids).bfloat16()
    close(model.use(rewritten.module.bfloat16(), ids, x).float(), model.use(model.module, ids, x.float()), 0.2)


COMBINATIONS = itertools.product(("1Ld", "L1d", "Ld"), ("buffer", "unsaved", "frozen", "attribute"))


@pytest.mark.parametrize(("index", "combination"), list(enumerate(COMBINATIONS)))
def test_tables_of_any_shape_name_and_storage(index, combination):
    (shape, storage), batch_first = combination, index % 3 != 1
    options = {"scale": (1.0, DIM**0.5, 2.5)[index % 3], "dropout": 0.1 * (index % 2), "batch_first": batch_first}
    model = Model(Stored(table(), shape, "positions_", storage, **options), batch_first=batch_first)
    original, _ = replaced(model, batch_dim=int(not batch_first))
    assert_same_model(model, original, tokens(40, 40))
    model.load_state_dict(original.state_dict())
    assert [key for key in model.state_dict() if key.startswith(PATH)] == []
    close(model.module.positions_, original.module.positions_, DRIFT)
    assert model.module.d_model == DIM


def test_the_signature_stays():
    model, x = SOUND["offset"](), torch.randn(2, 4, DIM)
    original, _ = replaced(model)
    for args, kwargs in (((x,), {}), ((x, 5), {}), ((), {"start": 5, "x": x, "mask": 3})):
        close(model.module(*args, **kwargs), original.module(*args, **kwargs), DRIFT)
    with pytest.raises(TypeError, match="takes x, start, mask"):
        model.module(x, offset=5)
    with pytest.raises(TypeError, match="missing its argument x"):
        model.module()
    with pytest.raises(ValueError, match="x has 4 axes, .* only for 3"):
        model.module(x[None])


def test_arguments_that_the_example_never_used():
    x, ids = torch.randn(2, 1, DIM), torch.tensor([[7, 7, 1, 2], [1, 2, 3, 7]])
    for name, args in (("step", (x, 9)), ("skips padding", (ids,))):
        model = SOUND[name]()
        original, _ = replaced(model, tokens() % 5)
        close(model.module(*args), original.module(*args), DRIFT)


def test_a_module_for_one_length():
    model = Model(pasted.OneLength(table(9)))
    original, audit = replaced(model)
    assert audit.findings[0].max_length == 9
    assert_same_model(model, original, tokens())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_dtypes(dtype):
    x = torch.randn(2, 5, DIM)
    for make in (lambda: Model(Stored(scale=4.0)), SOUND["table alone"]):
        cast, later = make().to(dtype), make()
        original, _ = replaced(cast)
        unchanged, _ = replaced(later)
        assert later.module(x.to(dtype)).dtype == unchanged.module(x.to(dtype)).dtype  # as under autocast
        for model in (cast, later.to(dtype)):
            torch.testing.assert_close(model.module(x.to(dtype)), original.module(x.to(dtype)), atol=0.02, rtol=0.02)


def test_checkpoints_are_checked():
    model, key = Model(Stored(shape="L1d")), f"{PATH}.pe"
    state = replaced(model)[0].state_dict()
    for good in (table(5000)[:, None], table().half()[:, None]):
        model.load_state_dict(state | {key: good})
    for bad in (table(base=500)[:, None], torch.randn(LIMIT, 1, DIM), table(dim=8)):
        with pytest.raises(TableMismatchError, match=f"'{key}'.*call posenc.replace afterwards"):
            model.load_state_dict(state | {key: bad}, strict=False)
    model = SOUND["positions"]()
    state = replaced(model)[0].state_dict()
    with pytest.raises(TableMismatchError, match="inv_freq"):
        model.load_state_dict(state | {f"{PATH}.inv_freq": torch.ones(DIM // 2)})
    model = SOUND["skips padding"]()
    model.load_state_dict(replaced(model)[0].state_dict() | {f"{PATH}.dtype_holder": torch.tensor([torch.nan])})


def test_tables_that_are_made_late_or_have_a_row_of_zeros_load_at_any_length():
    def late(self, x):
        self.pe = table(x.size(1)) if self.pe is None or len(self.pe) < x.size(1) else self.pe
        return x + self.pe[: x.size(1)]

    model = Model(pasted.variant(late))
    model.module.pe = None
    original, _ = replaced(model)
    original(tokens(1, 20))
    model.load_state_dict(original.state_dict())
    model = SOUND["first row zeros"]()
    state = replaced(model)[0].state_dict()
    model.load_state_dict(state | {f"{PATH}.pe": state[f"{PATH}.pe"][:, :50]})


def test_what_would_differ_later_is_refused_later():
    model = Model(pasted.variant(lambda self, x: x + self.pe[:, self.offset : self.offset + x.size(1)]))
    model.module.offset, model.module.label = 0, 1
    replaced(model)
    model.module.label = 2
    with pytest.raises(AttributeError, match="the replaced module read offset"):
        model.module.offset = 5
    model = Model(pasted.variant(lambda self, ids: self.pe[0, ids.clamp(min=0)]), pasted.add_for_tokens)
    replaced(model)
    with pytest.raises(ValueError, match="negative"):
        model.module(torch.tensor([[-1]]))


SHIFT = 0
SETTINGS = types.SimpleNamespace(shift=0)


def shifted(self, x, by):
    return x + self.pe[:, by : by + x.size(1)]


class Inherits(pasted.Buffered):
    def forward(self, x):
        return self.rows(x)

    def rows(self, x):
        return shifted(self, x, 0 if self.step is None else self.step)


class Child(Inherits):
    def rows(self, x):
        return super().rows(x)


@pytest.mark.parametrize(
    ("make", "before", "after"),
    [
        (Child, None, 5),
        (lambda: pasted.variant(lambda self, x: shifted(self, x, 5 * (self.step == "decode"))), "prefill", "decode"),
        (lambda: pasted.variant(lambda self, x: shifted(self, x, 5 * (self.step > 9))), 0, 10),
        (lambda: pasted.variant(lambda self, x: shifted(self, x, 5 * (self.step and not x.ndim))), False, True),
        (lambda: pasted.variant(lambda self, x: shifted(self, x, getattr(self, "step", 0))), ..., 5),
        (lambda: pasted.variant(lambda self, x: shifted(self, x, self.step)), torch.tensor(0), torch.tensor(5)),
    ],
)
def test_no_attribute_that_the_module_read_can_be_set(make, before, after):
    model = Model(make())
    if before is not ...:
        model.module.step = before
    replaced(model)
    with pytest.raises(AttributeError, match="the replaced module read step"):
        model.module.step = after


class Gated(Stored):
    def __init__(self):
        super().__init__()
        self.on, self.norm = False, nn.Identity()
        self.register_buffer("first", None)

    def __call__(self, x):
        return super().__call__(x.flip(1) if self.on else x)

    def forward(self, x):
        if x.ndim != 3:
            raise ValueError(f"{self.__class__.__name__} takes a batch")
        with contextlib.suppress(AttributeError):
            x = x + self.later
        return self.norm(super().forward(x if self.first is None else x + self.first))


@pytest.mark.parametrize(
    ("name", "value"),
    [("on", True), ("norm", nn.Tanh()), ("drop", nn.Identity()), ("first", torch.tensor(3)), ("later", 3)],
)
def test_nor_can_a_child_an_empty_buffer_or_a_missing_attribute(name, value):
    model = Model(Gated())
    replaced(model)
    with pytest.raises(AttributeError, match=f"the replaced module read {name}"):
        setattr(model.module, name, value)


def test_an_edited_table_or_global_is_noticed(monkeypatch):
    model = Model(pasted.variant(lambda self, x: shifted(self, x, SHIFT)))
    replaced(model)
    model.module.pe.data.zero_()
    with pytest.raises(RuntimeError, match="the replaced module read pe"):
        model(tokens())
    monkeypatch.setitem(globals(), "SHIFT", 5)
    with pytest.raises(RuntimeError, match=r"test_replace\.SHIFT"):
        model(tokens())


@pytest.mark.parametrize("name", ["SETTINGS", "config", "options", "shift"])
def test_a_module_that_reads_shared_state_stays(name):
    forward = {
        "SETTINGS": lambda self, x: shifted(self, x, SETTINGS.shift),
        "config": lambda self, x: shifted(self, x, self.config.shift),
        "options": lambda self, x: shifted(self, x, self.options.get("by", 0)),
        "shift": lambda self, x: shifted(self, x, self.shift),
    }[name]
    model = Model(pasted.variant(forward))
    model.module.config, model.module.options = types.SimpleNamespace(shift=0), {}
    type(model.module).shift = 0 if name == "shift" else None
    audit = posenc.replace(model, (tokens(),))
    assert audit.replaced == ()
    assert f"It stays, since it reads {name}, which could change" in audit.findings[0].notes[0]


def test_a_dropout_of_zero_can_be_raised():
    model = Model(Stored(dropout=0.0))
    original, _ = replaced(model)
    assert original.module.drop.p == 0
    for dropout in (model.module.dropout, original.module.drop):
        dropout.p = 0.3
    assert_same_model(model, original, tokens())


@pytest.mark.parametrize("last", [1023, 9999])
def test_a_slow_module_that_clamps_is_not_replaced(last, monkeypatch):
    seconds = itertools.count()
    for clock in ("perf_counter", "monotonic", "time"):
        monkeypatch.setattr(time, clock, lambda: 100.0 * next(seconds))
    clamped = {
        1023: lambda self, x: x + pasted.waves(torch.arange(x.size(1)).clamp(max=1023)),
        9999: lambda self, x: x + pasted.waves(torch.arange(x.size(1)).clamp(max=9999)),
    }
    assert posenc.replace(Model(pasted.variant(clamped[last])), (tokens(),)).replaced == ()


def test_a_shared_module_its_hooks_and_its_mode_carry_over():
    model = Model(Stored(dropout=0.5), lambda module, ids, x: module(module(x))).eval()
    model.alias = model.module
    handle = model.module.register_forward_hook(lambda module, args, result: result * 2)
    replaced(model)
    assert (model.alias, model.module.training, model.module.dropout.training) == (model.module, False, False)
    x = torch.zeros(1, 4, DIM)
    close(model.module(x)[0], table(4) * 2, DRIFT)
    handle.remove()
    close(model.module(x)[0], table(4), DRIFT)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda module, ids, x: module(x) + isinstance(module, Stored) * x, "output differs"),
        (lambda module, ids, x: module(module.drop(x)), "no attribute 'drop'"),
    ],
)
def test_a_model_that_would_change_is_put_back(use, message):
    model = Model(Stored(), use)
    modules = list(model.modules())
    with pytest.raises(RuntimeError, match=f"as it was, because with {PATH} replaced: .*{message}"):
        posenc.replace(model, (tokens(),))
    assert list(model.modules()) == modules


def test_the_module_alone_and_a_second_call():
    with pytest.raises(ValueError, match="is itself the position module"):
        posenc.replace(Stored(), (torch.zeros(2, 5, DIM),))
    model = Model(Stored())
    replaced(model)
    again = posenc.replace(model, (tokens(),))
    assert ([found.kind for found in again.findings], again.replaced, again.problems) == (["posenc"], (), ())


@pytest.mark.parametrize("name", ["base", "periodic", "table alone", "skips padding", "relative", "frozen lookup"])
@pytest.mark.slow
def test_a_replaced_model_pickles_copies_compiles_and_exports(name):
    model, ids = SOUND[name]().eval(), tokens(2, LIMIT + 9)
    original, _ = replaced(model)
    torch.save(model, file := io.BytesIO())
    torch.compiler.reset()
    length = torch.export.Dim("length", max=10_000)
    twins = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for twin in twins:
        twin.load_state_dict(original.state_dict())
    twins.append(torch.compile(model, fullgraph=True, backend="eager"))
    twins.append(torch.export.export(model, (tokens(2, 5),), dynamic_shapes=({1: length},)).module())
    for twin in twins:
        close(twin(ids), model(ids), 1e-5)
