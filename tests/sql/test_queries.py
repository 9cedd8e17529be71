"""Each kind of clause against DuckDB, on tables with nulls, ties and repeated rows."""

from decimal import Decimal

import polars as pl
import pytest
from oracles.sql import Pair

import cascade_dagster as cd

T = pl.DataFrame(
    {
        "id": range(10),
        "k": [1, 1, 1, 2, 2, None, None, 3, 5, 5],
        "x": [10, 10, 20, None, 5, 7, None, None, 2**62, 2**62],
        "S": ["a", "b", "b", None, "c", "a", "a", "d", "", "e"],
        "f": [0.5, 1.5, None, 2.0, -1.0, 0.25, 8.0, None, 3.0, 3.0],
        "d": pl.Series([Decimal(cents) / 100 for cents in range(-404, 600, 101)], dtype=pl.Decimal(7, 2)),
        "l": [[1, 2], [], None, [3], [None], [4, 4], [], [5], None, [6]],
    }
).with_columns(day=pl.date(2020, 1, 1) + pl.duration(days=pl.col("k") * 2))
U = pl.DataFrame({"k": pl.Series([1, 1, 2, None, 4, 3], dtype=pl.Int32), "y": [10, 11, None, 7, 1, 3]})

QUERIES = """
select 1 as a, 'x' as b
select * exclude (l) replace (x // 2 as x) from t
select t.* rename (k as key), u.y from t join u using (k)
from u
select id from t where k not in (select k from u where k > 1) and id + 1 not in (select y from u where y > 0)
select id from t where x not in (select y from u where u.k = t.k)
select id from t where x not in (select y from u where u.k > t.k or t.k is null)
select id from t where k not in (select u.k from u where u.k = t.k) and x not in (select y from u where false)
select id from t where id not in (select max(y) from u where u.k = t.k)
select k from t group by k having count(*) not in (select y from u where y > 1)
select id + 1 as a, a * 2 as b from t where b > 4
select * from (values (1, 'a'), (2.5, null)) v(a, b)
with a as (select k, x from t), b(p, q) as (select * from a where x > 5) select * from a, b where k = p
with t as (select k + 1 as k from t) select * from t
select distinct k, s from t
select distinct on (k) k, id from t order by k, x desc, id
select k, count(*), count(x), sum(x), min(s), max(f), avg(x), sum(d), avg(d), sum(f), count(distinct s) from t group by k
select count(*), sum(x), max(s), list(x), string_agg(s), median(x), stddev(f), count_if(x > 1), bool_or(x > 1) from t where false
select k % 2 as odd, sum(id) as total from t group by odd having total > 7
select k + 1, sum(id) as id from t group by K + 1 having id > 3 and max(id) > 0
select 1 as one, 'a' as tag, max(s) like 'a', round(avg(id), 1) from t group by 1, 2 limit 1
select id as k, max(x) as x from t group by k, id having k > 2 and x > 5
select row_number() over (order by id desc) as id from t qualify id = 1
select id, y from t left join u on t.k = u.k and x <> y and 100 // (x - y) < 0
select s, k, max(id) from t group by all
select s, count(*) filter (where x > 7), sum(10 // (id + 1)) filter (id <> 1), sum(distinct x), avg(distinct id // 2) from t group by 1
select k, list(x order by id desc), string_agg(s, '|' order by id), first(x order by id), last(x order by id), any_value(k), arg_max(s, id), min_by(x, id) from t group by k
select k, list(distinct x order by x desc), string_agg(distinct s, ',' order by s), list(id order by id) filter (x > 7), first(id order by id desc) filter (x > 7) from t group by k
select k, median(id), median(d), median(day), quantile_cont(f, 0.3), quantile_disc(id, 0.5), percentile_disc(0.7) within group (order by s) from t group by k
select k, stddev(f), var_pop(id), stddev_pop(d), covar_samp(f, id), covar_pop(f, id), corr(f, id), bool_and(x > 7), count_if(x > 7) from t group by k
select k, s, grouping(k, s), grouping(s), sum(id), count(distinct x) from t group by rollup (k, s)
select k, s, sum(x) from t group by cube (k, s) having grouping(k) = 0
select k, s, x, count(*) from t group by x, grouping sets ((k, s), (s), ())
select k, count(*) from t where false group by rollup (k)
select id, y from t left join u on t.k = u.k and y > 10 and id > 0
select id, y from t right join u on t.k = u.k and x < y
select id, y from t full join u on t.k = u.k and x < y
select id, y from t full join u on x < y or s = 'd'
select id, y from t left join u on t.k + u.k = 4
select id, y from t left join u on false
select id, y from t join u on t.k is not distinct from u.k
select id, y from t join u on id between u.k and y
select id, y from t join u on t.k = u.k and t.k = y
select k, t.k, u.k, id from t full join u using (k)
select * exclude (l) from t natural right join u
select id from t semi join u on t.k = u.k and x <> y
select id from t anti join u using (k)
select id, u.y, w.y from t, u right join u w on u.y = w.k where id = 1
select id, u.y, w.y from t left join (u join u w on u.y = w.y) on t.k = u.k
select id from t where (s = 'a' and id = 0) or (s = 'A' and id = 5)
select id, y from t, u where t.k + 1 = u.k and id > 1
select id, y from t, u where (t.k = u.k and y = 10) or (t.k = u.k and id = 3)
select id, y from t left join u on t.k = u.k and y in (select x from t)
select id, y from t asof join u on t.k = u.k and x >= y
select id, y from t asof left join u on y > id
select id, y from t asof left join u on id > y
select id, e from t, unnest(l) as v(e)
select id, e from t left join unnest(l) as v(e) on true
select id, unnest(l) + 1 from t
select * from unnest([1, 2])
select id, y from t, lateral (select y from u where u.k = t.k order by y desc limit 1)
select id, c from t left join lateral (select count(*) as c from u where y < x) on c > 1
select id, (select max(y) from u), (select y from u where y > 99) from t
select id, (select count(*) from u where u.k = t.k), (select sum(y) + 1 from u where u.k = t.k) from t
select id, (select coalesce(max(y), -1) from u where u.k = t.k), (select count(*) from u where u.k is not distinct from t.k) from t
select id, (select y + id from u where u.k = t.k order by y limit 1 offset 1) from t
select id, (select y from u where u.k = t.k and y <> 10) from t
select id from t where exists (select 1 from u where id > 5)
select id, (select count(*) from u where u.k = t.k having count(*) < 2), (select id + 1) from t
select id from t where x > (select avg(y) from u where y < x)
select id from t where exists (select * from u where u.k = t.k and y <> x)
select id from t where not exists (select 1 from u where y > x)
select id from t where exists (select 1 from u where y > 10) and not exists (select 1 from u where y > 11)
select id from t where exists (select max(y) from u where u.k = t.k)
select id from t where exists (select 1 from u where u.k = t.k and exists (select 1 from u w where w.y = t.x))
select id from t where exists (select y from u where u.k = t.k intersect select x from t w where w.id <= t.id)
select id, exists (select 1 from u where u.k = t.k), k in (select k from u), k not in (select k from u where y < 5) from t
select id, x in (select y from u where u.k = t.k), x not in (select y from u where u.k > t.k), k in (select k from u where false) from t
select id from t where k not in (select k from u)
select id from t where (k, x) in (select k, y from u)
select id from t where x in (select y from u where u.k is not distinct from t.k group by y)
select id, x > all (select y from u where u.k = t.k), x <= any (select y from u), k <> any (select k from u where y > 9), k = all (select k from u where y > 9) from t
select k, (select min(y) from u where u.k = t.k) from t group by k having count(*) > (select count(*) from u where u.k = t.k)
select id, (select sum(z) from (select y + id as z from u) where z > 10) from t
select id, (select count(*) from t w join u on w.k = u.k and u.y = t.x) from t
select id, (select sum(e) from unnest(t.l) v(e)) from t
select id from t where x in (select max(y) from u where u.k = t.k)
select k from t union select k from u
select k, s from t union all select y, 'z' from u
select k from t intersect select k from u
select k from t except select k from u
select k from t except all select k from u
select k from t intersect all select k from u
select k from u union select id from t intersect select y from u
select k, x from t union all by name select y, k from u
select id, row_number() over w, lag(x) over w, lead(x, 2, -1) over w, ntile(2) over w, lag(x ignore nulls) over w from t window w as (partition by k order by id)
select id, rank() over w, dense_rank() over w, percent_rank() over w, cume_dist() over w, sum(x) over w, count(x) over w, avg(d) over w from t window w as (order by k desc)
select id, sum(x) over w, count(*) over w, min(s) over w, max(f) over w, count(distinct s) over w, stddev(f) over w, median(id) over w, rank() over w from t window w as (partition by k)
select id, min(s) over w, max(s) over w, max(f) over w, min(d) over w, max(day) over w, bool_or(x > 7) over w, count(distinct s) over w from t window w as (order by k nulls first)
select id, sum(x) over w, avg(f) over w, min(x) over w, count(*) over w, first_value(x) over w, last_value(x) over w from t window w as (partition by k order by id rows between 1 preceding and 1 following)
select id, sum(d) over w, max(s) over w, count(x) over w, first_value(x) over w, nth_value(x, 2) over w from t window w as (order by id rows between 3 preceding and 2 preceding)
select id, sum(x) over w, max(x) over w, first_value(x) over w, last_value(x ignore nulls) over w, nth_value(x, 2) over w from t window w as (order by id rows between unbounded preceding and 1 preceding)
select id, sum(f) over w, min(s) over w, first_value(x ignore nulls) over w, last_value(x) over w from t window w as (partition by s order by id rows between 1 preceding and unbounded following)
select id, sum(id) over (order by k range between 1 preceding and 1 following), count(*) over (order by day desc range interval 2 day preceding) from t
select id, sum(id) over (order by k groups between 1 preceding and current row), sum(id) over (order by k range between current row and unbounded following) from t
select id, sum(id) filter (x > 7) over (order by id), last_value(k) over (order by k), row_number() over () > 0 from t
select k, sum(sum(id)) over (order by k), rank() over (order by count(*)) as place from t group by k qualify place < 4
select id from t qualify row_number() over (partition by k order by x desc, id) = 1
""".strip().splitlines()

