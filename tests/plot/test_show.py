import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

import posenc
from posenc import plot
from tests.migrate.pasted import Model, Stored
from tests.oracle import close
from tests.plot.test_plots import drawn
from tests.schemes import SCHEMES


@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_gets_labelled_panels_and_leaves_no_figure_open(name):
    panels = [axes for axes in plot.show(SCHEMES[name]()).axes if axes.get_title()]
    assert panels
    assert all(axes.get_xlabel() and (axes.images or axes.lines) for axes in panels)
    assert pyplot.get_fignums() == []


def test_a_table_on_the_callers_axes():
    values, axes = torch.rand(20, 6), Figure().subplots()
    assert plot.show(values.numpy(), ax=axes) is axes.figure
    close(drawn(axes), values)


def test_the_tutorials_sequence_first_table():
    values = torch.rand(20, 1, 6)
    close(drawn(plot.show(values).axes[0]), values[:, 0])


def test_a_finding_is_drawn_beside_what_was_meant():
    meant = posenc.Sinusoidal(32).table(100)
    wrong = posenc.Sinusoidal(32, base=1e8).table(100)
    audit = posenc.audit(Model(Stored(wrong), dim=32), (torch.arange(8)[None],))
    for thing in (audit, audit.findings[0]):
        found, right = plot.show(thing).axes[:2]
        assert "wrong_frequencies" in found.get_title()
        close(drawn(found), wrong)
        close(drawn(right), meant)


def test_what_cannot_be_drawn():
    with pytest.raises(ValueError, match="no table or encoding"):
        plot.show(posenc.audit(torch.nn.Linear(4, 4), (torch.randn(2, 5, 4),)))
    with pytest.raises(TypeError, match="table"):
        plot.show("rotary")
