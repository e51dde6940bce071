import pytest
from federation import method_of

from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here

MODELS = [
    'kind = "logistic"\ntarget = "y"',
    'kind = "trees"\ntarget = "y"',
    'kind = "mlp"\ntarget = "y"',
    'kind = "cox"\ntime = "t"\nevent = "y"',
    'kind = "survival"\ntime = "t"\nevent = "y"',
]


def study(keys, model=MODELS[0]):
    features = "" if "survival" in model else 'features.x = "number"\n'
    return f"{features}[model]\n{model}\n{keys}"


def table(cells):
    return "x,t,y\n" + "".join(f"{i},{i},{cell}\n" for i, cell in enumerate(cells.split()))


@pytest.mark.parametrize("model", MODELS)
def test_a_silo_that_codes_its_outcome_otherwise_is_at_fault(site, model):
    assert "more than one value" in str(
        site.fault(table("0 1 0"), study=study("positive = 2", model))
    )
    rows = site.rows(table("0 1 2"), study=study("positive = 2\nnegative = [0, 1]", model))
    assert rows.train["y"].to_list() == [0, 0, 1]


@pytest.mark.parametrize(
    ("cells", "positive", "stranger"),
    [
        ("Alive Alive Deceased", '"Dead"', "Deceased"),
        ("Alive Dead Alive Unknown", '"Dead"', "Unknown"),
        ("1 2 1 9", "2", "9"),
        ("0 1 0 -99", "1", "-99"),
        ("no yes no maybe", '"yes"', "maybe"),
    ],
)
def test_the_operator_is_shown_the_rarer_value(site, cells, positive, stranger):
    fault = site.fault(table(cells), study=study(f"positive = {positive}"))
    assert f"'{stranger}'" in fault.detail
    assert stranger not in str(fault)


@pytest.mark.parametrize(
    ("cells", "keys", "flags"),
    [
        ("Alive ALIVE Dead NA", 'positive = "Dead"', [0, 0, 1]),
        ("1 1.0 2", "positive = 2", [0, 0, 1]),
        ("no N 0 Y", 'positive = "yes"', [0, 0, 0, 1]),
        ("0 2 1", "negative = [0, 2]", [0, 0, 1]),
        ("Alive Dead", 'positive = "Dead"\nnegative = "alive"', [0, 1]),
        ("1 9 2", "positive = 2\n[where]\ny = { none_of = [9] }", [0, 1]),
    ],
)
def test_one_other_value_or_listed_ones_count_as_zero(site, cells, keys, flags):
    assert site.rows(table(cells), study=study(keys)).train["y"].to_list() == flags


def test_negative_lists_every_other_value(site):
    assert "neither" in str(site.fault(table("0 2"), study=study("positive = 2\nnegative = 1")))
    with pytest.raises(CosiloError, match="both positive and negative"):
        site.rows(table("1 2"), study=study("positive = 2\nnegative = [1, 2.0]"))


def test_an_empty_column_is_named(site):
    assert "'x' is empty in every row" in str(site.fault("x,y\n,1\n,0\n", study=study("")))
    filtered = study("[where]\nt = { min = 1 }")
    assert "'t' is empty in every row" in str(site.fault("x,t,y\n1,,1\n", study=filtered))
    assert site.rows("x,t,y\n1,0,1\n", study=filtered).train.is_empty()


def test_a_coding_that_is_shifted_onto_the_positive_value_is_refused(site):
    def fitted(keys, last):
        silos = [site.rows(table(f"{c} 1 1 {c} " * 5), study=study(keys)) for c in (0, 0, last)]
        return fit_here(method_of(study(keys)), silos)[0].outcome

    with pytest.raises(CosiloError, match="code 'y' differently"):
        fitted("positive = 1", 2)
    listed, alike = fitted("positive = 1\nnegative = [0, 2]", 2), fitted("positive = 1", 0)
    assert listed.coefficients == alike.coefficients


def test_the_test_file_must_code_its_outcome_as_the_table_does(site):
    (site.folder / "test.csv").write_text(table("1 2"))
    fault = site.fault(table("0 1"), 'test_path = "test.csv"', study("positive = 1"))
    assert "more than one value" in str(fault)
