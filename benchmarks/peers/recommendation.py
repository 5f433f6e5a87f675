"""The job of benchmarks/recommendation.py in DuckDB: recommendation.py INPUT OUTPUT

It never makes the lists of raw items. An event counts once, and once more for each of its user's
next 50 in train, so the ids are known before the window. That holds only without equal times.
"""

import sys
from pathlib import Path

import duckdb

TRAIN = "time < '2024-06-28'"
UNKNOWN_ID, FIRST_ID = 1, 2


def create_ids(name, counts):
    rank = "row_number() over (order by sum(weight) desc, token::varchar)"
    duckdb.sql(
        f"create table {name}_ids as select token, {rank} + {FIRST_ID - 1} id "
        f"from ({counts}) t(token, weight) group by token"
    )


def scaled(value):
    moments = f"select avg({value}), stddev_pop({value}) from rows where {TRAIN}"
    mean, deviation = duckdb.sql(moments).fetchall()[0]
    return f"(({value} - {mean:.17e}) / {deviation:.17e})::float"


def id_of(name):
    return f"coalesce({name}_ids.id, {UNKNOWN_ID})"


if __name__ == "__main__":
    folder, output = map(Path, sys.argv[1:])
    output.mkdir(parents=True)
    duckdb.execute("set temp_directory = ?", [str(output / "spill")])
    for name, path in (
        ("events", "events/*"),
        ("users", "users.parquet"),
        ("items", "items.parquet"),
    ):
        duckdb.read_parquet(str(folder / path)).create_view(name)
    duckdb.sql(
        "create table rows as from events "
        "left join users using (user_id) left join items using (item_id)"
    )
    later = "row_number() over (partition by user_id order by time desc)"
    create_ids("item", f"select item_id, least({later}, 51) from rows where {TRAIN}")
    for name in ("country", "category"):
        create_ids(name, f"select {name}, 1 from rows where {TRAIN}")
    earlier = "partition by user_id order by time rows between 50 preceding and 1 preceding"
    duckdb.sql(f"""
        create table features as
        select time, {id_of("item")} item,
            coalesce(list({id_of("item")}) over ({earlier}), []) history,
            {scaled("age")} age, {scaled("ln(1 + price)")} price,
            {id_of("country")} country, {id_of("category")} category
        from rows
        left join item_ids on item_id = item_ids.token
        left join country_ids on country = country_ids.token
        left join category_ids on category = category_ids.token
    """)
    for split, condition in (("train", TRAIN), ("eval", f"not {TRAIN}")):
        rows = duckdb.sql(f"select * exclude (time) from features where {condition} order by time")
        rows.write_parquet(str(output / f"{split}.parquet"))
