"""PostgreSQL, against its own answers."""

import datetime as dt
import logging
from decimal import Decimal
from urllib.parse import quote

import dagster as dg
import polars as pl
import pytest
from connectors.test_tables import TYPED, test_appends_side_by_side_all_land  # noqa: F401
from kits.dagster_kit import DAY, DAYS, QUIET
from kits.postgres_kit import Postgres
from oracles.rows import bag, table
from oracles.table_laws import *  # noqa: F403

import cascade_dagster as cd
from benchmarks.postgres_server import PASSWORD

pytestmark = pytest.mark.servers


@pytest.fixture
def target(postgres_uri):
    return Postgres(postgres_uri)


def test_a_forbidden_table_is_not_a_missing_one(target):
    empty = {"schema": {"k": pl.Int64}, "missing": "empty"}
    for name in ("t", "absent.t"):
        assert cd.read_database(name, target.uri, **empty).collect().is_empty()
    target.run("create table t (k int); insert into t values (1); create role outsider")
    assert cd.read_database("t", target.uri, **empty).collect().schema == empty["schema"]
    as_outsider = f"{target.uri}?options={quote('-c role=outsider')}"
    for name, cause in {"t": "may not use", "T": "may not use", "public.t": "permission denied"}.items():
        for options in ({}, empty):
            with pytest.raises(cd.CascadeError, match=cause):
                cd.read_database(name, as_outsider, **options).collect()


def test_our_types_survive(run, target):
    rows = TYPED.with_columns(
        wait=dt.timedelta(days=-40, microseconds=1), time=dt.time(1, 2, 3, 4), tiny=pl.lit(1, pl.Int8)
    )
    rows = rows.with_columns(pl.concat_list(name).alias(f'{name}"s') for name in rows.columns)
    result = run(cd.from_table(rows).write_database('a"; --', uri=target.uri))
    assert bag(result) == bag(rows.to_arrow())
    assert pl.DataFrame(result.table("out")).schema["cents"] == pl.Decimal(5, 2)
    with pytest.raises(cd.CascadeError, match="json_encode"):
        run(target.sink(table(s=[{"a": 1}])))


@pytest.mark.parametrize("mode", ["append", "merge"])
def test_its_types_survive(run, target, mode):
    target.run(
        """create type mood as enum ('ok');
        create table t (u uuid, j json, b jsonb, us uuid[], n numeric, ns numeric(5, 1)[], m mood, ms mood[], v varchar(3),
            vs varchar(3)[], c char(3), ip inet, cash money, r real, span int4range, i interval, bits bit(3));
        create table source (like t);
        insert into source values (gen_random_uuid(), '{"a":  1}', '[1]', array[gen_random_uuid()], 1.23456789012345678901,
            '{1.5, null}', 'ok', '{ok}', 'abc', '{a}', 'ab', '10.0.0.1/8', 1.25, 0.1, '[1,3)', '26 hours', b'101');
        insert into source default values"""
    )
    run(target.sink(cd.read_database("source", uri=target.uri), mode, on="u" if mode == "merge" else None))
    assert bag(target.query("select t::text from t")) == bag(target.query("select source::text from source"))
    with pytest.raises(cd.CascadeError, match="too long"):
        run(target.sink(table(u=[None], v=["abcd"]), "append"))


@pytest.mark.parametrize(
    "value",
    [
        "'infinity'::date",
        "array['-infinity'::timestamptz]",
        "'NaN'::numeric",
        "'1 month'::interval",
        "array[[1], [2]]",
        "1e40",
    ],
)
def test_a_value_that_would_change_is_refused(run, target, value):
    with pytest.raises(cd.CascadeError, match="column 'x' holds"):
        run(cd.read_database(f"select {value} as x", uri=target.uri))


