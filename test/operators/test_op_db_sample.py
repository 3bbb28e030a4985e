"""A fixed share of op_db. op_coverage.py runs all of it."""

import op_coverage
import op_db_trials as db
import pytest
import torch


@pytest.mark.slow
def test_every_twentieth_entry_has_its_expected_outcome():
    ops = dict(list(db.entries("f32").items())[::20])
    outcomes = dict(op_coverage.measure(ops, "f32", samples=3, target="cpu"))
    assert len(outcomes) == len(ops)
    assert list(op_coverage.surprises(outcomes, "f32")) == []


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="they list the entries of 2.13")
def test_the_docs_list_every_entry_under_its_expected_outcome():
    expected = op_coverage.expected_failures()
    entries = db.entries("f32")
    assert expected.keys() <= entries.keys()
    outcomes = {name: db.Outcome(expected.get(name, [db.MATCHES])[0]) for name in entries}
    assert op_coverage.DOCS.read_text().endswith(op_coverage.tables(outcomes))
