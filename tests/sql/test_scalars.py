"""Each operator and function against DuckDB, on nulls and extreme values."""

import datetime as dt
import random
import re
from decimal import Decimal

import duckdb
import polars as pl
import pytest
from oracles.sql import Pair

import cascade_dagster as cd
from cascade_dagster.sql.functions import FUNCTIONS

INF, NAN = float("inf"), float("nan")
COLUMNS = {
    "i": (pl.Int32, [0, 1, -1, 7, -7, 49, 2**31 - 1, -(2**31), None, 25, -25]),
    "n": (pl.Int64, [0, 1, -1, 2, -2, 3, -9, 9, None, 49]),
    "b": (pl.Int64, [0, 1, -1, 2**63 - 1, -(2**63), 2**53 + 1, None]),
    "u": (pl.UInt8, [0, 1, 255, None]),
    "f": (pl.Float64, [0.0, 0.5, 1.5, -2.5, 49.0, 1e-5, 1.25e-7, 1e300, 1e16, INF, -INF, NAN, None, 8.0, 0.285]),
    "g": (pl.Float64, [0.5, 1.5, -2.5, 2.5, 0.125, 1234.5678, None, -0.75, 0.0]),
    "d": (pl.Decimal(7, 2), [Decimal(text) for text in ("0", "1.25", "-2.55", "99999.99", "-0.5", "15")] + [None]),
    "e": (pl.Decimal(20, 4), [Decimal(text) for text in ("0.0001", "-3.3333", "1234567890123.4567", "2")] + [None]),
    "s": (pl.String, ["", "a", "Hello, World", " ab\t ", "Straße ΟΔΟΣ İ", "a%b_c", "日本語,b", "a\nb", None, "a1٣ 22"]),
    "p": (pl.String, ["", "a", "b", ",", None, "語"]),
    "num": (pl.String, ["1", " -12 ", "+3", "1.5", "-2.555", ".5", "7.", None, "x", "", "99999999999999"]),
    "iso": (pl.String, ["2020-01-31", "2020-2-3", "2020-01-31 10:20", "2020-01-31T10:20:30.25", "2021-02-30", "no", None]),
    "dt": (pl.Date, [dt.date(2020, 1, 31), dt.date(1969, 12, 31), dt.date(2021, 1, 3), dt.date(1600, 2, 29), None]),
    "ts": (pl.Datetime("us"), [dt.datetime(2020, 2, 29, 23, 59, 59, 500000), dt.datetime(1969, 12, 31, 0, 0, 1, 7), dt.datetime(2021, 1, 1), None]),
    "tz": (pl.Datetime("ms", "Europe/Oslo"), [dt.datetime(2020, 3, 28, 23, 30, tzinfo=dt.UTC), None]),
    "ns": (pl.Datetime("ns"), [1999, -1, -1500, 86_399_999_999_999, 1_600_000_000_000_000_000, None]),
    "ok": (pl.Boolean, [True, False, None]),
    "l": (pl.List(pl.Int64), [[3, 1, 2], [], [None], [1, None, 1], None]),
    "st": (pl.Struct({"a": pl.Int64, "B": pl.String}), [{"a": 1, "B": "x"}, {"a": None, "B": None}, None]),
}  # fmt: skip