@pytest.mark.parametrize("split_by", ["k", "at"])
def test_ranges_and_filters_see_one_snapshot(run, target, split_by):
    target.run(
        """create table t as select nullif(k, 50) as k, '2025-01-01'::timestamptz + k * interval '1 hour' as at,
        'it''s ' || k % 3 as s, k / 10.0 as n from generate_series(1, 100) k"""
    )
    whole, rows = (
        pl.DataFrame(run(target.read()).table("out")),
        cd.read_database("from_t", uri=target.uri, split_by=split_by),
    )
    target.run("create view from_t as select * from t")
    tests = [pl.col("k").is_in([3, 99]), pl.col("s") == "it's 1", pl.col("n") >= 9, pl.col("k").is_between(40, 60)]
    for test in (*tests, pl.col("at") <= dt.datetime(2025, 1, 2, tzinfo=dt.UTC)):
        result = run(rows.filter(test), workers=3)
        assert bag(result) == bag(whole.filter(test).to_arrow()) and result.metrics.source_rows == len(bag(result))
    meddling = table(x=[1]).filter(lambda x: not target.query("delete from t"))
    assert bag(run(rows.join(meddling, how="cross").drop("x"), workers=0)) == bag(whole.to_arrow())


def test_replace_keeps_what_depends_on_the_table(run, target):
    target.run(
        """create table t (id serial primary key, k bigint unique); create view w as select k from t;
        grant select on t to pg_monitor; insert into t (k) values (1)"""
    )
    run(target.sink(table(k=[2, 3])))
    with pytest.raises(cd.CascadeError, match="unique constraint") as caught:
        run(target.sink(table(k=[123456, 123456])))
    assert "123456" not in str(caught.value) and target.query("select * from w") == [(2,), (3,)]
    assert target.query("select has_table_privilege('pg_monitor', 't', 'select')") == [(True,)]
    target.run("create table child (k bigint references t (k) on delete cascade); insert into child values (2)")
    with pytest.raises(cd.CascadeError, match="foreign key"):
        run(target.sink(table(k=[2])))
    run(target.sink(table(k=[2, 4]), "merge", on="k"))
    assert target.query("select * from child") == [(2,)]


def test_a_column_says_which_rows_are_a_partitions(materialize, target):
    target.run(
        "create table t (at timestamptz, v numeric); insert into t values ('2025-01-01 23:00Z', 1), ('2025-01-02 00:00Z', 2)"
    )
    rows = table(v=[Decimal("3.5")]).with_columns(at=dt.datetime(2025, 1, 1, 5, tzinfo=dt.UTC))
    assets = cd.flow_assets(cd.Flow("f", {"out": target.sink(rows, partition_by="at")}), partitions_def=DAYS)
    materialize(assets, partition_key=DAY[0], run_config=QUIET)
    with pytest.raises(cd.CascadeError, match="outside the partition"):
        materialize(assets, partition_key=DAY[1], run_config=QUIET)
    assert target.query("select v::text from t order by v") == [("2",), ("3.5",)]


def test_the_password_is_nowhere(materialize, run, target, tmp_path, monkeypatch, caplog):
    def assets(uri):
        copied = cd.read_database("select 1 as k", uri=uri).checkpoint("c").write_database("t", uri=uri)
        return cd.flow_assets(cd.Flow("f", {"out": copied}))

    secret = quote(PASSWORD, safe="")
    monkeypatch.setenv("ORDERS", target.uri)
    with caplog.at_level(logging.DEBUG):
        seen = [str(materialize(assets(uri)).all_events) for uri in (target.uri, dg.EnvVar("ORDERS"))]
    wrong = [target.uri.replace(secret, each) for each in (f"{secret}x", PASSWORD, "s3cret%zz")]
    for uri in (*wrong, target.uri.replace("/postgres", "/absent"), f"{target.uri}?odd=1"):
        with pytest.raises(cd.CascadeError) as caught:
            run(cd.read_database("t", uri=uri))
        seen.append(str(caught.getrepr(style="native")))
    seen += [caplog.text, *(str(path.read_bytes()) for path in tmp_path.rglob("*") if path.is_file())]
    assert not [each for each in seen if "s3cret" in each]
    assert assets(target.uri).code_versions_by_key == assets(wrong[0]).code_versions_by_key