ORDERED = """
select id, x from t order by x desc, id
select id as x from t order by x desc limit 3
select id from t order by k nulls first, -id limit 4 offset 2
select -id as id from t order by id + 1
select s, k from t order by all offset 7
select k from t group by k order by sum(id) desc, 1 fetch first 2 rows only
select k from t union select y from u order by k desc limit 3
select id from (select * from t order by id desc) where id <> 8 limit 2
(select id from t order by id limit 4) order by id desc limit 2
""".strip().splitlines()


@pytest.fixture(scope="module")
def pair():
    return Pair(t=T, u=U)


@pytest.mark.slow
@pytest.mark.parametrize("query", QUERIES)
def test_a_query_gives_duckdbs_rows_and_types(pair, query):
    pair.check(query)


@pytest.mark.parametrize("query", ORDERED)
def test_an_ordered_query_gives_duckdbs_order(pair, query):
    pair.check(query, ordered=True)


def test_columns_have_duckdbs_names(pair):
    selected = "ID, t.s, k, k, k + 1, -k, upper(s), sum(x), count(*), count(distinct x), k is null, coalesce(k, 0), 'a'"
    pair.check(f"select {selected} from t group by all", names=True)


@pytest.mark.parametrize("condition", ["u.k = t.k", "true"])
def test_a_subquery_that_gives_several_rows_is_no_value(pair, condition):
    with pytest.raises(cd.CascadeError, match="more than one row"):
        pair.ours(f"select (select y from u where {condition}) from t")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select id,\n  dya from t", "line 2, column 3 of the query: there is no column 'dya'; did you mean 'day'"),
        ("select * from tt", "line 1, column 15 .* no table 'tt'; did you mean 't'"),
        ("select uper(s) from t", "column 8 .* function uper is not supported; did you mean 'upper'"),
        ("select random()", "function random is not supported"),
        ("select from where", "syntax error"),
        ("select 'a", "not closed"),
        ("select 1; select 2", "exactly one SELECT"),
        ("delete from t", "exactly one SELECT"),
        ("select k from t, u", "ambiguous"),
        ("select id from t group by k", "must be in GROUP BY"),
        ("select id from t where sum(x) > 1", "sum is not allowed here"),
        ("select * from t using sample 5", "SAMPLE is not supported"),
        ("select * from t limit 5 percent", "not supported"),
        ("select * from t positional join u", "not supported"),
        ("select * from 'file.csv'", "no table"),
        ("select * from range(3)", "plain name"),
        ("with recursive r as (select 1) from r", "RECURSIVE"),
        ("select sum(x) over (order by id rows 1 preceding exclude current row) from t", "EXCLUDE is not supported"),
        ("select s collate nocase from t", "COLLATE is not supported"),
        ("select first(x) from t", "ORDER BY"),
        ("select s + 1 from t", "add a cast"),
        ("select 1 from t group by all", "needs a column"),
        ("select k, k as j from t group by rollup (k, j)", "two names"),
        ("select current_date", "not supported"),
        ("select (select sum(t.x) from u) from t", "outer query"),
    ],
)
def test_what_is_wrong_or_unsupported_is_refused_where_it_is_written(pair, query, message):
    with pytest.raises(cd.CascadeError, match=rf"test_queries.py:\d+: .*{message}"):
        cd.sql(query, **pair.pipes)
