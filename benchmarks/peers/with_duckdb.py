"""The workloads in DuckDB, to Parquet: with_duckdb.py table|words|vocabulary FILE FOLDER [SIZE]

`vocabulary` only counts the column `token` of a Parquet file, and writes the tokens in id order.
"""

import sys
from pathlib import Path

import duckdb

VOCABULARY_SIZE = 30_000
UNKNOWN_ID, FIRST_ID = 1, 2


def ranked(values, size=None):
    limit = f"limit {int(size)}" if size else ""
    return f"select token from ({values}) t(token) group by 1 order by count(*) desc, 1 {limit}"


def table(path):
    duckdb.read_csv(path).create("rows")
    names = duckdb.table("rows").columns
    numbers, categories = ([name for name in names if name[0] == first] for first in "nc")
    moments = ", ".join(f"[avg(ln(1 + {n})), stddev_pop(ln(1 + {n}))]" for n in numbers)
    found = zip(numbers, duckdb.sql(f"select {moments} from rows").fetchall()[0], strict=True)
    columns = [f"((ln(1 + {n}) - {mean:.17e}) / {std:.17e})::float {n}" for n, (mean, std) in found]
    for name in categories:
        duckdb.sql(f"create type {name}_ids as enum ({ranked(f'select {name} from rows')})")
        columns.append(f"enum_code({name}::{name}_ids)::bigint + {FIRST_ID} {name}")
    return f"select label, {', '.join(columns)} from rows"


def words(path):
    duckdb.read_csv(path).select("label, string_split(lower(text), ' ') tokens").create("rows")
    tokens = ranked("select unnest(tokens) from rows", VOCABULARY_SIZE)
    duckdb.sql(f"create table ids as select token, row_number() over () - 1 id from ({tokens})")
    # A failed cast to an enum is very slow, so unknown words are looked up by a join.
    return f"""
        select any_value(label) "label", list(id order by place) tokens
        from (
            select row, label, place, coalesce(id + {FIRST_ID}, {UNKNOWN_ID}) id
            from (
                select rowid "row", label, unnest(tokens) token,
                    generate_subscripts(tokens, 1) place
                from rows
            ) left join ids using (token)
        )
        group by row order by row
    """


def vocabulary(path, size=None):
    duckdb.read_parquet(path).create_view("rows")
    return ranked("select token from rows", size)


if __name__ == "__main__":
    workload, path, output, *options = sys.argv[1:]
    Path(output).mkdir(parents=True)
    query = {"table": table, "words": words, "vocabulary": vocabulary}[workload](path, *options)
    duckdb.sql(query).write_parquet(str(Path(output) / "rows.parquet"))