@pytest.mark.parametrize(
    ("declared", "safe", "changed"),
    [
        ("timestamp(0)", dt.datetime(2025, 1, 1), dt.datetime(2025, 1, 1, 23, 59, 59, 700_000)),
        ("short", "ABC", "ABCDEF"),
        ("name", "n", "n" * 70),
    ],
)
@pytest.mark.parametrize("options", [{"mode": "append"}, {"mode": "merge", "on": "v"}], ids=["append", "merge"])
def test_a_value_that_its_column_would_change_is_refused(run, target, declared, safe, changed, options):
    target.run(f"create domain short as varchar(3); create table t (v {declared})")
    run(target.sink(table(v=[safe]), **options))
    with pytest.raises(cd.CascadeError, match=r"would change a new value|too long"):
        run(target.sink(table(v=[changed]), **options))
    assert bag(run(target.read())) == bag([(safe,)])


def test_keys_that_the_database_takes_for_one(run, target):
    target.run("create table t (id uuid)")
    with pytest.raises(cd.CascadeError, match="takes for one"):
        run(target.sink(table(id=["a" * 32, "A" * 32]), "merge", on="id"))


def test_a_query_that_may_vary_is_read_once(run, target):
    query = "select n, now() as at from generate_series(1, 1000) n order by random() limit 100"
    found = run(cd.read_database(query, target.uri, split_by="n"), workers=2).table("out")
    assert found.num_rows == 100 and len(set(found["at"].to_pylist())) == 1


@pytest.mark.parametrize(
    ("script", "write"),
    [
        (
            "create table t (k int primary key, p text) partition by hash (k); create table part partition of t for values with (modulus 1, remainder 0); insert into t values (1, 'a'); create table child (k int references part on delete cascade); insert into child values (1)",
            {},
        ),
        (
            "create table t (k int primary key, p text, up int references t on delete cascade); insert into t values (1, 'a', null), (2, 'b', 1); create view child as select up from t where k = 2",
            {"partition_by": "p"},
        ),
        (
            "create table t (k int primary key, p text); insert into t values (1, 'a'), (2, 'a'); create table child (k int references t on delete cascade); insert into child values (1)",
            {"mode": "merge", "on": "p"},
        ),
    ],
    ids=["to a partition", "to itself", "a key twice"],
)
def test_no_cascade_deletes_other_rows(engine, target, script, write):
    target.run(script)
    flow = cd.Flow("f", {"out": target.sink(table(k=[1], p=["a"]), **write)})
    with pytest.raises(cd.CascadeError, match="foreign key"):
        engine().run(flow, partition_key="a" if "partition_by" in write else None)
    assert target.query("select * from child") == [(1,)]


def test_a_repeated_append_keeps_the_rows_that_refer_to_its_own(engine, target):
    target.run("create table t (k int primary key, p text); create table child (k int references t on delete cascade)")
    flow = cd.Flow("f", {"out": target.sink(table(k=[1], p=["a"]), "append", partition_by="p")})
    engine().run(flow, partition_key="a")
    target.run("insert into child values (1)")
    engine().run(flow, partition_key="a")
    assert target.query("select * from t join child using (k)") == [(1, "a")]


def test_split_by_reads_a_varying_view_once_and_takes_any_date(run, target):
    target.run(
        "create view drawn as select k from generate_series(1, 1000) k order by random() limit 100; "
        "create view above as select * from drawn"
    )
    for _ in range(3):
        assert len(bag(run(cd.read_database("above", target.uri, split_by="k"), workers=2))) == 100
    days = "select x::date from unnest(array['0044-03-15 BC', '2020-01-01', '2021-01-01', '12000-01-01']) x"
    years = cd.read_database(days, target.uri, split_by="x").select(pl.col("x").dt.year())
    assert bag(run(years, workers=2)) == bag([(-43,), (2020,), (2021,), (12000,)])


def test_a_numeric_keeps_every_digit_of_a_float_and_no_column_rounds_or_cuts(run, target):
    target.run("create table t (x numeric)")
    run(target.sink(table(x=[1234567890123456.0, 0.1 + 0.2])))
    assert target.query("select x::text from t order by t.x") == [("0.30000000000000004",), ("1234567890123456",)]
    for declared, fits, too_much in [("numeric(5, -2)", 12300, 12345), ("name[]", ["a"], ["a" * 70])]:
        target.run(f"drop table t; create table t (x {declared})")
        run(target.sink(table(x=[fits])))
        with pytest.raises(cd.CascadeError, match="would change"):
            run(target.sink(table(x=[too_much])))
