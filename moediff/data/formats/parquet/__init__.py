"""`data.kind=parquet`: which files to read, which columns, where their images lie, and the source."""