AGREEING = r"""
n + n; n - i; i * n; u + n; -n; 1 + n * 2 % 3; n + 7 % 4; i / n; n / 49; f / 49; f / g; f + i; f * d; d / e; -f; -d
i // 2; i % 7; i % -7; b // 10; b % 10; d % 2; d % e; g // 2; d + e; d - 1; d * e; d * d; e * e; d * b; 1.0 * n; n ^ 2; -2 ^ 2
case when n <> 0 then 10 // n end; case n when 0 then 0 else 10 % n end
case when n > 99 then 1 // 0 else 2 end; coalesce(n, 1 // coalesce(n, 1)); if(ok, d, 0); case when ok then f else 1 end; ifnull(s, 'z')
case when i between -9 and 99 then i * i end; case when n <> 0 then 10 // coalesce(n, 0) end; coalesce(d, b); coalesce(dt, ts); nullif(n, 1)
i = b; i < d; d = e; d > 1.251; d >= 1.25; f > 1e308; f = f; b = f; u > -1; u = 300; s < 'b'; dt < ts; dt <= timestamp '2020-01-31 10:00'; dt = '2020-01-31'; n = '1'; tz > ts
n = 1 is null; n is distinct from i; n is not distinct from null; ok is true; ok is not false; n is not null; not ok; ok and null; ok or null; n = null
n in (1, 2); n not in (1, null); n in (i, 3); d in (1.25, 15); s in ('a', ''); f in (0.5, 'nan'); dt in ('2020-01-31'); n in (1.5, 2); n in (null); n between -1 and i; d not between 0 and 1.3
f::varchar; d::varchar; i::varchar; ok::varchar; dt::varchar; ts::varchar; tz::varchar; g::int; g::decimal(9, 2); d::int; d::decimal(9, 1); e::double; n::decimal(4, 1); n::boolean; ok::int
try_cast(f as int); try_cast(i as tinyint); try_cast(d as decimal(3, 1)); try_cast(num as int); try_cast(num as decimal(5, 2)); try_cast(num as double); try_cast(num as boolean)
try_cast(iso as date); try_cast(iso as timestamp); ts::date; dt::timestamp; tz::date; ts::time; '2020-01-01 10:00:00+02'::timestamptz; '10:20:30'::time; l::double[]; 0.5::decimal(2, 2)::varchar
s like 'a%'; s like '%b'; s like '%,%'; s like 'a_b'; s like '%'; s like ''; s not like '%l%o%'; s ilike 'hello%'; s like 'a!%b%' escape '!'; s like '_'; s like null; s like '%%a'; s like 'a.%_'; s like '%a.'
s || p; s || n; concat(s, n, null); concat_ws('-', s, p); upper(s); lower(s); length(s); strlen(s); trim(s); ltrim(s, ' a'); rtrim(s); trim(leading 'a' from s); trim(s, '')
substring(s, 2, 3); substr(s, 2); substring(s, n, 2); substring(s, 2, n); substring(s, n); substring(s from -3 for n); substring('hello', n, n); left(s, n); right(s, n); left('abc', n); reverse(s)
strpos(s, p); strpos('ab', p); replace('ab', 'a', p); contains('ab', p); starts_with('ab', p); repeat('ab', n); ends_with('ab', p); right('abc', n); pow(2, g); atan2(1, g); date '2020-01-31' + interval (n) month; list_concat([1], l); concat_ws('-', 'a', p); 1 in (n, i); [1] = l; list_contains([1], n); [1, 2][n:]; [1] || l; position('b' in s); contains(s, p); starts_with(s, p); ends_with(s, p); replace(s, 'l', p); replace(s, '', 'x'); repeat(p, n); repeat('ab', 2); lpad(s, 4, 'xy'); rpad(s, 5, 'é')
split_part(s, ',', 2); split_part(s, ',', -1); split_part(s, ',', 0); string_split(s, ','); regexp_matches(s, '\d\d'); regexp_matches(s, 'hello', 'i'); regexp_full_match(s, 'a|a.b'); s ~ 'a.*'
regexp_extract(s, '(\w+), (\w+)', 2); regexp_extract(s, '\d+'); regexp_replace(s, '(l+)', '<\1$>'); regexp_replace(s, 'l', '$', 'g'); regexp_replace(s, '[^\w]', '', 'g')
abs(n); abs(f); abs(d); sign(f); sign(d); floor(f); floor(d); floor(n); ceil(d); ceil(f); trunc(f); trunc(d); round(f); round(f, 2); round(g, -1); round(d, 1); round(d); round(d, -1); round(n, -1); round(e, 6); mod(i, 3)
sqrt(f); cbrt(f); exp(f); ln(f); log10(f); log2(f); pow(f, g); pow(f, 0.5); sin(g); cos(g); tan(g); asin(g / 9999); acos(g / 9999); atan(f); atan2(g, f); degrees(g); radians(g); pi(); isnan(f); isinf(f); isfinite(f)
least(n, i, null); greatest(f, g); least(f, g); greatest(s, p); least(d, 1); greatest(dt, ts)
dt + 1; dt - n::int; dt - date '2000-01-01'; dt + interval 1 month; dt - interval '1 year 2 days'; ts + interval (n) hour; ts - n * interval 1 month; tz + interval 1 day; ts - dt; date_add(dt, interval 2 weeks); ts + '90 minutes'::interval
year(dt); isoyear(dt); quarter(ts); month(tz); week(dt); day(ts); dayofmonth(dt); dayofweek(dt); weekday(dt); isodow(dt); dayofyear(dt); weekofyear(ts); hour(tz); minute(ts); second(ts); millisecond(ts); microsecond(ts); hour(dt)
timezone('UTC', ts); tz at time zone 'utc'; epoch(ts); epoch(ts - dt); epoch_us(ts); extract(dow from dt); extract(year from ts); date_part('doy', ts); date_trunc('month', dt); date_trunc('week', ts); date_trunc('quarter', ts); date_trunc('hour', ts); date_trunc('day', tz); date_trunc('second', ts)
date_diff('day', dt, ts); date_diff('month', ts, dt); date_diff('year', dt, ts); date_diff('week', dt, ts); date_diff('quarter', dt, ts); date_diff('hour', ts, tz); date_diff('second', dt, ts); last_day(ts); dayname(dt); monthname(ts); date(ts)
make_date(2020, 2, abs(n) % 9 + 1); to_timestamp(g); strftime(ts, '%Y/%m/%d %H:%M:%S.%f %a %B %j %I%p %-d %y %V %G %u %w %g'); strftime(dt, '%Y-%m'); strptime(strftime(dt, '%d.%m.%Y'), '%d.%m.%Y')
ns::date; ns::timestamp; ns::varchar; day(ns); hour(ns); epoch(ns); date_trunc('day', ns); (ns + interval 1 month)::varchar; ns < date '2020-01-01'; ns > ts; date_diff('day', dt, ns); strftime(ns, '%d %f'); dayname(ns)
l[1]; l[n]; l[-1]; l[2:]; l[n:2]; l[:n]; [1, 2, 3][n]; len(l); [n, i, null]; list_value(s); list_contains(l, n); contains(l, 1); list_concat(l, [n]); l || l; list_sort(l); list_sort(list_distinct(l)); list_reverse(l); list_min(l); list_max(l)
array_to_string(l, '-'); list_extract(l, 2); list_slice(l, 1, 2); st.a; st.b; t.st.a; st['a']; (st).B; struct_extract(st, 'a'); {'x': n, 'y': s}; struct_pack(x := n).x; l = [3, 1, 2]; l = l; st = st; l is null
"""
FAILING = """
i + 1; i - 1; i * 2; -i; abs(i); b + 1; b * b; u + u; u - 1; i // -1; 1 // n; 1 % n; d % n; g // n; i::tinyint; f::int; f::float; d::decimal(3, 1); num::int; iso::date
s::boolean; b::hugeint * b * b; d * d * d; make_date(2020, 13, 1); strptime(s, '%Y-%m-%d'); case when n = 0 then 1 // n end
"""


