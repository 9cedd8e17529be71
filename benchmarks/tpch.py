"""The 22 TPC-H queries, written plainly: filters on their own tables, joins in a natural order.

The pipes and Polars share most of their API, so one function gives both; `aggregate` and `join` bridge the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import date
from decimal import Decimal
from inspect import signature
from typing import Any

import polars as pl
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


def _in_region(region: Any, nation: Any, name: str) -> Any:
    return join(nation, region.filter(col("r_name") == name), "n_regionkey", "r_regionkey")


def _of_nation(supplier: Any, nation: Any, name: str) -> Any:
    return join(supplier, nation.filter(col("n_name") == name), "s_nationkey", "n_nationkey")


def _between(column: str, first: date, end: date) -> pl.Expr:
    return (col(column) >= first) & (col(column) < end)


def _real(column: str) -> pl.Expr:
    return col(column).cast(pl.Float64)


def q2(part: Any, partsupp: Any, supplier: Any, nation: Any, region: Any) -> Any:
    brass = part.filter((col("p_size") == 15) & col("p_type").str.ends_with("BRASS"))
    offers = join(join(brass, partsupp, "p_partkey", "ps_partkey"), supplier, "ps_suppkey", "s_suppkey")
    offers = join(offers, _in_region(region, nation, "EUROPE"), "s_nationkey", "n_nationkey")
    least = aggregate(offers, ["ps_partkey"], least=("min", "ps_supplycost")).rename({"ps_partkey": "offered"})
    rows = join(offers, least, ["p_partkey", "ps_supplycost"], ["offered", "least"])
    rows = rows.select("s_acctbal", "s_name", "n_name", "p_partkey", "p_mfgr", "s_address", "s_phone", "s_comment")
    return rows.sort(["s_acctbal", "n_name", "s_name", "p_partkey"], descending=[True, False, False, False]).limit(100)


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


def q4(orders: Any, lineitem: Any) -> Any:
    quarter = orders.filter(_between("o_orderdate", date(1993, 7, 1), date(1993, 10, 1)))
    late = lineitem.filter(col("l_commitdate") < col("l_receiptdate"))
    rows = join(quarter, late, "o_orderkey", "l_orderkey", "semi")
    return aggregate(rows, ["o_orderpriority"], order_count=("count", "o_orderkey")).sort("o_orderpriority")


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


def q7(supplier: Any, lineitem: Any, orders: Any, customer: Any, nation: Any) -> Any:
    two = nation.filter(col("n_name").is_in(["FRANCE", "GERMANY"]))
    sellers = join(supplier, two.select("n_nationkey", supp_nation="n_name"), "s_nationkey", "n_nationkey")
    buyers = join(customer, two.select(key="n_nationkey", cust_nation="n_name"), "c_nationkey", "key")
    shipped = lineitem.filter(_between("l_shipdate", date(1995, 1, 1), date(1997, 1, 1)))
    rows = join(join(sellers, shipped, "s_suppkey", "l_suppkey"), orders, "l_orderkey", "o_orderkey")
    rows = join(rows, buyers, "o_custkey", "c_custkey").filter(col("supp_nation") != col("cust_nation"))
    keys = ["supp_nation", "cust_nation", "l_year"]
    rows = rows.with_columns(l_year=col("l_shipdate").dt.year(), volume=REVENUE)
    return aggregate(rows, keys, revenue=("sum", "volume")).sort(keys)


def q8(part: Any, lineitem: Any, supplier: Any, orders: Any, customer: Any, nation: Any, region: Any) -> Any:
    rows = join(part.filter(col("p_type") == "ECONOMY ANODIZED STEEL"), lineitem, "p_partkey", "l_partkey")
    placed = orders.filter(_between("o_orderdate", date(1995, 1, 1), date(1997, 1, 1)))
    rows = join(join(rows, supplier, "l_suppkey", "s_suppkey"), placed, "l_orderkey", "o_orderkey")
    rows = join(rows, customer, "o_custkey", "c_custkey")
    rows = join(rows, _in_region(region, nation, "AMERICA"), "c_nationkey", "n_nationkey")
    rows = join(rows, nation.select(key="n_nationkey", nation="n_name"), "s_nationkey", "key")
    brazil = pl.when(col("nation") == "BRAZIL").then(REVENUE).otherwise(0)
    rows = rows.select(o_year=col("o_orderdate").dt.year(), volume=REVENUE, brazil=brazil)
    totals = aggregate(rows, ["o_year"], volume=("sum", "volume"), brazil=("sum", "brazil"))
    return totals.select("o_year", share=_real("brazil") / _real("volume")).sort("o_year")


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


def q10(customer: Any, orders: Any, lineitem: Any, nation: Any) -> Any:
    quarter = orders.filter(_between("o_orderdate", date(1993, 10, 1), date(1994, 1, 1)))
    returned = lineitem.filter(col("l_returnflag") == "R")
    rows = join(join(customer, quarter, "c_custkey", "o_custkey"), returned, "o_orderkey", "l_orderkey")
    rows = join(rows, nation, "c_nationkey", "n_nationkey").with_columns(revenue=REVENUE)
    keys = ["c_custkey", "c_name", "c_acctbal", "c_phone", "n_name", "c_address", "c_comment"]
    return aggregate(rows, keys, revenue=("sum", "revenue")).sort("revenue", descending=True).limit(20)


def q11(partsupp: Any, supplier: Any, nation: Any) -> Any:
    stock = join(partsupp, _of_nation(supplier, nation, "GERMANY"), "ps_suppkey", "s_suppkey")
    stock = stock.with_columns(value=col("ps_supplycost") * col("ps_availqty"))
    parts, whole = aggregate(stock, ["ps_partkey"], value=("sum", "value")), aggregate(stock, [], all=("sum", "value"))
    rows = parts.join(whole, how="cross").filter(_real("value") > _real("all") * 0.00002)
    return rows.select("ps_partkey", "value").sort("value", descending=True)


def q12(orders: Any, lineitem: Any) -> Any:
    late = lineitem.filter(
        col("l_shipmode").is_in(["MAIL", "SHIP"])
        & (col("l_commitdate") < col("l_receiptdate"))
        & (col("l_shipdate") < col("l_commitdate"))
        & _between("l_receiptdate", date(1994, 1, 1), date(1995, 1, 1))
    )
    is_urgent = col("o_orderpriority").is_in(["1-URGENT", "2-HIGH"])
    rows = join(orders, late, "o_orderkey", "l_orderkey").with_columns(high=is_urgent, low=~is_urgent)
    return aggregate(rows, ["l_shipmode"], high=("sum", "high"), low=("sum", "low")).sort("l_shipmode")


def q13(customer: Any, orders: Any) -> Any:
    plain = orders.filter(~col("o_comment").str.contains("special.*requests"))
    counts = aggregate(
        join(customer, plain, "c_custkey", "o_custkey", "left"), ["c_custkey"], c_count=("count", "o_orderkey")
    )
    return aggregate(counts, ["c_count"], custdist=("count", "c_custkey")).sort(
        ["custdist", "c_count"], descending=True
    )


def q14(lineitem: Any, part: Any) -> Any:
    month = lineitem.filter(_between("l_shipdate", date(1995, 9, 1), date(1995, 10, 1)))
    promoted = pl.when(col("p_type").str.starts_with("PROMO")).then(REVENUE).otherwise(0)
    rows = join(month, part, "l_partkey", "p_partkey").select(revenue=REVENUE, promoted=promoted)
    totals = aggregate(rows, [], revenue=("sum", "revenue"), promoted=("sum", "promoted"))
    return totals.select(share=100 * _real("promoted") / _real("revenue"))


def q15(lineitem: Any, supplier: Any) -> Any:
    quarter = lineitem.filter(_between("l_shipdate", date(1996, 1, 1), date(1996, 4, 1)))
    totals = aggregate(quarter.with_columns(revenue=REVENUE), ["l_suppkey"], revenue=("sum", "revenue"))
    best = join(totals, aggregate(totals, [], most=("max", "revenue")), "revenue", "most")
    rows = join(supplier, best, "s_suppkey", "l_suppkey")
    return rows.select("s_suppkey", "s_name", "s_address", "s_phone", "revenue").sort("s_suppkey")


def q16(partsupp: Any, part: Any, supplier: Any) -> Any:
    wanted = part.filter(
        (col("p_brand") != "Brand#45")
        & ~col("p_type").str.starts_with("MEDIUM POLISHED")
        & col("p_size").is_in([49, 14, 23, 45, 19, 3, 36, 9])
    )
    faulted = supplier.filter(col("s_comment").str.contains("Customer.*Complaints"))
    rows = join(join(partsupp, wanted, "ps_partkey", "p_partkey"), faulted, "ps_suppkey", "s_suppkey", "anti")
    keys = ["p_brand", "p_type", "p_size"]
    counts = aggregate(rows, keys, suppliers=("n_unique", "ps_suppkey"))
    return counts.sort(["suppliers", *keys], descending=[True, False, False, False])


def q17(lineitem: Any, part: Any) -> Any:
    boxes = part.filter((col("p_brand") == "Brand#23") & (col("p_container") == "MED BOX"))
    usual = aggregate(lineitem, ["l_partkey"], usual=("mean", "l_quantity")).rename({"l_partkey": "key"})
    rows = join(join(lineitem, boxes, "l_partkey", "p_partkey"), usual, "p_partkey", "key")
    total = aggregate(rows.filter(_real("l_quantity") < 0.2 * _real("usual")), [], total=("sum", "l_extendedprice"))
    return total.select(yearly=_real("total") / 7)


def q18(customer: Any, orders: Any, lineitem: Any) -> Any:
    large = aggregate(lineitem, ["l_orderkey"], quantity=("sum", "l_quantity")).filter(col("quantity") > 300)
    rows = join(join(orders, large, "o_orderkey", "l_orderkey", "semi"), lineitem, "o_orderkey", "l_orderkey")
    keys = ["c_name", "c_custkey", "o_orderkey", "o_orderdate", "o_totalprice"]
    totals = aggregate(join(rows, customer, "o_custkey", "c_custkey"), keys, quantity=("sum", "l_quantity"))
    return totals.sort(["o_totalprice", "o_orderdate"], descending=[True, False]).limit(100)


def q19(lineitem: Any, part: Any) -> Any:
    def kind(brand: int, boxes: str, least: int, largest: int) -> pl.Expr:
        is_part = (col("p_brand") == f"Brand#{brand}") & col("p_container").is_in(boxes.split(","))
        return is_part & col("l_quantity").is_between(least, least + 10) & col("p_size").is_between(1, largest)

    by_air = lineitem.filter(
        col("l_shipmode").is_in(["AIR", "AIR REG"]) & (col("l_shipinstruct") == "DELIVER IN PERSON")
    )
    rows = join(by_air, part, "l_partkey", "p_partkey").filter(
        kind(12, "SM CASE,SM BOX,SM PACK,SM PKG", 1, 5)
        | kind(23, "MED BAG,MED BOX,MED PKG,MED PACK", 10, 10)
        | kind(34, "LG CASE,LG BOX,LG PACK,LG PKG", 20, 15)
    )
    return aggregate(rows.with_columns(revenue=REVENUE), [], revenue=("sum", "revenue"))


def q20(supplier: Any, nation: Any, partsupp: Any, part: Any, lineitem: Any) -> Any:
    year = lineitem.filter(_between("l_shipdate", date(1994, 1, 1), date(1995, 1, 1)))
    shipped = aggregate(year, ["l_partkey", "l_suppkey"], shipped=("sum", "l_quantity"))
    stock = join(partsupp, part.filter(col("p_name").str.starts_with("forest")), "ps_partkey", "p_partkey", "semi")
    stock = join(stock, shipped, ["ps_partkey", "ps_suppkey"], ["l_partkey", "l_suppkey"])
    excess = stock.filter(col("ps_availqty") > 0.5 * _real("shipped"))
    rows = join(_of_nation(supplier, nation, "CANADA"), excess, "s_suppkey", "ps_suppkey", "semi")
    return rows.select("s_name", "s_address").sort("s_name")


def q21(supplier: Any, lineitem: Any, orders: Any, nation: Any) -> Any:
    late = lineitem.filter(col("l_receiptdate") > col("l_commitdate"))
    shared = aggregate(lineitem, ["l_orderkey"], suppliers=("n_unique", "l_suppkey")).filter(col("suppliers") > 1)
    alone = aggregate(late, ["l_orderkey"], suppliers=("n_unique", "l_suppkey")).filter(col("suppliers") == 1)
    saudi = _of_nation(supplier, nation, "SAUDI ARABIA")
    rows = join(
        join(late, saudi, "l_suppkey", "s_suppkey"),
        orders.filter(col("o_orderstatus") == "F"),
        "l_orderkey",
        "o_orderkey",
    )
    rows = join(join(rows, shared, "l_orderkey", "l_orderkey", "semi"), alone, "l_orderkey", "l_orderkey", "semi")
    waits = aggregate(rows, ["s_name"], numwait=("count", "l_orderkey"))
    return waits.sort(["numwait", "s_name"], descending=[True, False]).limit(100)


def q22(customer: Any, orders: Any) -> Any:
    coded = customer.with_columns(code=col("c_phone").str.slice(0, 2))
    coded = coded.filter(col("code").is_in(["13", "31", "23", "29", "30", "18", "17"]))
    usual = aggregate(coded.filter(col("c_acctbal") > 0), [], usual=("mean", "c_acctbal"))
    rich = coded.join(usual, how="cross").filter(_real("c_acctbal") > _real("usual"))
    rows = join(rich, orders, "c_custkey", "o_custkey", "anti")
    return aggregate(rows, ["code"], customers=("count", "c_custkey"), total=("sum", "c_acctbal")).sort("code")


_REVENUE = "l_extendedprice * (1 - l_discount)"
_SQL: dict[Callable[..., Any], str] = {
    q1: f"""select l_returnflag, l_linestatus, sum(l_quantity) a, sum(l_extendedprice) b, sum({_REVENUE}) c,
        sum({_REVENUE} * (1 + l_tax)) d, avg(l_quantity) e, avg(l_extendedprice) f, avg(l_discount) g, count(*) h
        from lineitem where l_shipdate <= date '1998-09-02' group by 1, 2 order by 1, 2""",
    q2: """select s_acctbal, s_name, n_name, p_partkey, p_mfgr, s_address, s_phone, s_comment
        from part, supplier, partsupp, nation, region where p_partkey = ps_partkey and s_suppkey = ps_suppkey
        and p_size = 15 and p_type like '%BRASS' and s_nationkey = n_nationkey and n_regionkey = r_regionkey
        and r_name = 'EUROPE' and ps_supplycost = (select min(ps_supplycost) from partsupp, supplier, nation, region
            where p_partkey = ps_partkey and s_suppkey = ps_suppkey and s_nationkey = n_nationkey
            and n_regionkey = r_regionkey and r_name = 'EUROPE') order by 1 desc, 3, 2, 4 limit 100""",
    q3: f"""select l_orderkey, o_orderdate, o_shippriority, sum({_REVENUE}) as revenue from customer, orders, lineitem
        where c_mktsegment = 'BUILDING' and c_custkey = o_custkey and l_orderkey = o_orderkey
        and o_orderdate < date '1995-03-15' and l_shipdate > date '1995-03-15'
        group by 1, 2, 3 order by revenue desc, o_orderdate limit 10""",
    q4: """select o_orderpriority, count(*) as order_count from orders
        where o_orderdate between date '1993-07-01' and date '1993-09-30' and exists
        (select 1 from lineitem where l_orderkey = o_orderkey and l_commitdate < l_receiptdate)
        group by 1 order by 1""",
    q5: f"""select n_name, sum({_REVENUE}) as revenue from customer, orders, lineitem, supplier, nation, region
        where c_custkey = o_custkey and l_orderkey = o_orderkey and l_suppkey = s_suppkey and c_nationkey = s_nationkey
        and s_nationkey = n_nationkey and n_regionkey = r_regionkey and r_name = 'ASIA'
        and o_orderdate between date '1994-01-01' and date '1994-12-31' group by 1 order by 2 desc""",
    q6: """select sum(l_extendedprice * l_discount) as revenue from lineitem where l_discount between 0.05 and 0.07
        and l_shipdate between date '1994-01-01' and date '1994-12-31' and l_quantity < 24""",
    q7: f"""select a.n_name as supp_nation, b.n_name as cust_nation, year(l_shipdate) as l_year, sum({_REVENUE}) revenue
        from supplier, lineitem, orders, customer, nation a, nation b where s_suppkey = l_suppkey
        and o_orderkey = l_orderkey and c_custkey = o_custkey and s_nationkey = a.n_nationkey
        and c_nationkey = b.n_nationkey and l_shipdate between date '1995-01-01' and date '1996-12-31'
        and (a.n_name = 'FRANCE' and b.n_name = 'GERMANY' or a.n_name = 'GERMANY' and b.n_name = 'FRANCE')
        group by 1, 2, 3 order by 1, 2, 3""",
    q8: f"""select year(o_orderdate) as o_year,
        sum(case when b.n_name = 'BRAZIL' then {_REVENUE} else 0 end) / sum({_REVENUE}) as share
        from part, supplier, lineitem, orders, customer, nation a, nation b, region where p_partkey = l_partkey
        and s_suppkey = l_suppkey and l_orderkey = o_orderkey and o_custkey = c_custkey and c_nationkey = a.n_nationkey
        and a.n_regionkey = r_regionkey and r_name = 'AMERICA' and s_nationkey = b.n_nationkey
        and o_orderdate between date '1995-01-01' and date '1996-12-31' and p_type = 'ECONOMY ANODIZED STEEL'
        group by 1 order by 1""",
    q9: f"""select n_name, year(o_orderdate) as o_year, sum({_REVENUE} - ps_supplycost * l_quantity) as profit
        from part, supplier, lineitem, partsupp, orders, nation where s_suppkey = l_suppkey and ps_suppkey = l_suppkey
        and ps_partkey = l_partkey and p_partkey = l_partkey and o_orderkey = l_orderkey and s_nationkey = n_nationkey
        and p_name like '%green%' group by 1, 2 order by 1, 2 desc""",
    q10: f"""select c_custkey, c_name, c_acctbal, c_phone, n_name, c_address, c_comment, sum({_REVENUE}) as revenue
        from customer, orders, lineitem, nation where c_custkey = o_custkey and l_orderkey = o_orderkey
        and o_orderdate between date '1993-10-01' and date '1993-12-31' and l_returnflag = 'R'
        and c_nationkey = n_nationkey group by 1, 2, 3, 4, 5, 6, 7 order by revenue desc limit 20""",
    q11: """with stock as (select ps_partkey, ps_supplycost * ps_availqty as worth from partsupp, supplier, nation
            where ps_suppkey = s_suppkey and s_nationkey = n_nationkey and n_name = 'GERMANY')
        select ps_partkey, sum(worth) as worth from stock group by 1
        having sum(worth) > (select sum(worth) * 0.00002 from stock) order by 2 desc""",
    q12: """select l_shipmode, count(case when o_orderpriority in ('1-URGENT', '2-HIGH') then 1 end) as high,
        count(case when o_orderpriority not in ('1-URGENT', '2-HIGH') then 1 end) as low from orders, lineitem
        where o_orderkey = l_orderkey and l_shipmode in ('MAIL', 'SHIP') and l_commitdate < l_receiptdate
        and l_shipdate < l_commitdate and l_receiptdate between date '1994-01-01' and date '1994-12-31'
        group by 1 order by 1""",
    q13: """select c_count, count(*) as custdist from (select c_custkey, count(o_orderkey) as c_count from customer
        left join orders on c_custkey = o_custkey and o_comment not like '%special%requests%' group by 1)
        group by 1 order by 2 desc, 1 desc""",
    q14: f"""select 100 * sum(case when p_type like 'PROMO%' then {_REVENUE} else 0 end) / sum({_REVENUE}) as share
        from lineitem, part where l_partkey = p_partkey and l_shipdate between date '1995-09-01' and date '1995-09-30'
        """,
    q15: f"""with totals as (select l_suppkey, sum({_REVENUE}) as revenue from lineitem
            where l_shipdate between date '1996-01-01' and date '1996-03-31' group by 1)
        select s_suppkey, s_name, s_address, s_phone, revenue from supplier, totals
        where s_suppkey = l_suppkey and revenue = (select max(revenue) from totals) order by 1""",
    q16: """select p_brand, p_type, p_size, count(distinct ps_suppkey) as suppliers from partsupp, part
        where p_partkey = ps_partkey and p_brand <> 'Brand#45' and p_type not like 'MEDIUM POLISHED%'
        and p_size in (49, 14, 23, 45, 19, 3, 36, 9)
        and ps_suppkey not in (select s_suppkey from supplier where s_comment like '%Customer%Complaints%')
        group by 1, 2, 3 order by 4 desc, 1, 2, 3""",
    q17: """select sum(l_extendedprice) / 7 as yearly from lineitem, part where p_partkey = l_partkey
        and p_brand = 'Brand#23' and p_container = 'MED BOX'
        and l_quantity < (select 0.2 * avg(l_quantity) from lineitem where l_partkey = p_partkey)""",
    q18: """select c_name, c_custkey, o_orderkey, o_orderdate, o_totalprice, sum(l_quantity) as quantity
        from customer, orders, lineitem where c_custkey = o_custkey and o_orderkey = l_orderkey
        and o_orderkey in (select l_orderkey from lineitem group by 1 having sum(l_quantity) > 300)
        group by 1, 2, 3, 4, 5 order by 5 desc, 4 limit 100""",
    q19: f"""select sum({_REVENUE}) as revenue from lineitem, part where p_partkey = l_partkey
        and l_shipmode in ('AIR', 'AIR REG') and l_shipinstruct = 'DELIVER IN PERSON' and (
        p_brand = 'Brand#12' and p_container in ('SM CASE', 'SM BOX', 'SM PACK', 'SM PKG')
            and l_quantity between 1 and 11 and p_size between 1 and 5
        or p_brand = 'Brand#23' and p_container in ('MED BAG', 'MED BOX', 'MED PKG', 'MED PACK')
            and l_quantity between 10 and 20 and p_size between 1 and 10
        or p_brand = 'Brand#34' and p_container in ('LG CASE', 'LG BOX', 'LG PACK', 'LG PKG')
            and l_quantity between 20 and 30 and p_size between 1 and 15)""",
    q20: """select s_name, s_address from supplier, nation where s_nationkey = n_nationkey and n_name = 'CANADA'
        and s_suppkey in (select ps_suppkey from partsupp
            where ps_partkey in (select p_partkey from part where p_name like 'forest%')
            and ps_availqty > (select 0.5 * sum(l_quantity) from lineitem where l_partkey = ps_partkey
                and l_suppkey = ps_suppkey and l_shipdate between date '1994-01-01' and date '1994-12-31'))
        order by 1""",
    q21: """select s_name, count(*) as numwait from supplier, lineitem a, orders, nation where s_suppkey = a.l_suppkey
        and o_orderkey = a.l_orderkey and o_orderstatus = 'F' and a.l_receiptdate > a.l_commitdate
        and exists (select 1 from lineitem b where b.l_orderkey = a.l_orderkey and b.l_suppkey <> a.l_suppkey)
        and not exists (select 1 from lineitem c where c.l_orderkey = a.l_orderkey and c.l_suppkey <> a.l_suppkey
            and c.l_receiptdate > c.l_commitdate)
        and s_nationkey = n_nationkey and n_name = 'SAUDI ARABIA' group by 1 order by 2 desc, 1 limit 100""",
    q22: """with coded as (select *, substring(c_phone, 1, 2) as code from customer
            where substring(c_phone, 1, 2) in ('13', '31', '23', '29', '30', '18', '17'))
        select code, count(*) as customers, sum(c_acctbal) as total from coded
        where c_acctbal > (select avg(c_acctbal) from coded where c_acctbal > 0)
        and not exists (select 1 from orders where o_custkey = c_custkey) group by 1 order by 1""",
}

TPCH = {query.__name__: Workload(tuple(signature(query).parameters), query, sql, query) for query, sql in _SQL.items()}
