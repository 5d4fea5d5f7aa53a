"""Options and study files, as people type them."""

import numpy as np
import pytest

from ucljax.sweeps.describing.study import Study, options_of

CLEAN = 'family = "hard"\nd = [3, 4]\nradius_scale = [0.1]\nseeds = 1000\ndtype = "float64"\n'


def read(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return Study.parse(options_of(path, Study.model_fields))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("radius_scale", "radius-scale"),
        CLEAN.upper(),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", '"1e3"'),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("[0.1]", "0.1"),
        CLEAN.replace("[3, 4]", '"3..4"'),
        CLEAN.replace("[3, 4]", '"3, 4,"'),
        CLEAN.replace("[3, 4]", "[3.0, 4, 3]"),
    ],
)
def test_typed_variants_equal_the_clean_file(tmp_path, text):
    study = read(tmp_path / "study.TOML", text)
    assert study == Study(family="hard", d=(3, 4), radius_scale=(0.1,), seeds=1000)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "radius_scal = 1", "did you mean 'radius_scale'"),
        (CLEAN + "epsilons = 1", "did you mean 'epsilon'"),
        (CLEAN + "Radius-Scale = 1", "twice"),
        (CLEAN + "rounds = 1.5", "rounds: expected a whole number"),
        (CLEAN + "rounds = true", "rounds: expected a whole number"),
        (CLEAN + "gamma = false", "gamma: expected a number"),
        (CLEAN + "gamma = nan", "gamma"),
        (CLEAN + "gamma = 0,9", "line 6"),
        (CLEAN + "gamma = []", "at least one value"),
        (CLEAN + "[[cell]]\ngamma = 0.5\n[[cell]]\ngama = 1", "cell 2: .*'gamma'"),
        (CLEAN + "[[cell]]\nrounds = 5", "whole study"),
        (CLEAN + 'states = "1..1e9"', "1,000,000,000 values"),
        (CLEAN + 'states = "1..1e25"', "values; the limit"),
        (CLEAN + 'states = "1..5000"\nactions = "1..5000"', "50,000,000 cells"),
        (CLEAN.replace("1000", "1e12"), "2,000,000,000,000 runs"),
        (CLEAN + 'shard = "1/4"', "needs out"),
        (CLEAN + "[set]\nseed = 1", "set: .*seed"),
        ("d = 3", "family"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_faults_are_named(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / "study.toml", text)


def test_python_values():
    study = Study.parse(
        {"family": "hard", "d": np.arange(2, 4), "levels": range(1, 3), "gamma": np.float64(0.5),
         "set": ["a=1,2.5", "b=True,text"], "seeds": np.int64(3)}
    )  # fmt: skip
    expected = {"d": (2, 3), "gamma": (0.5,), "levels": (1, 2), "a": (1, 2.5), "b": (True, "text")}
    assert study.grids() == [expected]


def test_shards_may_count_from_zero_or_one(tmp_path):
    def shares(indices):
        return {Study(family="hard", out=tmp_path, shard=f"{i}/3").shard for i in indices}

    assert shares([0, 1, 2]) == shares([1, 2, 3]) == {(0, 3), (1, 3), (2, 3)}


def test_paths_start_from_the_study_file(tmp_path):
    assert read(tmp_path / "s.toml", CLEAN + 'out = "results"').out == tmp_path / "results"