def cases(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(";")]


def pair_for(expression):
    """A table with every combination of the values of the columns that the expression uses."""
    words = set(re.findall(r"\w+", re.sub("'[^']*'", "", expression)))
    table = pl.DataFrame({"row": [0]})
    for name in sorted(words & COLUMNS.keys()):
        dtype, values = COLUMNS[name]
        table = table.join(pl.Series(name, values).cast(dtype).to_frame(), how="cross")
    return Pair(t=table.with_columns(row=pl.int_range(pl.len())))


@pytest.mark.slow
@pytest.mark.parametrize("expression", cases(AGREEING))
def test_an_expression_has_duckdbs_values_and_type(expression):
    pair_for(expression).check(f"select row, {expression} as value from t")


@pytest.mark.parametrize("expression", cases(FAILING))
def test_what_fails_in_duckdb_fails(expression):
    pair, query = pair_for(expression), f"select {expression} from t"
    with pytest.raises(duckdb.Error):
        pair.connection.sql(query).fetchall()
    with pytest.raises(cd.CascadeError, match=r"overflow|division by zero|some text"):
        pair.ours(query)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "Asia/Kolkata"])
def test_at_time_zone_agrees_where_clocks_skip_and_repeat(zone):
    hours = pl.datetime_range(pl.datetime(2024, 3, 1), pl.datetime(2024, 11, 9), "45m", eager=True)
    pair = Pair(t=pl.DataFrame({"ts": hours.extend_constant(None, 1)}))
    pair.check(f"select ts, ts at time zone '{zone}', ts::timestamptz at time zone '{zone}' from t")
    with pytest.raises(cd.CascadeError, match="1900 to 2099"):
        pair.ours(f"select (ts + interval 100 year) at time zone '{zone}' from t")
    with pytest.raises(cd.CascadeError, match="not known"):
        pair.ours(f"select ts at time zone '{zone}x' from t")


def test_a_condition_guards_those_after_it():
    guarded = "select n from t where n <> 0 and 10 // n > 4 and (n = 1 or 10 // (n - 1) > 0) order by n"
    assert pair_for("n").ours(guarded)["n"].to_list() == [1, 2]


@pytest.mark.parametrize("digits", [-1, 1, 2, 6, 12])
def test_floats_round_as_duckdbs_do_to_the_last_bit(digits):
    rng = random.Random(digits)
    near_ties = [number / 1000 for number in range(-3000, 9000, 5)]
    any_size = [rng.random() * 10 ** rng.randint(0, 19) for _ in range(3000)]
    pair = Pair(t=pl.DataFrame({"f": near_ties + any_size}))
    pair.check(f"select f, round(f, {digits})::varchar, round(0.15::double, {digits}), f::decimal(38, 2) from t")


def test_every_function_is_compared_under_one_of_its_names():
    called = {FUNCTIONS[name].body for name in re.findall(r"(\w+)\(", AGREEING) if name in FUNCTIONS}
    assert [name for name, function in FUNCTIONS.items() if function.body not in called] == []


def test_a_spelling_that_only_duckdb_reads_is_an_error_and_no_null():
    with pytest.raises(cd.CascadeError, match="spelling"):
        Pair(t=pl.DataFrame({"s": ["1e3"]})).ours("select try_cast(s as int) from t")
