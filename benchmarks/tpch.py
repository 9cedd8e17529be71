"""TPC-H queries 1, 3, 5, 6, 9, 13, 18 and 21, written plainly: filters on their own tables, joins in a natural order.

The pipes and Polars share most of their API, so one function gives both; `aggregate` and `join` bridge the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import date
from decimal import Decimal
from inspect import signature
from typing import Any

from polars import col

import cascade_dagster as cd
from benchmarks.workloads import Workload

REVENUE = col("l_extendedprice") * (1 - col("l_discount"))


def aggregate(rows: Any, keys: list[str], **totals: tuple[str, str]) -> Any:
    """Each total is an aggregator's name and its column."""
    if isinstance(rows, cd.Pipe):
        return rows.group_by(keys).aggregate(**{name: getattr(cd, how)(c) for name, (how, c) in totals.items()})
    exprs = {name: getattr(col(c), how)() for name, (how, c) in totals.items()}
    return rows.group_by(keys).agg(**exprs) if keys else rows.select(**exprs)


def join(left: Any, right: Any, left_on: Any, right_on: Any, how: str = "inner") -> Any:
    keep_both = {} if isinstance(left, cd.Pipe) or how in ("semi", "anti") else {"coalesce": False}
    return left.join(right, left_on=left_on, right_on=right_on, how=how, **keep_both)


def q1(lineitem: Any) -> Any:
    rows = lineitem.filter(col("l_shipdate") <= date(1998, 9, 2))
    return aggregate(
        rows.with_columns(disc_price=REVENUE, charge=REVENUE * (1 + col("l_tax"))),
        ["l_returnflag", "l_linestatus"],
        sum_qty=("sum", "l_quantity"),
        sum_base_price=("sum", "l_extendedprice"),
        sum_disc_price=("sum", "disc_price"),
        sum_charge=("sum", "charge"),
        avg_qty=("mean", "l_quantity"),
        avg_price=("mean", "l_extendedprice"),
        avg_disc=("mean", "l_discount"),
        count_order=("count", "l_quantity"),
    ).sort(["l_returnflag", "l_linestatus"])


def q3(customer: Any, orders: Any, lineitem: Any) -> Any:
    day = date(1995, 3, 15)
    rows = join(
        customer.filter(col("c_mktsegment") == "BUILDING"),
        orders.filter(col("o_orderdate") < day),
        "c_custkey",
        "o_custkey",
    )
    rows = join(rows, lineitem.filter(col("l_shipdate") > day), "o_orderkey", "l_orderkey").with_columns(
        revenue=REVENUE
    )
    totals = aggregate(rows, ["l_orderkey", "o_orderdate", "o_shippriority"], revenue=("sum", "revenue"))
    return totals.sort(["revenue", "o_orderdate"], descending=[True, False]).limit(10)


def q5(region: Any, nation: Any, customer: Any, orders: Any, lineitem: Any, supplier: Any) -> Any:
    rows = join(region.filter(col("r_name") == "ASIA"), nation, "r_regionkey", "n_regionkey")
    rows = join(rows, customer, "n_nationkey", "c_nationkey")
    in_1994 = col("o_orderdate").is_between(date(1994, 1, 1), date(1994, 12, 31))
    rows = join(join(rows, orders.filter(in_1994), "c_custkey", "o_custkey"), lineitem, "o_orderkey", "l_orderkey")
    rows = join(rows, supplier, ["l_suppkey", "n_nationkey"], ["s_suppkey", "s_nationkey"])
    return aggregate(rows.with_columns(revenue=REVENUE), ["n_name"], revenue=("sum", "revenue")).sort(
        "revenue", descending=True
    )


def q6(lineitem: Any) -> Any:
    rows = lineitem.filter(
        col("l_shipdate").is_between(date(1994, 1, 1), date(1994, 12, 31))
        & col("l_discount").is_between(Decimal("0.05"), Decimal("0.07"))
        & (col("l_quantity") < 24)
    )
    return aggregate(
        rows.with_columns(revenue=col("l_extendedprice") * col("l_discount")), [], revenue=("sum", "revenue")
    )


def q9(part: Any, partsupp: Any, supplier: Any, lineitem: Any, orders: Any, nation: Any) -> Any:
    rows = join(part.filter(col("p_name").str.contains("green")), partsupp, "p_partkey", "ps_partkey")
    rows = join(rows, supplier, "ps_suppkey", "s_suppkey")
    rows = join(rows, lineitem, ["p_partkey", "ps_suppkey"], ["l_partkey", "l_suppkey"])
    rows = join(join(rows, orders, "l_orderkey", "o_orderkey"), nation, "s_nationkey", "n_nationkey")
    rows = rows.select(
        "n_name", o_year=col("o_orderdate").dt.year(), amount=REVENUE - col("ps_supplycost") * col("l_quantity")
    )
    return aggregate(rows, ["n_name", "o_year"], sum_profit=("sum", "amount")).sort(
        ["n_name", "o_year"], descending=[False, True]
    )


def q13(customer: Any, orders: Any) -> Any:
    plain = orders.filter(~col("o_comment").str.contains("special.*requests"))
    counts = aggregate(
        join(customer, plain, "c_custkey", "o_custkey", "left"), ["c_custkey"], c_count=("count", "o_orderkey")
    )
    return aggregate(counts, ["c_count"], custdist=("count", "c_custkey")).sort(
        ["custdist", "c_count"], descending=True
    )


