"""How the values of options, such as times and sizes, are parsed."""

from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from notebook_slurm import UsageError
from notebook_slurm.config import options, values
from tests.support.options import seeded


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *[("time", each, "01:30:00") for each in (90, "90", "90:00", "1:30:00", "1h30m", "1.5h", "90 min", "0-1:30")],
        *[("time", each, "2-00:00:00") for each in ("2-00:00:00", "2-0", "2d", "48h", timedelta(days=2))],
        *[("mem", each, "32G") for each in ("32G", "32GB", "32gb", "32 GiB", 32768)],
        ("mem", "1.5T", "1536G"),
        ("gpus", "a100:2", "a100:2"),
        ("begin", datetime(2030, 1, 2, 3, 4), "2030-01-02T03:04:00"),
        *[("save_signal", each, "USR1") for each in ("usr1", "SIGUSR1", 10, "10")],
    ],
)
def test_values_mean_what_people_mean(name, typed, meant):
    assert options.parse({name: typed}) == {name: meant}


@pytest.mark.parametrize(
    ("name", "typed"),
    [("time", "-5"), ("time", "1h30"), ("mem", "lots"), ("nodes", 0), ("nodes", "1-2"), ("gpus", 1.5), ("qos", "a\nb")],
)
def test_a_bad_value_is_named(name, typed):
    with pytest.raises(UsageError, match=f"^{name} takes "):
        options.parse({name: typed})


@seeded
@given(st.integers(0, 10**7))
def test_times_round_trip(seconds):
    assert values.seconds(values.duration(f"{seconds}s")) == seconds


@seeded
@given(st.sampled_from(sorted(options.PARSERS)), st.text() | st.integers() | st.floats() | st.booleans())
def test_any_value_is_refused_or_parses_again_to_itself(name, typed):
    try:
        parsed = options.parse({name: typed})
    except UsageError:
        return
    assert options.parse(parsed) == parsed


@seeded
@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_sbatchs_times_and_friendly_ones_agree(days, hours, minutes, seconds):
    spellings = (
        f"{days}-{hours}:{minutes}:{seconds}",
        f"{days * 24 + hours}:{minutes:02}:{seconds:02}",
        f"{(days * 24 + hours) * 60 + minutes}:{seconds}",
        f"{days}d{hours}h{minutes}m{seconds}s",
        f"{days} Days {hours} hours {minutes}min {seconds} sec",
    )
    assert set(map(values.seconds, spellings)) == {timedelta(days, seconds, 0, 0, minutes, hours).total_seconds()}


@seeded
@given(st.integers(1, 10**5), st.sampled_from("MGT"), st.sampled_from(["", "B", "iB"]), st.booleans())
def test_sizes_keep_their_amount(amount, unit, suffix, is_lower):
    sent = values.memory(f"{amount}{unit}{suffix}".lower() if is_lower else f"{amount} {unit}{suffix}")
    assert int(sent[:-1]) * 1024 ** "MG".index(sent[-1]) == amount * 1024 ** "MGT".index(unit)
