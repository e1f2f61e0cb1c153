"""Tables of named columns, from text, Parquet and data frames, and their transforms.

Only `transforms` loads with featstore. The other modules import Arrow, which takes a while.
"""
