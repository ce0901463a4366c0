"""Tables whose rows name files: lists, CSV, TSV, JSON Lines and Parquet.

`layout`, `names`, `cells` and `dataset` need no pyarrow, so a cached index opens without it.
"""
