"""`help()` and an editor are enough: each public call names its arguments, and its example runs."""

import doctest
import inspect
import sys

import pytest
from support import interface, reference

DOCUMENTED = dict(reference.documented())
# What comes from an env or goes to another library as it is, and so has no narrower type.
ANYTHING = {
    "action",
    "env",
    "infos",
    "kwargs",
    "options",
    "sampling",
    "values",
    "fields",
    "extra_fields",
}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_names_each_parameter_and_the_result(name):
    member, sections = DOCUMENTED[name], reference.sections(DOCUMENTED[name])
    parameters = [each[0] for each in interface.parameters(name, member) or ()]

    described = (
        [key.lstrip("*") for key in reference.entries(sections["Args"])]
        if "Args" in sections
        else []
    )

    assert sections[""] and described == parameters
    if inspect.isroutine(member) and callable(member):
        returns_nothing = inspect.signature(member).return_annotation in (None, "None")
        assert returns_nothing != ("Returns" in sections or "Yields" in sections)


def test_parameters_have_types_that_an_editor_can_use():
    vague = [
        f"{name}({parameter.name})"
        for name, member in DOCUMENTED.items()
        if interface.parameters(name, member)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name not in {"self", *ANYTHING}
        and str(parameter.annotation) in ("Any", "typing.Any", str(parameter.empty))
    ]

    assert vague == []


@pytest.mark.parametrize(
    "name", [name for name, x in DOCUMENTED.items() if ">>>" in (x.__doc__ or "")]
)
@pytest.mark.filterwarnings("error::UserWarning:<doctest")
def test_the_example_of_a_docstring_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(DOCUMENTED[name]), {}, name, None, 0)

    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Minari needs Python 3.11")
def test_the_reference_is_what_make_reference_writes():
    assert reference.PAGE.read_text() == reference.page()