def q18(customer: Any, orders: Any, lineitem: Any) -> Any:
    large = aggregate(lineitem, ["l_orderkey"], quantity=("sum", "l_quantity")).filter(col("quantity") > 300)
    rows = join(join(orders, large, "o_orderkey", "l_orderkey", "semi"), lineitem, "o_orderkey", "l_orderkey")
    keys = ["c_name", "c_custkey", "o_orderkey", "o_orderdate", "o_totalprice"]
    totals = aggregate(join(rows, customer, "o_custkey", "c_custkey"), keys, quantity=("sum", "l_quantity"))
    return totals.sort(["o_totalprice", "o_orderdate"], descending=[True, False]).limit(100)


def q21(supplier: Any, lineitem: Any, orders: Any, nation: Any) -> Any:
    late = lineitem.filter(col("l_receiptdate") > col("l_commitdate"))
    shared = aggregate(lineitem, ["l_orderkey"], suppliers=("n_unique", "l_suppkey")).filter(col("suppliers") > 1)
    alone = aggregate(late, ["l_orderkey"], suppliers=("n_unique", "l_suppkey")).filter(col("suppliers") == 1)
    saudi = join(supplier, nation.filter(col("n_name") == "SAUDI ARABIA"), "s_nationkey", "n_nationkey")
    rows = join(
        join(late, saudi, "l_suppkey", "s_suppkey"),
        orders.filter(col("o_orderstatus") == "F"),
        "l_orderkey",
        "o_orderkey",
    )
    rows = join(join(rows, shared, "l_orderkey", "l_orderkey", "semi"), alone, "l_orderkey", "l_orderkey", "semi")
    waits = aggregate(rows, ["s_name"], numwait=("count", "l_orderkey"))
    return waits.sort(["numwait", "s_name"], descending=[True, False]).limit(100)


_REVENUE = "l_extendedprice * (1 - l_discount)"
_SQL: dict[Callable[..., Any], str] = {
    q1: f"""select l_returnflag, l_linestatus, sum(l_quantity) a, sum(l_extendedprice) b, sum({_REVENUE}) c,
        sum({_REVENUE} * (1 + l_tax)) d, avg(l_quantity) e, avg(l_extendedprice) f, avg(l_discount) g, count(*) h
        from lineitem where l_shipdate <= date '1998-09-02' group by 1, 2 order by 1, 2""",
    q3: f"""select l_orderkey, o_orderdate, o_shippriority, sum({_REVENUE}) as revenue from customer, orders, lineitem
        where c_mktsegment = 'BUILDING' and c_custkey = o_custkey and l_orderkey = o_orderkey
        and o_orderdate < date '1995-03-15' and l_shipdate > date '1995-03-15'
        group by 1, 2, 3 order by revenue desc, o_orderdate limit 10""",
    q5: f"""select n_name, sum({_REVENUE}) as revenue from customer, orders, lineitem, supplier, nation, region
        where c_custkey = o_custkey and l_orderkey = o_orderkey and l_suppkey = s_suppkey and c_nationkey = s_nationkey
        and s_nationkey = n_nationkey and n_regionkey = r_regionkey and r_name = 'ASIA'
        and o_orderdate between date '1994-01-01' and date '1994-12-31' group by 1 order by 2 desc""",
    q6: """select sum(l_extendedprice * l_discount) as revenue from lineitem where l_discount between 0.05 and 0.07
        and l_shipdate between date '1994-01-01' and date '1994-12-31' and l_quantity < 24""",
    q9: f"""select n_name, year(o_orderdate) as o_year, sum({_REVENUE} - ps_supplycost * l_quantity) as profit
        from part, supplier, lineitem, partsupp, orders, nation where s_suppkey = l_suppkey and ps_suppkey = l_suppkey
        and ps_partkey = l_partkey and p_partkey = l_partkey and o_orderkey = l_orderkey and s_nationkey = n_nationkey
        and p_name like '%green%' group by 1, 2 order by 1, 2 desc""",
    q13: """select c_count, count(*) as custdist from (select c_custkey, count(o_orderkey) as c_count from customer
        left join orders on c_custkey = o_custkey and o_comment not like '%special%requests%' group by 1)
        group by 1 order by 2 desc, 1 desc""",
    q18: """select c_name, c_custkey, o_orderkey, o_orderdate, o_totalprice, sum(l_quantity) as quantity
        from customer, orders, lineitem where c_custkey = o_custkey and o_orderkey = l_orderkey
        and o_orderkey in (select l_orderkey from lineitem group by 1 having sum(l_quantity) > 300)
        group by 1, 2, 3, 4, 5 order by 5 desc, 4 limit 100""",
    q21: """select s_name, count(*) as numwait from supplier, lineitem a, orders, nation where s_suppkey = a.l_suppkey
        and o_orderkey = a.l_orderkey and o_orderstatus = 'F' and a.l_receiptdate > a.l_commitdate
        and exists (select 1 from lineitem b where b.l_orderkey = a.l_orderkey and b.l_suppkey <> a.l_suppkey)
        and not exists (select 1 from lineitem c where c.l_orderkey = a.l_orderkey and c.l_suppkey <> a.l_suppkey
            and c.l_receiptdate > c.l_commitdate)
        and s_nationkey = n_nationkey and n_name = 'SAUDI ARABIA' group by 1 order by 2 desc, 1 limit 100""",
}

TPCH = {query.__name__: Workload(tuple(signature(query).parameters), query, sql, query) for query, sql in _SQL.items()}
